// int8 formats. They differ only in the instruction that multiplies: all of them compute the same integer sums.
//
// A block of a row is centred, balanced and rotated by a Hadamard matrix, which spreads an outlying channel over the
// whole block, and is then rounded with a scale of its own. quantize.cc does the inverse to the weights.
#pragma once

#include "kernels/float32-inl.h"

namespace model_modifier {
namespace {

// The Hadamard transform of the lanes of one vector.
HWY_INLINE Floats RotateLanes(Floats v) {
  const auto butterfly = [&](int distance, Floats partner) {
    const auto is_second = hn::RebindMask(df, hn::TestBit(hn::Iota(di, 0), hn::Set(di, distance)));
    v = hn::MulAdd(v, hn::IfThenElse(is_second, Splat(-1), Splat(1)), partner);
  };
  butterfly(1, hn::Reverse2(df, v));
  butterfly(2, hn::Shuffle1032(v));
#if HWY_MAX_BYTES >= 32
  butterfly(4, hn::SwapAdjacentBlocks(v));
#endif
#if HWY_MAX_BYTES >= 64
  butterfly(8, hn::ConcatLowerUpper(df, v, v));
#endif
  return v;
}

// The Hadamard transform across N vectors, in(i) to out[i · stride].
template <size_t N, class In>
HWY_INLINE void RotateVectors(const In& in, float* out, size_t stride) {
  Floats v[N];
  UNROLL
  for (size_t i = 0; i < N; ++i) v[i] = in(i);
  UNROLL
  for (size_t distance = 1; distance < N; distance *= 2) {
    UNROLL
    for (size_t i = 0; i < N; ++i) {
      if (i & distance) continue;
      const Floats first = v[i];
      v[i] = hn::Add(first, v[i + distance]);
      v[i + distance] = hn::Sub(first, v[i + distance]);
    }
  }
  UNROLL
  for (size_t i = 0; i < N; ++i) Store(v[i], out + i * stride);
}

HWY_INLINE void Rotate(const float* values, size_t count, const float* centres, const float* factors, float* out) {
  for (size_t run = 0; run < count; run += kPadding) {
    const auto balanced = [&](size_t v) {
      const size_t i = run + v * kLanes;
      return RotateLanes(hn::Mul(hn::Sub(Load(values + i), Load(centres + i)), Load(factors + i)));
    };
    RotateVectors<kPadding / kLanes>(balanced, out + run, kLanes);
  }
  const size_t runs = RotationSize(count) / kPadding;
  for (size_t i = 0; runs > 1 && i < kPadding; i += kLanes) {
    const auto stored = [&](size_t run) { return Load(out + i + run * kPadding); };
    runs == 4 ? RotateVectors<4>(stored, out + i, kPadding) : RotateVectors<2>(stored, out + i, kPadding);
  }
}

// x86 multiplies unsigned by signed bytes, so there rows are stored with a zero point, which the sums start by undoing.
template <size_t kTileRows, size_t kTileVectors, int kZero = HWY_ARCH_X86 ? kActivationLimit : 0>
struct Int8Quads : Format<uint8_t, int8_t, Ints, kTileRows, kTileVectors> {
  using Base = Format<uint8_t, int8_t, Ints, kTileRows, kTileVectors>;
  using Base::kColumns;
  using typename Base::Block;
  using typename Base::Row;
  static constexpr bool kScaled = true;

  static void PackBlock(const Matrix& matrix, size_t channel, size_t depth, size_t column, Block& block) {
    Interleave<4, kColumns>(matrix, channel, depth, column, block.values);
    int32_t sums[4 * kColumns] = {};
    for (size_t k = 0; k < depth; k += 4) {
      for (size_t i = 0; i < 4 * kColumns; ++i) sums[i] += block.values[k * kColumns + i];
    }
    for (size_t c = 0; c < kColumns; ++c) {
      block.scales[c] = matrix.scales[channel / kBlock * matrix.columns + column + c];
      block.offsets[c] = -kZero * (sums[4 * c] + sums[4 * c + 1] + sums[4 * c + 2] + sums[4 * c + 3]);
    }
  }

