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
  for (size_t i = 0; i < layer.norms.size(); ++i) norms_.emplace_back(layer.norms[i], stored.norm(i));
  for (const RelativeTable table : {kRelativeKeys, kRelativeQueries}) {
    const std::span<const float> values = stored.relative(table);
    const size_t size = layer.sizes.head_size;
    Relative& own = relative_[table] = {
        .values = {values.begin(), values.end()}, .rows = layer.relative_rows, .size = size, .bound = 0};
    for (size_t i = 0; i < values.size(); i += size) own.bound = std::max(L2Norm(&values[i], size), own.bound);
  }
  key_kernel_norms_.assign(stored.key_kernel_norms(), stored.key_kernel_norms() + layer.sizes.heads);
  key_bias_norms_.assign(stored.key_bias_norms(), stored.key_bias_norms() + layer.sizes.heads);
  ++counters.layers_packed;
}

}  // namespace model_modifier
