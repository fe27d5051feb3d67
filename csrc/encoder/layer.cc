#include "encoder/layer.h"

#include "encoder/counters.h"
#include "encoder/stored_layer.h"

namespace model_modifier {

Layer::Layer(const Kernels& kernels, const LayerDescription& layer, std::span<const std::byte> bytes) {
  const StoredLayer stored = StoredLayer::Read(layer, bytes);
  size_t offsets[kPartCount + 1] = {};
  for (int part = 0; part < kPartCount; ++part) {
    offsets[part + 1] = offsets[part] + Dense::PackedBytes(kernels, stored.dense(Part(part)));
  }
  memory_.emplace(offsets[kPartCount]);
  for (int part = 0; part < kPartCount; ++part) {
    dense_.emplace_back(kernels, stored.dense(Part(part)), memory_->data() + offsets[part]);
  }
  for (size_t i = 0; i < layer.norms.size(); ++i) norms_.emplace_back(stored.norm(i), layer.sizes.hidden);
  key_kernel_norms_.assign(stored.key_kernel_norms(), stored.key_kernel_norms() + layer.sizes.heads);
  key_bias_norms_.assign(stored.key_bias_norms(), stored.key_bias_norms() + layer.sizes.heads);
  ++counters.layers_packed;
}

}  // namespace model_modifier
