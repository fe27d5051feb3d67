#include "kernels/dense.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/quantize.h"

namespace model_modifier {
namespace {

// To the nearest, ties to even.
uint16_t ToBfloat16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return std::isnan(value) ? 0x7fc0 : static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

const ProductKernels& KernelsFor(const Kernels& kernels, const StoredDense& stored) {
  const bool is_short = stored.precision == Precision::kInt8 && stored.span() == kShortSpan;
  return is_short ? kernels.int8_in_short_spans : kernels[stored.precision];
}

}  // namespace

void StoreDense(float* weights, const float* bias, ChannelHints hints, const StoredDense& stored) {
  float* end = weights + stored.depth * stored.columns;
  std::copy_n(bias, stored.columns, stored.bias());
  switch (stored.precision) {
    case Precision::kFloat32:
      std::copy(weights, end, static_cast<float*>(stored.values()));
      break;
    case Precision::kBfloat16:
      std::transform(weights, end, static_cast<uint16_t*>(stored.values()), ToBfloat16);
      break;
    case Precision::kInt8:
      Quantize(weights, hints, stored);
  }
}

void LoadDense(const StoredDense& stored, size_t first_column, Rows out) {
  const size_t count = stored.columns - first_column;
  std::copy_n(stored.bias() + first_column, count, out[stored.channels]);
  if (stored.precision == Precision::kInt8) return Dequantize(stored, first_column, out);
  for (size_t k = 0; k < stored.channels; ++k) {
    const size_t first = k * stored.columns + first_column;
    if (stored.precision == Precision::kFloat32) {
      std::copy_n(static_cast<const float*>(stored.values()) + first, count, out[k]);
    } else {
      const uint16_t* values = static_cast<const uint16_t*>(stored.values()) + first;
      std::transform(values, values + count, out[k], [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
    }
  }
}

size_t Dense::PackedBytes(const Kernels& kernels, const StoredDense& stored) {
  return KernelsFor(kernels, stored).packed_bytes(stored.depth, stored.columns);
}

Dense::Dense(const Kernels& kernels, const StoredDense& stored, std::byte* memory)
    : kernels_(&KernelsFor(kernels, stored)),
      channels_(stored.channels),
      depth_(stored.depth),
      columns_(stored.columns),
      bias_(stored.bias(), stored.centres()),
      factors_(stored.factors(), stored.scales()),
      terms_(depth_),
      packed_(memory ? memory : own_memory_.emplace(PackedBytes(kernels, stored)).data()) {
  for (size_t k = 0; k < factors_.size(); ++k) terms_[k] = -stored.centres()[k] * factors_[k];
  factors_.resize(depth_);
  kernels_->pack({.depth = depth_,
                  .columns = columns_,
                  .channels = stored.channels,
                  .values = stored.values(),
                  .scales = stored.scales()},
                 packed_);
}

Dense Dense::Of(const Kernels& kernels, StoredDense stored, float* weights, const float* bias) {
  const Memory bytes(stored.Bytes());
  stored.data = bytes.data();
  StoreDense(weights, bias, {}, stored);
  return Dense(kernels, stored);
}

size_t Dense::OperandBytes(size_t rows) const {
  return (DivideUp(depth_, kBlock) * rows + kOperandSlack) * kernels_->row_bytes;
}

void Dense::Encode(Rows values, size_t first_row, size_t rows, size_t first_channel, size_t count,
                   const Operand& operand) const {
  for (size_t i = 0, channel = first_channel; i < count; i += kBlock, channel += kBlock) {
    kernels_->encode(values.From(0, i), rows, BlockSize(count, i),
                     {.factors = &factors_[channel], .terms = &terms_[channel]},
                     operand.At(channel / kBlock, first_row));
  }
}

void Dense::Multiply(const Operand& input, size_t first_row, size_t rows, size_t first_column, size_t columns, Rows out,
                     bool accumulate) const {
  kernels_->multiply({.input = input,
                      .first_row = first_row,
                      .rows = rows,
                      .weights = packed_,
                      .depth = depth_,
                      .all_columns = columns_,
                      .first_column = first_column,
                      .columns = columns,
                      .bias = bias_.data(),
                      .out = out,
                      .accumulate = accumulate});
}

}  // namespace model_modifier
