#include "encoder/layer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "encoder/counters.h"

namespace model_modifier {
namespace {

size_t PackedOffset(const Kernels& kernels, const StoredLayer& stored, int part) {
  size_t offset = 0;
  for (int p = 0; p < part; ++p) offset += Dense::PackedBytes(kernels, stored.dense(Part(p)));
  return offset;
}

NormWeights NormOf(const StoredLayer& stored, size_t index) {
  const size_t size = stored.architecture().hidden;
  const float *scale = stored.norm_scale(index), *shift = stored.norm_shift(index);
  const auto [least, most] = std::minmax_element(scale, scale + size);
  return {{scale, scale + Padded(size)},
          {shift, shift + Padded(size)},
          std::max(-*least, *most) * std::sqrt(static_cast<float>(size)) + Length(shift, size)};
}

}  // namespace

float Length(const float* values, size_t count) {
  float squares[16] = {};
  size_t i = 0;
  for (; i + 16 <= count; i += 16) {
    for (size_t lane = 0; lane < 16; ++lane) squares[lane] += values[i + lane] * values[i + lane];
  }
  return std::sqrt(
      std::inner_product(values + i, values + count, values + i, std::accumulate(squares, squares + 16, 0.f)));
}

Layer::Layer(const Kernels& kernels, const StoredLayer& stored)
    : memory_(PackedOffset(kernels, stored, kPartCount)),
      norms_{NormOf(stored, 0), NormOf(stored, 1)},
      key_kernel_norms_(stored.key_kernel_norms(), stored.key_kernel_norms() + stored.architecture().heads),
      key_bias_norms_(stored.key_bias_norms(), stored.key_bias_norms() + stored.architecture().heads) {
  for (int p = 0; p < kPartCount; ++p) {
    dense_.emplace_back(kernels, stored.dense(Part(p)), memory_.data() + PackedOffset(kernels, stored, p));
  }
  ++counters.layers_packed;
}

Layer Layer::From(const Kernels& kernels, const Architecture& architecture, Precision precision,
                  const LayerSource& source) {
  const Memory bytes(StoredLayer::Bytes(architecture, precision));
  return Layer(kernels, StoredLayer::Write(architecture, precision, source, bytes.data()));
}

}  // namespace model_modifier
