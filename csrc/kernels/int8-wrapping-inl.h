// The int8 format for x86 without dot products. It adds a strand's products in a 16-bit lane, as kernels.h explains.
//
// The instruction that widens two strands' sums also multiplies each by a factor, so every strand of a row has a scale
// of its own at no cost.
#pragma once

#include "kernels/strands-inl.h"

namespace model_modifier {
namespace {

#if HWY_MAX_BYTES >= 64
#define MM_VECTOR(number) "%%zmm" #number
#else
#define MM_VECTOR(number) "%%ymm" #number
#endif

// Sums are widened after each span of this many channels, which is two strands.
template <size_t kSpan>
struct Int8Wrapping : Format<uint8_t, int8_t, Ints, 2, 4>, Strands<kSpan> {
  static constexpr size_t kSpans = kBlock / kSpan, kStep = 16, kRowStep = 2;
  static constexpr bool kScaled = true, kOwnTile = true;
  static constexpr hn::Repartition<int16_t, decltype(di)> d16{};
  static constexpr hn::Repartition<int8_t, decltype(di)> d8{};
  static constexpr hn::Repartition<uint8_t, decltype(di)> du8{};
  using Shorts = hn::Vec<decltype(d16)>;

  using Row = typename Strands<kSpan>::Row;
  struct Block {
    float scales[kColumns];
    int16_t starts[kSpans][kColumns][2];  // undo the rows' zero point, modulo 2¹⁶
    int8_t values[kBlock * kColumns];     // [depth / 4, kColumns, 4]

    static constexpr size_t Bytes(size_t depth) { return sizeof scales + sizeof starts + depth * kColumns; }
  };
  using Packed = Block;

  static HWY_INLINE auto Weights(const int8_t* weights, size_t channel, size_t v) {
    return hn::LoadU(d8, weights + channel * kColumns + 4 * kLanes * v);
  }

  // Stored weights of version 1 promise no norm. Should a column be past the limit, it is rounded again.
  static void LimitNorms(Block& block, size_t depth) {
    alignas(64) int32_t most_squares[kColumns] = {};
    for (size_t first = 0; first < depth; first += kSpan) {
      for (size_t v = 0; v < kVectors; ++v) {
        Ints squares[2] = {hn::Zero(di), hn::Zero(di)};
        for (size_t k = first; k < first + kSpan; k += 4) {
          const auto sizes = hn::Abs(Weights(block.values, k, v));
          const Ints pairs = hn::BitCast(di, hn::SatWidenMulPairwiseAdd(d16, hn::BitCast(du8, sizes), sizes));
          squares[0] = hn::Add(squares[0], hn::And(pairs, hn::Set(di, 0xffff)));
          squares[1] = hn::Add(squares[1], hn::ShiftRight<16>(pairs));
        }
        int32_t* most = most_squares + v * kLanes;
        hn::Store(hn::Max(hn::Load(di, most), hn::Max(squares[0], squares[1])), di, most);
      }
    }
    for (size_t column = 0; column < kColumns; ++column) {
      const float norm = __builtin_sqrtf(static_cast<float>(most_squares[column]));
      if (HWY_LIKELY(norm <= kWeightNormLimit)) continue;
      const float share = (kWeightNormLimit - kRoundingNorm) / norm;
      block.scales[column] /= share;
      for (size_t k = 0; k < depth; ++k) {
        int8_t& weight = block.values[(k / 4 * kColumns + column) * 4 + k % 4];
        weight = static_cast<int8_t>(__builtin_lrintf(weight * share));
      }
    }
  }

  static void PackBlock(const Matrix& matrix, size_t channel, size_t depth, size_t column, Block& block) {
    Interleave<4, kColumns>(matrix, channel, depth, column, block.values);
    __builtin_memcpy(block.scales, matrix.scales + channel / kBlock * matrix.columns + column, sizeof block.scales);
    if constexpr (kSpan == kShortSpan) LimitNorms(block, depth);
    const auto zeros = hn::Set(du8, kActivationLimit);
    for (size_t span = 0; span < depth / kSpan; ++span) {
      for (size_t v = 0; v < kVectors; ++v) {
        Shorts start = hn::Zero(d16);
        for (size_t k = span * kSpan; k < (span + 1) * kSpan; k += 4) {
          start = hn::Sub(start, hn::SatWidenMulPairwiseAdd(d16, zeros, Weights(block.values, k, v)));
        }
        hn::StoreU(start, d16, block.starts[span][v * kLanes]);
      }
    }
  }

