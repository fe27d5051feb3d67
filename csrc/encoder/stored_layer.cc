#include "encoder/stored_layer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "encoder/channel_gains.h"
#include "kernels/memory.h"

namespace model_modifier {
namespace {

struct Header {
  uint32_t magic, version, precision, hidden, heads, head_size, intermediate, fewer_key_heads, gated;
  uint32_t relative_rows[kRelativeTableCount], zeros[5];
};

size_t RelativeRows(const LayerDescription& layer, RelativeTable table) {
  return layer.relative[table] ? layer.relative_rows : 0;
}

Header HeaderOf(const LayerDescription& layer) {
  const auto word = [](auto value) { return static_cast<uint32_t>(value); };
  return {.magic = 0x54524542,
          .version = kStoredVersion,
          .precision = word(layer.precision),
          .hidden = word(layer.sizes.hidden),
          .heads = word(layer.sizes.heads),
          .head_size = word(layer.sizes.head_size),
          .intermediate = word(layer.sizes.intermediate),
          .fewer_key_heads = word(layer.sizes.heads - layer.sizes.key_value_heads),
          .gated = layer.sizes.gated,
          .relative_rows = {word(RelativeRows(layer, kRelativeKeys)), word(RelativeRows(layer, kRelativeQueries))},
          .zeros = {}};
}

StoredDense DenseOf(const LayerDescription& layer, Part part, std::byte* data = nullptr) {
  StoredDense stored = StoredDense::Of(layer.precision, layer.sizes.Depth(part), layer.sizes.PaddedColumns(part), data);
  // In trained models these are a third of the work, and cause nearly half of the output's squared error.
  stored.sensitive = part == kQkv || part == kAttentionOut;
  return stored;
}

size_t NormOffset(const LayerDescription& layer, size_t index) {
  if (index == 0) return sizeof(Header);
  return NormOffset(layer, index - 1) + sizeof(float) * NormWeights::StoredFloats(layer.norms[index - 1]);
}

size_t RelativeOffset(const LayerDescription& layer, RelativeTable table) {
  if (table == 0) return NormOffset(layer, layer.norms.size()) + sizeof(float) * 2 * Padded(layer.sizes.heads);
  const RelativeTable previous = RelativeTable(table - 1);
  return RelativeOffset(layer, previous) + sizeof(float) * Padded(RelativeRows(layer, previous) * layer.sizes.inner());
}

size_t DenseOffset(const LayerDescription& layer, Part part) {
  if (part != kQkv) return DenseOffset(layer, Part(part - 1)) + DenseOf(layer, Part(part - 1)).Bytes();
  return RelativeOffset(layer, kRelativeTableCount);
}

// Turns each row of [gate | up] into blocks that take turns.
void AlternateBlocks(Rows matrix, size_t rows) {
  const size_t half = matrix.stride / 2;
  for (size_t row = 0; row < rows; ++row) {
    const std::vector<float> halves(matrix[row], matrix[row + 1]);
    for (size_t column = 0; column < half; column += kBlock) {
      const size_t count = BlockSize(half, column);
      std::copy_n(&halves[half + column], count, std::copy_n(&halves[column], count, matrix[row] + 2 * column));
    }
  }
}

}  // namespace

size_t StoredLayer::Bytes(const LayerDescription& layer) { return DenseOffset(layer, kPartCount); }

void StoredLayer::Write(const LayerDescription& layer, Tensors weights, ChannelHints calibration, std::byte* data) {
  const Header header = HeaderOf(layer);
  std::memcpy(data, &header, sizeof header);
  const StoredLayer stored(layer, data);
  for (size_t i = 0; i < layer.norms.size(); ++i) NormWeights::Store(layer.norms[i], weights, stored.norm(i));
  for (const RelativeTable table : {kRelativeKeys, kRelativeQueries}) {
    const size_t size = layer.sizes.head_size;
    if (const auto& term = layer.relative[table])
      CopyView(term->table, weights, stored.relative(table).data(), {size, layer.relative_rows * size, 1});
  }
  const bool guesses = layer.precision == Precision::kInt8 && calibration.deviations.empty();
  const std::vector<float> gains = guesses ? ChannelGains(layer, weights) : std::vector<float>();
  const ChannelHints hints = guesses ? ChannelHints{.gains = gains} : calibration;
  for (const Part part : {kQkv, kAttentionOut, kUp, kDown}) stored.WriteDense(part, weights, hints);
}

void StoredLayer::WriteDense(Part part, Tensors weights, ChannelHints hints) const {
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
    const size_t keys = sizes.first_key_column();
    for (const auto& [from, column] :
         {std::pair{&layer_.query, size_t{0}}, {&layer_.key, keys}, {&layer_.value, sizes.first_value_column()}}) {
      copy(*from, column, {kernel.stride, sizes.head_size, 1}, {sizes.head_size, 1});
    }
    WriteKeyNorms(kernel.From(0, keys), bias + keys);
  } else if (part == kAttentionOut) {
    copy(layer_.attention_out, 0, {sizes.head_size * kernel.stride, kernel.stride, 1}, {1});
    ApplyLayerScale(layer_.attention, weights, kernel, stored.depth + 1);
  } else if (part == kDown) {
    copy(layer_.down, 0, {kernel.stride, 1}, {1});
    ApplyLayerScale(layer_.feed_forward, weights, kernel, stored.depth + 1);
  } else if (sizes.gated) {
    copy(layer_.gate, 0, {kernel.stride, 1}, {1});
    copy(layer_.up, stored.columns / 2, {kernel.stride, 1}, {1});
    AlternateBlocks(kernel, stored.depth + 1);
  } else {
    copy(layer_.up, 0, {kernel.stride, 1}, {1});
  }
  StoreDense(kernel.data, bias, hints.Slice(sizes.FirstChannel(part), sizes.Depth(part)), stored);
}

