// A dense layer's weights, as every CPU stores them and as one path multiplies them.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/memory.h"

namespace model_modifier {

// Version 2 changed the limits of int8 weights.
inline constexpr uint32_t kStoredVersion = 2;

// A dense layer in one run of bytes. Sizes are padded; numbers are little-endian; the arrays follow one another:
//
//   bias     float [columns]
//   centres  float [depth]             int8 only
//   factors  float [depth]             int8 only
//   scales   float [blocks, columns]   int8 only
//   values   float, bfloat16 or int8 [depth, columns]
//
// Compact models hold these bytes, so a change here, or to the int8 limits and rotation, is a new format version.
struct StoredDense {
  Precision precision;
  size_t channels, depth, columns;  // `depth` is `channels`, padded
  std::byte* data;
  uint32_t version = kStoredVersion;
  bool sensitive = false;  // whether its error is worth the time of short spans

  static StoredDense Of(Precision precision, size_t channels, size_t columns, std::byte* data = nullptr) {
    return {.precision = precision,
            .channels = channels,
            .depth = Padded(channels),
            .columns = Padded(columns),
            .data = data};
  }

  // Weights of version 1 keep to kPairLimit but not to kWeightNormLimit, which short spans nearly always meet. A narrow
  // layer is too cheap to be worth the error of long ones.
  size_t span() const { return version == 1 || sensitive || depth < kBlock ? kShortSpan : kLongSpan; }
  size_t Int8Only(size_t count) const { return precision == Precision::kInt8 ? count : 0; }
  size_t ScaleCount() const { return Int8Only(DivideUp(depth, kBlock) * columns); }
  size_t FloatCount() const { return columns + Int8Only(2 * depth) + ScaleCount(); }
  size_t Bytes() const { return 4 * FloatCount() + depth * columns * (4 >> static_cast<int>(precision)); }

  float* bias() const { return reinterpret_cast<float*>(data); }
  float* centres() const { return bias() + columns; }
  float* factors() const { return centres() + Int8Only(depth); }
  float* scales() const { return factors() + Int8Only(depth); }
  void* values() const { return bias() + FloatCount(); }
};

// What is known of the input channels. int8 uses it to lower its error. Each span is empty, or has every channel.
struct ChannelHints {
  std::span<const float> means = {}, deviations = {};  // from calibration
  std::span<const float> gains = {};                   // without it: 1 for a usual channel, more for a likely outlier

  ChannelHints Slice(size_t first, size_t count) const {
    const auto slice = [&](std::span<const float> all) { return all.empty() ? all : all.subspan(first, count); };
    return {slice(means), slice(deviations), slice(gains)};
  }
};

// Fills `stored` from float `weights` [depth, columns], which it may overwrite, and `bias` [columns].
void StoreDense(float* weights, const float* bias, ChannelHints hints, const StoredDense& stored);

// The reverse, for the columns from a multiple of kPadding on. `out` gets a row for each channel, and then the bias.
void LoadDense(const StoredDense& stored, size_t first_column, Rows out);

class Dense {
 public:
  static size_t PackedBytes(const Kernels& kernels, const StoredDense& stored);

  // Packs into memory of its own, or into `memory`: PackedBytes() bytes, aligned to 64, that outlive this object.
  Dense(const Kernels& kernels, const StoredDense& stored, std::byte* memory = nullptr);
  // Stores and packs. `stored` needs no data; the other arguments are those of StoreDense.
  static Dense Of(const Kernels& kernels, StoredDense stored, float* weights, const float* bias);

  size_t channels() const { return channels_; }
  size_t depth() const { return depth_; }
  size_t columns() const { return columns_; }
  const ProductKernels& kernels() const { return *kernels_; }

  size_t OperandBytes(size_t rows) const;
  Operand OperandIn(std::byte* memory, size_t rows) const { return {memory, rows, kernels_->row_bytes}; }

  // Encodes `count` channels of some rows, from the start of a block. `values` begin at `first_row` and
  // `first_channel`.
  void Encode(Rows values, size_t first_row, size_t rows, size_t first_channel, size_t count,
              const Operand& operand) const;

  void Multiply(const Operand& input, size_t first_row, size_t rows, size_t first_column, size_t columns, Rows out,
                bool accumulate) const;

 private:
  const ProductKernels* kernels_;
  size_t channels_, depth_, columns_;
  std::vector<float> bias_, factors_, terms_;
  std::optional<Memory> own_memory_;
  std::byte* packed_;
};

}  // namespace model_modifier