  template <size_t R>
  static HWY_INLINE void Step(const uint8_t* rows, const int8_t* weights, Shorts (&sums)[R][kVectors]) {
#if HWY_MAX_BYTES >= 32
    if constexpr (R == 2) {
      // In assembly, because the order matters by a tenth, and GCC spills if it has to fill every register. On Zen 3,
      // a search of tiles and orders found none that is more than 2% faster.
      // clang-format off
      asm volatile(
          ".irp k, 0, 4, 8, 12\n"
          "vpbroadcastd \\k(%[rows]), " MM_VECTOR(11) "\n"
          "vmovups (\\k+0)*%c[v](%[weights]), " MM_VECTOR(12) "\n"
          "vpmaddubsw " MM_VECTOR(12) ", " MM_VECTOR(11) ", " MM_VECTOR(8) "\n"
          "vmovups (\\k+1)*%c[v](%[weights]), " MM_VECTOR(13) "\n"
          "vpmaddubsw " MM_VECTOR(13) ", " MM_VECTOR(11) ", " MM_VECTOR(9) "\n"
          "vpmaddubsw (\\k+2)*%c[v](%[weights]), " MM_VECTOR(11) ", " MM_VECTOR(10) "\n"
          "vpmaddubsw (\\k+3)*%c[v](%[weights]), " MM_VECTOR(11) ", " MM_VECTOR(11) "\n"
          "vpbroadcastd \\k+%c[row](%[rows]), " MM_VECTOR(15) "\n"
          "vpmaddubsw " MM_VECTOR(12) ", " MM_VECTOR(15) ", " MM_VECTOR(12) "\n"
          "vpmaddubsw " MM_VECTOR(13) ", " MM_VECTOR(15) ", " MM_VECTOR(13) "\n"
          "vpmaddubsw (\\k+2)*%c[v](%[weights]), " MM_VECTOR(15) ", " MM_VECTOR(14) "\n"
          "vpmaddubsw (\\k+3)*%c[v](%[weights]), " MM_VECTOR(15) ", " MM_VECTOR(15) "\n"
          "vpaddw " MM_VECTOR(8) ", %0, %0\n"
          "vpaddw " MM_VECTOR(9) ", %1, %1\n"
          "vpaddw " MM_VECTOR(10) ", %2, %2\n"
          "vpaddw " MM_VECTOR(11) ", %3, %3\n"
          "vpaddw " MM_VECTOR(12) ", %4, %4\n"
          "vpaddw " MM_VECTOR(13) ", %5, %5\n"
          "vpaddw " MM_VECTOR(14) ", %6, %6\n"
          "vpaddw " MM_VECTOR(15) ", %7, %7\n"
          ".endr"
          : "+x"(sums[0][0].raw), "+x"(sums[0][1].raw), "+x"(sums[0][2].raw), "+x"(sums[0][3].raw),
            "+x"(sums[1][0].raw), "+x"(sums[1][1].raw), "+x"(sums[1][2].raw), "+x"(sums[1][3].raw)
          : [rows] "r"(rows), [weights] "r"(weights), [v] "i"(4 * kLanes), [row] "i"(sizeof(Row))
          : "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
      // clang-format on
      return;
    }
#endif
    UNROLL
    for (size_t k = 0; k < kStep; k += 4) {
      OuterProduct(
          sums, [&](size_t r) { return hn::BitCast(du8, LoadFactor(di, rows + r * sizeof(Row) + k)); },
          [&](size_t v) { return Weights(weights, k, v); },
          [](auto x, auto w, Shorts sum) { return Pinned(hn::Add(sum, hn::SatWidenMulPairwiseAdd(d16, x, w))); });
    }
  }

  template <size_t R>
  static HWY_INLINE void Tile(const Row* rows, const Block& block, size_t depth, const Target& target,
                              Prefetcher& prefetcher) {
    Ints totals[R][kVectors];
    UNROLL
    for (size_t r = 0; r < R; ++r) {
      target.Prefetch<Int8Wrapping>(r);
      UNROLL
      for (size_t v = 0; v < kVectors; ++v) totals[r][v] = Pinned(hn::Zero(di));
    }
    const uint8_t* values = rows->values;
    const int8_t* weights = block.values;
    // Unrolled, these loops are as fast in L1 but up to 6% slower on a model.
    NO_UNROLL
    for (size_t span = 0; span * kSpan < depth; ++span) {
      Shorts sums[R][kVectors];
      UNROLL
      for (size_t r = 0; r < R; ++r) {
        const int16_t* starts = Reloaded(block.starts[span][0]);
        UNROLL
        for (size_t v = 0; v < kVectors; ++v) sums[r][v] = hn::LoadU(d16, starts + 2 * kLanes * v);
      }
      NO_UNROLL
      for (size_t k = 0; k < kSpan; k += kStep) {
        prefetcher.Advance();
        Step(values, weights, sums);
        values = Reloaded(values + kStep), weights = Reloaded(weights + kStep * kColumns);
      }
      UNROLL
      for (size_t r = 0; r < R; ++r) {
        const Shorts factors = hn::BitCast(d16, LoadFactor(di, rows[r].factors[span]));
        UNROLL
        for (size_t v = 0; v < kVectors; ++v) {
          totals[r][v] = hn::Add(hn::WidenMulPairwiseAdd(di, sums[r][v], factors), totals[r][v]);
        }
      }
    }
    UNROLL
    for (size_t r = 0; r < R; ++r) {
      UNROLL
      for (size_t v = 0; v < kVectors; ++v) target.Add<Int8Wrapping>(rows[r], block, r, v, totals[r][v]);
    }
  }

  static HWY_INLINE void Tile(const Row* rows, size_t count, const Block& block, size_t depth, const Target& target,
                              Prefetcher& prefetcher, State&) {
    HWY_LIKELY(count == 2) ? Tile<2>(rows, block, depth, target, prefetcher)
                           : Tile<1>(rows, block, depth, target, prefetcher);
  }
};

}  // namespace
}  // namespace model_modifier
