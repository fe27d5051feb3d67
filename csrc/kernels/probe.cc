#include "kernels/probe.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <random>

#include "kernels/memory.h"

namespace model_modifier {
namespace {

// Copies rows of `width` into `rows` rows of `new_width`, cut or padded with zeros.
Array Reshaped(const Array& in, size_t width, size_t rows, size_t new_width) {
  Array out(rows * new_width);
  for (size_t r = 0; r < in.size() / width; ++r) {
    std::copy_n(&in[r * width], std::min(width, new_width), &out[r * new_width]);
  }
  return out;
}

}  // namespace

Array RandomArray(size_t size, unsigned seed) {
  std::mt19937 random(seed);
  Array values(size);
  for (float& value : values) value = static_cast<float>(random() >> 8) * 0x1p-23f - 1;
  return values;
}

Array RunDense(const Kernels& kernels, Precision precision, const Array& x, const Array& weights, const Array& bias) {
  const size_t columns = bias.size(), depth = weights.size() / columns;
  const StoredDense sizes = StoredDense::Of(precision, depth, columns);
  const Dense dense = Dense::Of(kernels, sizes, Reshaped(weights, columns, sizes.depth, sizes.columns).data(),
                                Reshaped(bias, columns, 1, sizes.columns).data());
  return Reshaped(RunDense(dense, x), dense.columns(), x.size() / depth, columns);
}

Array RunDense(const Dense& dense, const Array& x) {
  const size_t rows = x.size() / dense.channels();
  const Memory operand_bytes(dense.OperandBytes(rows));
  const Operand operand = dense.OperandIn(operand_bytes.data(), rows);
  Array padded = Reshaped(x, dense.channels(), rows, dense.depth());
  dense.Encode({padded.data(), dense.depth()}, 0, rows, 0, dense.depth(), operand);
  Array out(rows * dense.columns());
  if (rows) dense.Multiply(operand, 0, rows, 0, dense.columns(), {out.data(), dense.columns()}, false);
  return out;
}

Array RunAttention(const Kernels& kernels, const Array& queries, const Array& keys, const Array& values,
                   size_t head_size, float scale, const std::vector<Mask>& masks, const AttentionOptions& options) {
  const size_t query_count = queries.size() / head_size, key_count = keys.size() / head_size;
  Array q = queries, k = keys, v = values, out(queries.size()),
        scratch(AttentionScratch(key_count, head_size, options.relative_rows));
  std::vector<int32_t> positions(std::max(query_count, key_count));
  std::iota(positions.begin(), positions.end(), 0);
  const auto rows = [&](Array& array) { return Rows{array.data(), head_size}; };
  kernels.attend[static_cast<size_t>(options.precision)](
      {.queries = rows(q),
       .keys = rows(k),
       .values = rows(v),
       .out = rows(out),
       .query_count = query_count,
       .key_count = key_count,
       .head_size = head_size,
       .head = 0,
       .query_positions = positions.data(),
       .key_positions = positions.data(),
       .scale = scale,
       .masks = masks.data(),
       .mask_count = masks.size(),
       .reach = options.reach,
       .relative = {options.relative[kRelativeKeys], options.relative[kRelativeQueries]},
       .best_scores = nullptr,
       .query_norms = nullptr,
       .scratch = scratch.data()});
  return out;
}

Array RunNorm(const Kernels& kernels, Array x, Array scale, Array shift, float epsilon) {
  const size_t size = x.size();
  for (Array* array : {&x, &scale, &shift}) array->resize(Padded(size));
  kernels.normalize({scale.data(), shift.data(), size, epsilon, /*centred=*/true}, x.data(), x.data());
  x.resize(size);
  return x;
}

Array RunActivation(const Kernels& kernels, size_t activation, Array x, Precision next) {
  const size_t size = x.size();
  x.resize(Padded(size));
  kernels.activations[activation].Before(next)(x.data(), nullptr, x.size());
  x.resize(size);
  return x;
}

Array RunSoftmax(const Kernels& kernels, Array x, bool logarithm) {
  const size_t size = x.size();
  x.resize(Padded(size));
  kernels.softmax(x.data(), size, logarithm, x.data());
  x.resize(size);
  return x;
}

namespace {

// With a window, a bias by distance, a gate and both relative terms.
Array RunFullAttention(const Kernels& kernels, Precision precision, size_t length, size_t head_size) {
  constexpr size_t kRelativeRows = 9;
  constexpr Window kWindow = {.before = 5, .after = 3};
  Array heads = RandomArray(length * head_size, 4), numbers = RandomArray(length * length, 5);
  std::vector<int32_t> indices(2 * length);
  for (size_t i = 0; i < indices.size(); ++i) indices[i] = i % kRelativeRows;
  const RelativeTerm term{.table = {numbers.data(), head_size}, .indices = &indices[length], .scale = 0.2f};
  const std::vector<Mask> masks = {{MaskKind::kAdd, 2, numbers.data(), 0, static_cast<ptrdiff_t>(length), 1},
                                   {MaskKind::kAdd, 1, &numbers[length], 0, -1, 1, kWindow, -INFINITY},
                                   {MaskKind::kGate, 1, numbers.data(), 0, 0, 1}};
  return RunAttention(
      kernels, heads, heads, heads, head_size, 0.3f, masks,
      {.precision = precision, .reach = kWindow, .relative = {term, term}, .relative_rows = kRelativeRows});
}

}  // namespace

bool Agree(const Kernels& kernels, const Kernels& trusted) {
  // Two blocks, the second one short; more rows and queries than any tile, and no multiple of one.
  constexpr size_t kRows = 37, kDepth = 380, kColumns = 60, kHeadSize = 20;
  const Array x = RandomArray(kRows * kDepth, 1), weights = RandomArray(kDepth * kColumns, 2);
  const Array bias = RandomArray(kColumns, 3), heads = RandomArray(kRows * kHeadSize, 4);
  const auto agree = [&](float tolerance, const auto& run) {
    const Array got = run(kernels), expected = run(trusted);
    return std::equal(got.begin(), got.end(), expected.begin(),
                      [&](float a, float b) { return std::abs(a - b) <= tolerance; });
  };
  // The sums are about 7 in size. Paths differ in whether they round rows to bfloat16, and in how finely they
  // round them to int8.
  constexpr float kDenseTolerances[kPrecisionCount] = {1e-4f, 0.1f, 0.5f};
  bool all = true;
  for (size_t p = 0; p < kPrecisionCount; ++p) {
    all &= agree(kDenseTolerances[p], [&](auto& k) { return RunDense(k, Precision(p), x, weights, bias); });
  }
  for (size_t a = 0; a < kernels.activation_count; ++a) {
    for (const Precision next : {Precision::kFloat32, Precision::kInt8}) {
      all &= agree(1e-5f, [&](auto& k) { return RunActivation(k, a, heads, next); });
    }
  }
  all &= agree(1e-5f, [&](auto& k) { return RunSoftmax(k, bias, /*logarithm=*/true); });
  all &= agree(1e-5f, [&](auto& k) { return RunFullAttention(k, Precision::kFloat32, kRows, kHeadSize); });
  all &= agree(1e-3f, [&](auto& k) { return RunFullAttention(k, Precision::kInt8, kRows, kHeadSize); });
  for (const bool interleaved : {false, true}) {
    all &= agree(1e-5f, [&](auto& k) {
      Array row = heads;
      k.turn({.cos = x.data(), .sin = bias.data(), .size = kRows - 1, .interleaved = interleaved}, kHeadSize, kRows,
             row.data());
      return row;
    });
  }
  return all && agree(1e-5f, [&](auto& k) { return RunNorm(k, bias, bias, bias, 1e-5f); });
}

double MeasurePeak(const Kernels& kernels, Precision precision) {
  double best = 0;
  for (int repeat = 0; repeat < 20; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    const double operations = kernels[precision].spin(10000);
    best = std::max(best, operations / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

}  // namespace model_modifier
