#include "encoder/folded_heads.h"

#include <algorithm>

#include "encoder/stored_layer.h"
#include "encoder/workspace.h"

namespace model_modifier {
namespace {

// On one thread, and for rows that are not padded.
void Project(const Dense& dense, Rows in, size_t rows, Rows out) {
  const Workspace encoded(dense.OperandBytes(rows));
  const Operand operand = dense.OperandIn(encoded.data(), rows);
  std::vector<float> padded(dense.depth());
  for (size_t row = 0; row < rows; ++row) {
    std::copy_n(in[row], dense.channels(), padded.data());
    dense.Encode({padded.data(), 0}, row, 1, 0, padded.size(), operand);
  }
  dense.Multiply(operand, 0, rows, 0, dense.columns(), out, /*accumulate=*/false);
}

}  // namespace

FoldedHeads::FoldedHeads(const Kernels& kernels, const LayerDescription& layer, std::span<const std::byte> bytes)
    : sizes_(layer.sizes) {
  const LayerSizes& sizes = layer.sizes;
  const StoredDense stored = StoredLayer::Read(layer, bytes).dense(kQkv);
  // Weights that have been int8 are not rounded so coarsely again.
  const Precision precision = stored.precision == Precision::kInt8 ? Precision::kBfloat16 : stored.precision;
  const size_t width = Width(sizes), size = sizes.head_size, first = sizes.first_key_column();
  const Memory memory(sizeof(float) * width * (stored.columns - first));
  const Rows both{memory.floats(), stored.columns - first};
  LoadDense(stored, first, both);

  const std::vector<float> no_bias(Padded(std::max(width, size)));
  std::vector<float> key(Padded(size) * Padded(width)), value(key.size());
  for (size_t column = 0; column < sizes.key_value_heads * size; column += size) {
    for (size_t k = 0; k < width; ++k) {
      for (size_t c = 0; c < size; ++c) key[c * Padded(width) + k] = both[k][column + c];
      std::copy_n(both[k] + sizes.first_value_column() - first + column, size, &value[k * Padded(size)]);
    }
    keys_.push_back(Dense::Of(kernels, StoredDense::Of(precision, size, width), key.data(), no_bias.data()));
    values_.push_back(Dense::Of(kernels, StoredDense::Of(precision, width, size), value.data(), no_bias.data()));
  }
}

void FoldedHeads::ApplyKeys(Rows queries, size_t sequences, Rows wide, Team& team) const {
  team.ForEach(sizes_.heads, [&](size_t head, size_t) {
    Project(keys_[sizes_.KeyValueHead(head)], queries.From(0, head * sizes_.head_size), sequences,
            {wide[head], sizes_.heads * wide.stride});
  });
}

void FoldedHeads::ApplyValues(Rows wide, size_t sequences, Rows context, Team& team) const {
  team.ForEach(sizes_.heads, [&](size_t head, size_t) {
    const size_t size = sizes_.head_size;
    std::vector<float> padded(sequences * Padded(size));
    const Rows out{padded.data(), Padded(size)};
    Project(values_[sizes_.KeyValueHead(head)], {wide[head], sizes_.heads * wide.stride}, sequences, out);
    for (size_t row = 0; row < sequences; ++row) std::copy_n(out[row], size, context[row] + head * size);
  });
}

}  // namespace model_modifier
