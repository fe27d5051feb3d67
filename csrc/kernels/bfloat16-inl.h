// bfloat16 formats. Sums are always fp32.
#pragma once

#include "kernels/float32-inl.h"

namespace model_modifier {
namespace {

// For CPUs without bfloat16 arithmetic: weights stay bfloat16 in memory, and each block is widened into L1 once for all
// the rows. F is the fp32 format that then multiplies.
template <class F>
struct Widened : F {
  using Block = typename F::Block;
  using Packed = WeightBlock<uint16_t, float, F::kColumns>;
  using State = Block;

  static HWY_INLINE const Block& Stage(const Packed& packed, size_t depth, Block& block) {
    __builtin_memcpy(&block, &packed, Packed::Bytes(0));
    const auto* pairs = reinterpret_cast<const int32_t*>(packed.values);
    for (size_t k = 0; k < depth; k += 2) {
      UNROLL
      for (size_t column = 0; column < F::kColumns; column += kLanes, pairs += kLanes) {
        const Ints pair = hn::LoadU(di, pairs);
        Store(hn::BitCast(df, hn::ShiftLeft<16>(pair)), block.values + k * F::kColumns + column);
        Store(hn::BitCast(df, hn::And(pair, hn::Set(di, -65536))), block.values + (k + 1) * F::kColumns + column);
      }
    }
    return block;
  }

  static void PackBlock(const Matrix& matrix, size_t channel, size_t depth, size_t column, Packed& packed) {
    Interleave<2, F::kColumns>(matrix, channel, depth, column, packed.values);
    if constexpr (F::kScaled) {
      // Conditioning changes only signs and exponents, so narrowing again loses nothing.
      Block block;
      Stage(packed, depth, block);
      F::Condition(block, depth, matrix.channels - channel);
      __builtin_memcpy(&packed, &block, Packed::Bytes(0));
      for (size_t k = 0; k < depth; ++k) {
        for (size_t c = 0; c < F::kColumns; ++c) {
          const uint32_t bits = hwy::BitCastScalar<uint32_t>(block.values[k * F::kColumns + c]);
          packed.values[(k / 2 * F::kColumns + c) * 2 + k % 2] = static_cast<uint16_t>(bits >> 16);
        }
      }
    }
  }
};

// To the nearest, ties to even.
HWY_INLINE void StoreAsBfloat16(Floats first, Floats second, uint16_t* to) {
#if MM_BFLOAT16_DOT && HWY_ARCH_X86
  _mm512_storeu_si512(to, reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second.raw, first.raw)));
#elif MM_BFLOAT16_DOT
  vst1q_u16(to, vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first.raw), second.raw)));
#else
  const hn::Repartition<hwy::bfloat16_t, decltype(df)> db;
  const hn::RebindToUnsigned<decltype(db)> du;
  hn::StoreU(hn::BitCast(du, hn::OrderedDemote2To(db, first, second)), du, to);
#endif
}

// Both sides in bfloat16. A column's channels lie together in groups.
template <size_t kTileRows, size_t kTileVectors, size_t kGroupBytes = 4>
struct Bfloat16Groups : Format<uint16_t, uint16_t, Floats, kTileRows, kTileVectors> {
  using Base = Format<uint16_t, uint16_t, Floats, kTileRows, kTileVectors>;

  static void PackBlock(const Matrix& matrix, size_t channel, size_t depth, size_t column,
                        typename Base::Block& block) {
    Interleave<kGroupBytes / 2, Base::kColumns>(matrix, channel, depth, column, block.values);
  }

  static void Encode(const float* values, size_t count, const Encoding&, typename Base::Row& row) {
    for (size_t i = 0; i < count; i += 2 * kLanes)
      StoreAsBfloat16(Load(values + i), Load(values + i + kLanes), row.values + i);
  }
};

#if MM_BFLOAT16_DOT && HWY_ARCH_X86
struct Bfloat16Dot : Bfloat16Groups<kPanelRows, kPanelVectors> {
  static constexpr size_t kStep = 2;

  template <size_t R>
  static HWY_INLINE void Step(TileRows<uint16_t> rows, const uint16_t* weights, Floats (&sums)[R][kVectors]) {
    GroupProduct(sums, rows, weights, [](Ints x, Ints w, Floats sum) {
      return Floats{_mm512_dpbf16_ps(sum.raw, reinterpret_cast<__m512bh>(x.raw), reinterpret_cast<__m512bh>(w.raw))};
    });
  }
};
#endif

}  // namespace
}  // namespace model_modifier
