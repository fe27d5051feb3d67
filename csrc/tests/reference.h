// The kernels' formulas, in double precision and as plainly as possible.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <string_view>
#include <vector>

#include "kernels/probe.h"

namespace model_modifier::reference {

using Doubles = std::vector<double>;

inline Doubles Widen(const Array& values) { return {values.begin(), values.end()}; }

inline Doubles Dense(const Doubles& x, const Array& weights, const Array& bias) {
  const size_t columns = bias.size(), depth = weights.size() / columns;
  Doubles out(x.size() / depth * columns);
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = bias[i % columns];
    for (size_t k = 0; k < depth; ++k) out[i] += x[i / columns * depth + k] * weights[k * columns + i % columns];
  }
  return out;
}

inline Doubles Activate(std::string_view name, Doubles values) {
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  for (double& x : values) {
    const std::map<std::string_view, double> results = {
        {"gelu", x * 0.5 * std::erfc(-x / std::sqrt(2.0))},
        {"gelu_tanh", x * 0.5 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)))},
        {"gelu_sigmoid", x * sigmoid(1.702 * x)},
        {"silu", x * sigmoid(x)},
        {"relu", std::max(x, 0.0)},
        {"tanh", std::tanh(x)},
        {"sigmoid", sigmoid(x)}};
    x = results.at(name);
  }
  return values;
}

inline Doubles Softmax(Doubles x, bool logarithm) {
  const double best = *std::max_element(x.begin(), x.end());
  double sum = 0;
  for (const double value : x) sum += std::exp(value - best);
  for (double& value : x) value = logarithm ? value - best - std::log(sum) : std::exp(value - best) / sum;
  return x;
}

inline Doubles Normalize(Doubles x, const Array& scale, const Array& shift, double epsilon) {
  const size_t size = scale.size();
  for (double* row = x.data(); row < x.data() + x.size(); row += size) {
    const double mean = std::accumulate(row, row + size, 0.0) / size;
    for (size_t i = 0; i < size; ++i) row[i] -= mean;
    const double deviation = std::sqrt(std::inner_product(row, row + size, row, 0.0) / size + epsilon);
    for (size_t i = 0; i < size; ++i) row[i] = row[i] / deviation * scale[i] + shift[i];
  }
  return x;
}

// Queries, keys and values are [length, heads · size].
inline Doubles Attend(const Doubles& q, const Doubles& k, const Doubles& v, size_t heads, size_t size, double scale,
                      const std::vector<Mask>& masks) {
  const size_t width = heads * size;
  Doubles out(q.size()), s(k.size() / width);
  for (size_t at = 0; at < q.size(); at += size) {
    const size_t query = at / width, head = at % width / size;
    const auto apply = [&](bool gates) {
      for (const Mask& mask : masks) {
        for (size_t j = 0; j < s.size() && (mask.kind == MaskKind::kGate) == gates; ++j) {
          const double m = mask.data[head * mask.head_stride + query * mask.query_stride + j * mask.key_stride];
          s[j] = mask.kind == MaskKind::kAdd      ? s[j] + mask.value * m
                 : mask.kind == MaskKind::kSelect ? (m != 0 ? s[j] : mask.value)
                                                  : s[j] * mask.value * m;
        }
      }
    };
    for (size_t j = 0; j < s.size(); ++j) {
      s[j] = scale * std::inner_product(&q[at], &q[at] + size, &k[j * width + head * size], 0.0);
    }
    apply(/*gates=*/false);
    const double best = *std::max_element(s.begin(), s.end());
    for (double& score : s) score = std::exp(score - best);
    const double sum = std::accumulate(s.begin(), s.end(), 0.0);
    apply(/*gates=*/true);
    for (size_t j = 0; j < s.size(); ++j) {
      for (size_t i = 0; i < size; ++i) out[at + i] += s[j] / sum * v[j * width + head * size + i];
    }
  }
  return out;
}

}  // namespace model_modifier::reference
