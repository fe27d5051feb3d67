#include "encoder/channel_gains.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "encoder/parameters.h"

namespace model_modifier {
namespace {

std::vector<float> ColumnNorms(const View& kernel, Tensors weights) {
  std::vector<float> norms(kernel.shape[1]);
  for (size_t k = 0; k < kernel.shape[0]; ++k) {
    const float* row = weights[*kernel.weight].floats() + kernel.offset + k * kernel.strides[0];
    for (size_t c = 0; c < norms.size(); ++c) norms[c] += row[c * kernel.strides[1]] * row[c * kernel.strides[1]];
  }
  for (float& norm : norms) norm = std::sqrt(norm);
  return norms;
}

std::vector<float> ScalesPlusShifts(const NormDescription& norm, Tensors weights) {
  std::vector<float> stored(NormWeights::StoredFloats(norm)), sizes(norm.size);
  NormWeights::Store(norm, weights, stored.data());
  for (size_t c = 0; c < norm.size; ++c) sizes[c] = std::abs(stored[c]) + std::abs(stored[Padded(norm.size) + c]);
  return sizes;
}

// Multiplies by how many times their mean each size is, where that is more than once.
void Amplify(const std::vector<float>& sizes, float* gains) {
  const double mean = std::accumulate(sizes.begin(), sizes.end(), 0.0) / sizes.size();
  for (size_t c = 0; c < sizes.size(); ++c) {
    if (sizes[c] > mean) gains[c] *= sizes[c] / mean;
  }
}

}  // namespace

std::vector<float> ChannelGains(const LayerDescription& layer, Tensors weights) {
  std::vector<float> gains(layer.sizes.channels(), 1);
  const auto input_of = [&](Part part) { return &gains[layer.sizes.FirstChannel(part)]; };

  Amplify(ColumnNorms(layer.down.kernel, weights), input_of(kQkv));
  for (const Residual* residual : {&layer.attention, &layer.feed_forward}) {
    for (const std::optional<size_t>& norm : {residual->norm_before, residual->output_norm, residual->norm_after}) {
      if (norm) Amplify(ScalesPlusShifts(layer.norms[*norm], weights), input_of(kQkv));
    }
  }
  std::copy_n(input_of(kQkv), layer.sizes.hidden, input_of(kUp));

  Amplify(ColumnNorms(layer.up.kernel, weights), input_of(kDown));
  if (layer.sizes.gated) Amplify(ColumnNorms(layer.gate.kernel, weights), input_of(kDown));
  return gains;
}

}  // namespace model_modifier