  static void Encode(const float* values, size_t count, const float* centres, const float* factors, Row& row) {
    alignas(64) float rotated[kBlock];
    Rotate(values, count, centres, factors, rotated);
    // Compared as integers, NaN is the largest magnitude, so it reaches the scale and with it the result.
    Ints largest_bits = hn::Zero(di);
    for (size_t i = 0; i < count; i += kLanes) {
      largest_bits = hn::Max(largest_bits, hn::BitCast(di, hn::Abs(Load(rotated + i))));
    }
    const float largest = hwy::BitCastScalar<float>(hn::ReduceMax(di, largest_bits));
    row.scale = largest / kActivationLimit;
    // Adding 1.5·2²³ rounds to an integer and leaves it in the lowest byte.
    const Floats inverse = Splat(largest > 1e-30f ? kActivationLimit / largest : 0), rounder = Splat(0x1.8p23f + kZero);
    const hn::Repartition<int16_t, decltype(di)> d16;
    const hn::Repartition<uint8_t, decltype(di)> d8;
    const auto rounded = [&](size_t i) {
      return hn::And(hn::BitCast(di, hn::MulAdd(Load(rotated + i), inverse, rounder)), hn::Set(di, 0xff));
    };
    const auto pair = [&](size_t i) { return hn::OrderedDemote2To(d16, rounded(i), rounded(i + kLanes)); };
    for (size_t i = 0; i < count; i += 4 * kLanes) {
      hn::StoreU(hn::OrderedDemote2To(d8, pair(i), pair(i + 2 * kLanes)), d8, row.values + i);
    }
  }

  static HWY_INLINE Ints Start(const Row&, const Block& block, size_t v) {
    return hn::LoadU(di, block.offsets + v * kLanes);
  }
};

#if MM_INT8_DOT || !HWY_ARCH_X86
// One instruction adds four products to each lane. Plain NEON has none, and takes four.
struct Int8 : Int8Quads<kPanelRows, kPanelVectors> {
  static constexpr size_t kStep = 4;

  template <size_t R>
  static HWY_INLINE void Step(TileRows<uint8_t> rows, const int8_t* weights, Ints (&sums)[R][kVectors]) {
    GroupProduct(sums, rows, weights, [](Ints x, Ints w, Ints sum) {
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
    });
  }
};
#else
// Pairs of products come as int16. kOctetLimit lets four of those be added before they are widened, which takes five
// multiplying instructions for sixteen channels in place of eight.
struct Int8 : Int8Quads<kHas32Registers ? 8 : 4, 2> {
  static constexpr size_t kStep = 16, kQuads = kStep / 4;
  static constexpr size_t kHeld = kHas32Registers ? kQuads * kVectors : 3;  // weight vectors that get a register

  template <size_t R>
  static HWY_INLINE void Step(TileRows<uint8_t> rows, const int8_t* weights, Ints (&sums)[R][kVectors]) {
    const hn::Repartition<int16_t, decltype(di)> d16;
    const hn::Repartition<int8_t, decltype(di)> d8;
    const hn::RebindToUnsigned<decltype(d8)> du8;
    const auto load = [&](size_t i) { return hn::LoadU(d8, weights + 4 * kLanes * i); };
    decltype(load(0)) held[kHeld];
    UNROLL
    for (size_t i = 0; i < kHeld; ++i) held[i] = Pinned(load(i));
    UNROLL
    for (size_t r = 0; r < R; ++r) {
      weights = Reloaded(weights);
      hn::Vec<decltype(d16)> octets[kVectors];
      UNROLL
      for (size_t quad = 0; quad < kQuads; ++quad) {
        const auto x = hn::BitCast(du8, LoadFactor(di, rows[r] + 4 * quad));
        UNROLL
        for (size_t v = 0; v < kVectors; ++v) {
          const size_t i = quad * kVectors + v;
          const auto pairs = hn::SatWidenMulPairwiseAdd(d16, x, i < kHeld ? held[i] : load(i));
          octets[v] = Pinned(quad ? hn::Add(octets[v], pairs) : pairs);
        }
      }
      UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        sums[r][v] = Accumulate(hn::WidenMulPairwiseAdd(di, octets[v], hn::Set(d16, 1)), sums[r][v]);
      }
    }
  }
};
#endif

}  // namespace
}  // namespace model_modifier
