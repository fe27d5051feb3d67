#include "encoder/parameters.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace model_modifier {

void CopyView(const View& view, Tensors weights, float* out, Extents out_strides, float absent) {
  const float* data = view.weight ? weights[*view.weight].floats() + view.offset : &absent;
  Extents shape = view.shape, strides = view.strides;
  while (shape[2] == 1 && shape != Extents{1, 1, 1}) {  // so that the innermost loop is a long one
    for (Extents* axes : {&shape, &strides, &out_strides}) std::rotate(axes->begin(), axes->begin() + 2, axes->end());
  }
  for (size_t i = 0; i < shape[0]; ++i) {
    for (size_t j = 0; j < shape[1]; ++j) {
      float* to = out + i * out_strides[0] + j * out_strides[1];
      const float* from = data + i * strides[0] + j * strides[1];
      for (size_t k = 0; k < shape[2]; ++k) to[k * out_strides[2]] = from[k * strides[2]];
    }
  }
}

float L2Norm(const float* values, size_t count) {
  float squares[16] = {};
  size_t i = 0;
  for (; i + 16 <= count; i += 16) {
    for (size_t lane = 0; lane < 16; ++lane) squares[lane] += values[i + lane] * values[i + lane];
  }
  return std::sqrt(
      std::inner_product(values + i, values + count, values + i, std::accumulate(squares, squares + 16, 0.f)));
}

void NormWeights::Store(const NormDescription& norm, Tensors weights, float* stored) {
  const size_t stride = 2 * Padded(norm.size);
  const Extents strides = {norm.groups > 1 ? stride : 1, 1};
  CopyView(norm.scale, weights, stored, strides, /*absent=*/1);
  CopyView(norm.shift, weights, stored + Padded(norm.size), strides);
  for (size_t group = 0; norm.scale_offset != 0 && group < norm.groups; ++group) {
    for (float& scale : std::span(stored + group * stride, norm.size)) scale += norm.scale_offset;
  }
}

NormWeights::NormWeights(const NormDescription& norm, const float* stored)
    : values_(stored, stored + StoredFloats(norm)) {
  const size_t size = norm.size;
  for (size_t group = 0; group < norm.groups; ++group, stored += 2 * Padded(size)) {
    const auto [least, most] = std::minmax_element(stored, stored + size);
    const float bound =
        std::max(-*least, *most) * std::sqrt(static_cast<float>(size)) + L2Norm(stored + Padded(size), size);
    output_bound_ = std::max(bound, output_bound_);
  }
}

}  // namespace model_modifier
