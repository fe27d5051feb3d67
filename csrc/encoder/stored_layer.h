// A layer's parameters in one run of bytes that suits every CPU. Packing starts from it, and compact models keep it.
//
//   header    16 uint32: "BERT", version, precision, hidden, heads, head size, intermediate, how many fewer key heads
//             there are, whether it is gated, the rows of each relative table, zeros
//   norms     NormWeights for each norm that the layer has
//   key norms float [2, padded heads]: for each key head, the L2 norms of its kernel and of its bias
//   relative  float [heads, rows, head size], padded, for each relative table that the layer has
//   dense     a StoredDense for each Part
//
// A layer scale is multiplied into the output norm or, without one, into the last product of its sublayer.
#pragma once

#include "encoder/parameters.h"
#include "kernels/dense.h"

namespace model_modifier {

class StoredLayer {
 public:
  static size_t Bytes(const LayerDescription& layer);

  // Writes a layer into Bytes() zeroed bytes. `calibration` covers all of the layer's channels.
  static void Write(const LayerDescription& layer, Tensors weights, ChannelHints calibration, std::byte* data);
  // Throws std::invalid_argument unless the bytes are a layer of these sizes and this precision.
  static StoredLayer Read(const LayerDescription& layer, std::span<const std::byte> bytes);

  float* norm(size_t index) const;
  float* key_kernel_norms() const { return norm(layer_.norms.size()); }
  float* key_bias_norms() const { return key_kernel_norms() + Padded(layer_.sizes.heads); }
  std::span<float> relative(RelativeTable table) const;
  StoredDense dense(Part part) const;

 private:
  StoredLayer(const LayerDescription& layer, std::byte* data) : layer_(layer), data_(data) {}

  void WriteDense(Part part, Tensors weights, ChannelHints hints) const;
  void ApplyLayerScale(const Residual& residual, Tensors weights, Rows product, size_t rows) const;
  void WriteKeyNorms(Rows kernel, const float* bias) const;

  const LayerDescription& layer_;
  std::byte* data_;
};

}  // namespace model_modifier
