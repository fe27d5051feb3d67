#include "encoder/stored_layer.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/memory.h"

namespace model_modifier {
namespace {

struct Header {
  uint32_t magic, version, precision, hidden, heads, head_size, intermediate, zeros[9];
};

Header HeaderOf(const LayerDescription& layer) {
  const auto word = [](auto value) { return static_cast<uint32_t>(value); };
  return {.magic = 0x54524542,
          .version = 1,
          .precision = word(layer.precision),
          .hidden = word(layer.sizes.hidden),
          .heads = word(layer.sizes.heads),
          .head_size = word(layer.sizes.head_size),
          .intermediate = word(layer.sizes.intermediate),
          .zeros = {}};
}

StoredDense DenseOf(const LayerDescription& layer, Part part, std::byte* data = nullptr) {
  return StoredDense::Of(layer.precision, layer.sizes.Depth(part), layer.sizes.PaddedColumns(part), data);
}

size_t DenseOffset(const LayerDescription& layer, Part part) {
  if (part != kQkv) return DenseOffset(layer, Part(part - 1)) + DenseOf(layer, Part(part - 1)).Bytes();
  return sizeof(Header) + sizeof(float) * (layer.norms.size() * NormWeights::StoredFloats(layer.sizes.hidden) +
                                           2 * Padded(layer.sizes.heads));
}

}  // namespace

size_t StoredLayer::Bytes(const LayerDescription& layer) { return DenseOffset(layer, kPartCount); }

void StoredLayer::Write(const LayerDescription& layer, Tensors weights, ChannelHints calibration, std::byte* data) {
  const Header header = HeaderOf(layer);
  std::memcpy(data, &header, sizeof header);
  const StoredLayer stored(layer, data);
  for (size_t i = 0; i < layer.norms.size(); ++i)
    NormWeights::Store(layer.norms[i], layer.sizes.hidden, weights, stored.norm(i));
  for (const Part part : {kQkv, kAttentionOut, kUp, kDown}) stored.WriteDense(part, weights, calibration);
}

void StoredLayer::WriteDense(Part part, Tensors weights, ChannelHints calibration) const {
  const LayerSizes& sizes = layer_.sizes;
  const StoredDense stored = dense(part);
  const Memory memory(sizeof(float) * (stored.depth + 1) * stored.columns);
  const Rows kernel{memory.floats(), stored.columns};
  float* bias = kernel[stored.depth];
  const auto copy = [&](const DenseDescription& from, size_t column, Extents kernel_strides, Extents bias_strides) {
    CopyView(from.kernel, weights, kernel.data + column, kernel_strides);
    CopyView(from.bias, weights, bias + column, bias_strides);
  };
  if (part == kQkv) {
    const size_t inner = Padded(sizes.inner());
    for (size_t column = 0; const DenseDescription* from : {&layer_.query, &layer_.key, &layer_.value}) {
      copy(*from, column, {kernel.stride, sizes.head_size, 1}, {sizes.head_size, 1});
      column += inner;
    }
    WriteKeyNorms(kernel.From(0, inner), bias + inner);
  } else if (part == kAttentionOut) {
    copy(layer_.attention_out, 0, {sizes.head_size * kernel.stride, kernel.stride, 1}, {1});
  } else {
    copy(part == kUp ? layer_.up : layer_.down, 0, {kernel.stride, 1}, {1});
  }
  StoreDense(kernel.data, bias, calibration.Slice(sizes.FirstChannel(part), sizes.Depth(part)), stored);
}

void StoredLayer::WriteKeyNorms(Rows kernel, const float* bias) const {
  const LayerSizes& sizes = layer_.sizes;
  std::vector<float> squares(sizes.inner());
  for (size_t k = 0; k < sizes.hidden; ++k) {
    for (size_t c = 0; c < squares.size(); ++c) squares[c] += kernel[k][c] * kernel[k][c];
  }
  for (size_t head = 0; head < sizes.heads; ++head) {
    const float* first = &squares[head * sizes.head_size];
    key_kernel_norms()[head] = std::sqrt(std::accumulate(first, first + sizes.head_size, 0.0f));
    key_bias_norms()[head] = L2Norm(bias + head * sizes.head_size, sizes.head_size);
  }
}

StoredLayer StoredLayer::Read(const LayerDescription& layer, std::span<const std::byte> bytes) {
  const Header expected = HeaderOf(layer);
  Header header{};
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  Require(header.magic == expected.magic, "these are not the bytes of a compact layer");
  Require(header.version == expected.version, "the compact weights have format version ", header.version,
          ", which this release cannot read; upgrade model-modifier");
  if (header.precision < kPrecisionCount) CheckStoredPrecision(Precision(header.precision), layer.precision);
  Require(std::memcmp(&header, &expected, sizeof header) == 0 && bytes.size() == Bytes(layer),
          "the compact weights are of other sizes than the model states");
  return StoredLayer(layer, const_cast<std::byte*>(bytes.data()));
}

float* StoredLayer::norm(size_t index) const {
  return reinterpret_cast<float*>(data_ + sizeof(Header)) + index * NormWeights::StoredFloats(layer_.sizes.hidden);
}

StoredDense StoredLayer::dense(Part part) const { return DenseOf(layer_, part, data_ + DenseOffset(layer_, part)); }

}  // namespace model_modifier
