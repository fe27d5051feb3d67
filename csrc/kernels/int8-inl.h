// int8 formats for CPUs that add products in 32 bits. A block of a row has one scale.
#pragma once

#include "kernels/rotation-inl.h"

namespace model_modifier {
namespace {

// A column's channels lie together in groups. VNNI multiplies unsigned by signed bytes, so there rows are stored with a
// zero point, which the sums start by undoing.
template <size_t kTileRows, size_t kTileVectors, size_t kGroupBytes = 4, int kZero = 0>
struct Int8Groups : Format<uint8_t, int8_t, Ints, kTileRows, kTileVectors> {
  using Base = Format<uint8_t, int8_t, Ints, kTileRows, kTileVectors>;
  using Base::kColumns;
  using typename Base::Block;
  using typename Base::Row;
  static constexpr bool kScaled = true;

  static void PackBlock(const Matrix& matrix, size_t channel, size_t depth, size_t column, Block& block) {
    Interleave<kGroupBytes, kColumns>(matrix, channel, depth, column, block.values);
    __builtin_memcpy(block.scales, matrix.scales + channel / kBlock * matrix.columns + column, sizeof block.scales);
    if constexpr (kZero != 0) {
      static_assert(kGroupBytes == 4);
      int32_t sums[4 * kColumns] = {};
      for (size_t k = 0; k < depth; k += 4) {
        for (size_t i = 0; i < 4 * kColumns; ++i) sums[i] += block.values[k * kColumns + i];
      }
      for (size_t c = 0; c < kColumns; ++c) {
        block.offsets[c] = -kZero * (sums[4 * c] + sums[4 * c + 1] + sums[4 * c + 2] + sums[4 * c + 3]);
      }
    }
  }

  static void Encode(const float* values, size_t count, const Encoding& encoding, Row& row) {
    alignas(64) float mixed[kBlock];
    StartRotation(values, count, encoding, mixed);
    RunVectors runs[kBlock / kRun];
    // Compared as integers, NaN is the largest magnitude, so it reaches the scale and with it the result.
    Ints largest_bits = hn::Zero(di);
    for (size_t run = 0; run < count / kRun; ++run) {
      FinishRotation(mixed + run * kRun, runs[run]);
      for (const Floats x : runs[run]) largest_bits = hn::Max(largest_bits, hn::BitCast(di, hn::Abs(x)));
    }
    const float largest = hwy::BitCastScalar<float>(hn::ReduceMax(di, largest_bits));
    row.scale = largest / 127;
    const auto inverse = [all = Splat(largest > 1e-30f ? 127 / largest : 0)](size_t) { return all; };
    for (size_t run = 0; run < count / kRun; ++run) RoundRun<kZero>(runs[run], inverse, row.values + run * kRun);
  }

  static HWY_INLINE Ints Start(const Row&, const Block& block, size_t v) {
    return kZero ? hn::LoadU(di, block.offsets + v * kLanes) : hn::Zero(di);
  }
};

#if MM_INT8_DOT || !HWY_ARCH_X86
// One instruction adds four products to each lane. Plain NEON has none, and takes four.
struct Int8 : Int8Groups<kPanelRows, kPanelVectors, 4, HWY_ARCH_X86 ? 128 : 0> {
  static constexpr size_t kStep = 8;

  template <size_t R>
  static HWY_INLINE void Step(TileRows<uint8_t> rows, const int8_t* weights, Ints (&sums)[R][kVectors]) {
    const auto dot = [](Ints x, Ints w, Ints sum) {
#if HWY_ARCH_X86 && HWY_MAX_BYTES >= 64
      return Ints{_mm512_dpbusd_epi32(sum.raw, x.raw, w.raw)};
#elif HWY_ARCH_X86
      return Ints{_mm256_dpbusd_avx_epi32(sum.raw, x.raw, w.raw)};
#elif MM_INT8_DOT
      return Ints(vdotq_laneq_s32(sum.raw, vreinterpretq_s8_s32(w.raw), vreinterpretq_s8_s32(x.raw), 0));
#else
      const int8x16_t a = vreinterpretq_s8_s32(vdupq_laneq_s32(x.raw, 0)), b = vreinterpretq_s8_s32(w.raw);
      return Ints(vpadalq_s16(sum.raw, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
#endif
    };
    UNROLL
    for (size_t k = 0; k < kStep; k += 4)
      GroupProduct(sums, TileRows<uint8_t>{rows.first + k}, weights + k * kColumns, dot);
  }
};
#endif

}  // namespace
}  // namespace model_modifier