// `product` is the kernel, with the bias as its last row.
void StoredLayer::ApplyLayerScale(const Residual& residual, Tensors weights, Rows product, size_t rows) const {
  if (!residual.layer_scale.weight) return;
  std::vector<float> scale(layer_.sizes.hidden);
  CopyView(residual.layer_scale, weights, scale.data(), {1});
  const Rows scaled = residual.output_norm ? Rows{norm(*residual.output_norm), Padded(scale.size())} : product;
  for (size_t row = 0; row < (residual.output_norm ? 2 : rows); ++row) {
    std::transform(scale.begin(), scale.end(), scaled[row], scaled[row], std::multiplies());
  }
}

void StoredLayer::WriteKeyNorms(Rows kernel, const float* bias) const {
  const LayerSizes& sizes = layer_.sizes;
  std::vector<float> squares(sizes.key_value_heads * sizes.head_size);
  for (size_t k = 0; k < sizes.hidden; ++k) {
    for (size_t c = 0; c < squares.size(); ++c) squares[c] += kernel[k][c] * kernel[k][c];
  }
  for (size_t head = 0; head < sizes.key_value_heads; ++head) {
    const float* first = &squares[head * sizes.head_size];
    key_kernel_norms()[head] = std::sqrt(std::accumulate(first, first + sizes.head_size, 0.0f));
    key_bias_norms()[head] = L2Norm(bias + head * sizes.head_size, sizes.head_size);
  }
}

StoredLayer StoredLayer::Read(const LayerDescription& layer, std::span<const std::byte> bytes) {
  Header expected = HeaderOf(layer);
  Header header{};
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  Require(header.magic == expected.magic, "these are not the bytes of a compact layer");
  Require(header.version >= 1 && header.version <= kStoredVersion, "the compact weights have format version ",
          header.version, ", which this release cannot read; upgrade model-modifier");
  expected.version = header.version;
  if (header.precision < kPrecisionCount) CheckStoredPrecision(Precision(header.precision), layer.precision);
  Require(std::memcmp(&header, &expected, sizeof header) == 0 && bytes.size() == Bytes(layer),
          "the compact weights are of other sizes than the model states");
  return StoredLayer(layer, const_cast<std::byte*>(bytes.data()));
}

float* StoredLayer::norm(size_t index) const { return reinterpret_cast<float*>(data_ + NormOffset(layer_, index)); }

std::span<float> StoredLayer::relative(RelativeTable table) const {
  return {reinterpret_cast<float*>(data_ + RelativeOffset(layer_, table)),
          RelativeRows(layer_, table) * layer_.sizes.inner()};
}

StoredDense StoredLayer::dense(Part part) const {
  StoredDense stored = DenseOf(layer_, part, data_ + DenseOffset(layer_, part));
  std::memcpy(&stored.version, data_ + offsetof(Header, version), sizeof stored.version);
  return stored;
}

}  // namespace model_modifier
