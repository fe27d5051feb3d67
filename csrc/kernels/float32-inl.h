// The plain fp32 format.
#pragma once

#include "kernels/elementwise-inl.h"
#include "kernels/product-inl.h"

namespace model_modifier {
namespace {

// sums[r][v] += *value(r) · vectors[v]
template <size_t R, size_t V, class Value>
HWY_INLINE void FloatStep(Floats (&sums)[R][V], const Value& value, const float* vectors) {
  OuterProduct(
      sums, [&](size_t r) { return LoadFactor(df, value(r)); }, [&](size_t v) { return Load(vectors + v * kLanes); },
      [](Floats x, Floats w, Floats sum) { return Accumulate(x, w, sum); });
}

constexpr size_t kPanelVectors = HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr size_t kPanelRows = (kHas32Registers ? 24 : 12) / kPanelVectors;

struct Float32 : Format<float, float, Floats, kPanelRows, kPanelVectors> {
  static constexpr size_t kStep = 2;

  static void PackBlock(const Matrix& matrix, size_t channel, size_t depth, size_t column, Block& block) {
    Interleave<1, kColumns>(matrix, channel, depth, column, block.values);
  }

  static void Encode(const float* values, size_t count, const Encoding&, Row& row) {
    for (size_t i = 0; i < count; i += kLanes) Store(Load(values + i), row.values + i);
  }

  template <size_t R>
  static HWY_INLINE void Step(TileRows<float> rows, const float* weights, Floats (&sums)[R][kVectors]) {
    UNROLL
    for (size_t i = 0; i < kStep; ++i) {
      FloatStep(sums, [&](size_t r) { return rows[r] + i; }, weights + i * kColumns);
    }
  }
};

}  // namespace
}  // namespace model_modifier
