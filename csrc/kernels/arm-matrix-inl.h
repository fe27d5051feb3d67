// Arm's matrix instructions, SMMLA and BFMMLA. One multiplies two rows by two columns, eight bytes deep: twice the work
// of a dot product.
#pragma once

#include "kernels/bfloat16-inl.h"
#include "kernels/int8-inl.h"

namespace model_modifier {
namespace {

constexpr size_t kMatrixBytes = 8;

template <class F>
struct ArmMatrix : F {
  using Value = typename F::Value;
  using Sum = typename F::Sum;
  using F::kVectors;
  static constexpr size_t kRowStep = 2, kGroup = kMatrixBytes / sizeof(Value), kStep = 2 * kGroup;

  static HWY_INLINE Ints MultiplyAdd(Ints rows, Ints columns, Ints sum) {
    return Ints(vmmlaq_s32(sum.raw, vreinterpretq_s8_s32(rows.raw), vreinterpretq_s8_s32(columns.raw)));
  }
  static HWY_INLINE Floats MultiplyAdd(Ints rows, Ints columns, Floats sum) {
    return Floats(vbfmmlaq_f32(sum.raw, vreinterpretq_bf16_s32(rows.raw), vreinterpretq_bf16_s32(columns.raw)));
  }

  // For even r, sums[r][v] holds rows r and r + 1 of the first two columns of vector v, and sums[r + 1][v] the others.
  template <size_t R>
  static HWY_INLINE void Step(TileRows<Value> rows, const typename F::Weight* weights, Sum (&sums)[R][kVectors]) {
    UNROLL
    for (size_t k = 0; k < kStep; k += kGroup) {
      const auto load = [&](size_t r) { return vld1_u8(reinterpret_cast<const uint8_t*>(rows[r] + k)); };
      Ints pairs[R / 2];
      UNROLL
      for (size_t r = 0; r < R; r += 2)
        pairs[r / 2] = Pinned(Ints(vreinterpretq_s32_u8(vcombine_u8(load(r), load(r + 1)))));
      UNROLL
      for (size_t i = 0; i < 2 * kVectors; ++i, weights += 2 * kGroup) {
        const Ints columns = Pinned(Ints(vreinterpretq_s32_u8(vld1q_u8(reinterpret_cast<const uint8_t*>(weights)))));
        UNROLL
        for (size_t r = 0; r < R; r += 2) {
          Sum& sum = sums[r + i % 2][i / 2];
          sum = Pinned(MultiplyAdd(pairs[r / 2], columns, sum));
        }
      }
    }
  }

  template <size_t R>
  static HWY_INLINE void Arrange(Sum (&sums)[R][kVectors]) {
    const hn::DFromV<Sum> d;
    UNROLL
    for (size_t r = 0; r < R; r += 2) {
      UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        const Sum left = sums[r][v], right = sums[r + 1][v];
        sums[r][v] = hn::ConcatLowerLower(d, right, left), sums[r + 1][v] = hn::ConcatUpperUpper(d, right, left);
      }
    }
  }
};

using Int8Matrix = ArmMatrix<Int8Groups<kPanelRows, kPanelVectors, kMatrixBytes>>;
using Bfloat16Matrix = ArmMatrix<Bfloat16Groups<kPanelRows, kPanelVectors, kMatrixBytes>>;

}  // namespace
}  // namespace model_modifier
