// The fp32 format for AMD Zen.
#pragma once

#include "kernels/float32-inl.h"

namespace model_modifier {
namespace {

// Winograd's inner product: x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁. The last two terms sum to one offset for
// each row and one for each column, so a multiplication becomes two additions. AMD Zen has adders beside its
// multipliers, and taking half of the pairs this way keeps both kinds busy.
//
// The tile's two vectors take turns. For each pair one multiplies plainly, and the other then adds its weights to x₀
// and x₁ in place. That needs no further register, and so leaves AVX2 enough sums to hide the latency.
//
// To round no worse than a plain product, rows and columns are scaled to a like size by powers of two, and every other
// pair that a vector takes has its second channel negated on both sides, so that the offsets of one-signed inputs
// cancel. The error then grows with ‖x‖·‖w‖, where a plain product's grows with the terms xₖwₖ. The two are alike
// unless a large xₖ meets a tiny wₖ or the reverse. So a block of weights that differ widely in size is multiplied
// plainly, and so is a block of a row in which a few values dwarf the rest.
struct Winograd : Format<float, float, Floats, kHas32Registers ? 12 : 5, 2> {
  static constexpr size_t kStep = 4;
  static constexpr bool kScaled = true;
  static constexpr float kSigns[16] = {1, 1, 1, 1, 1, -1, 1, -1, 1, 1, 1, 1, 1, -1, 1, -1};
  static_assert(kLanes % 8 == 0);

  // Rows and weights are scaled and signed as for Winograd's product, which changes no digit.
  struct Fallback : Float32 {
    static constexpr bool kScaled = true;
  };
  // Such a block has no offsets, and NaN in their place.
  static HWY_INLINE bool NeedsFallback(const Block& block) { return block.offsets[0] != block.offsets[0]; }
  static HWY_INLINE bool NeedsFallback(const Row& row) { return row.offsets[0] != row.offsets[0]; }

  // Between these, a sum of squares has neither overflowed nor lost its terms to underflow.
  static constexpr float kLeastSquares = 1e-30f, kMostSquares = 1e30f;

  static HWY_INLINE Floats PowerOfTwoBelow(Floats x) { return hn::And(x, hn::BitCast(df, hn::Set(di, 0x7f800000))); }
  // The power of two nearest to the root of a mean square.
  static HWY_INLINE Floats ScaleOf(Floats mean_square) {
    return PowerOfTwoBelow(hn::Sqrt(hn::Add(mean_square, mean_square)));
  }
  static HWY_INLINE Floats Inverse(Floats scale) {
    return hn::IfThenZeroElse(hn::Eq(scale, hn::Zero(df)), hn::Div(Splat(1), scale));
  }

  // Whether the scaled weights of the first `channels` are of one size, about 1. Columns of zeros have a scale of 0 and
  // do not count. Normally distributed weights fail in about one block of a hundred.
  static bool AreEven(const Block& block, size_t channels) {
    constexpr float kLeastChannel = 1.0f / 8, kSmall = 1.0f / 32, kVanishing = 0x1p-18f;
    const auto is_used = [&](size_t column) { return hn::Ne(Load(block.scales + column), hn::Zero(df)); };
    const auto size_at = [&](size_t k, size_t column) { return hn::Abs(Load(block.values + k * kColumns + column)); };
    size_t used = 0;
    for (size_t column = 0; column < kColumns; column += kLanes) {
      Floats least = Splat(1), small = hn::Zero(df);
      for (size_t k = 0; k < channels; ++k) {
        least = hn::Min(least, size_at(k, column));
        small = hn::Add(small, hn::IfThenElseZero(hn::Lt(size_at(k, column), Splat(kSmall)), Splat(1)));
      }
      const auto uneven = hn::Or(hn::Lt(least, Splat(kVanishing)), hn::Gt(small, Splat(channels / 4.0f)));
      if (!hn::AllFalse(df, hn::And(uneven, is_used(column)))) return false;
      used += hn::CountTrue(df, is_used(column));
    }
    for (size_t k = 0; k < channels; ++k) {
      const Floats squares = hn::MulAdd(size_at(k, 0), size_at(k, 0), hn::Mul(size_at(k, kLanes), size_at(k, kLanes)));
      if (hn::ReduceSum(df, squares) < kLeastChannel * kLeastChannel * used) return false;
    }
    return true;
  }

  // Scales and signs a block, and finds its offsets. Channels from `channels` on are padding.
  static void Condition(Block& block, size_t depth, size_t channels) {
    bool in_range = true;
    for (size_t column = 0; column < kColumns; column += kLanes) {
      const auto at = [&](size_t k) { return block.values + k * kColumns + column; };
      Floats squares = hn::Zero(df), sizes = hn::Zero(df), offset = hn::Zero(df);
      for (size_t k = 0; k < depth; ++k) {
        squares = hn::MulAdd(Load(at(k)), Load(at(k)), squares);
        sizes = hn::Add(sizes, hn::Abs(Load(at(k))));
      }
      const auto scalable = hn::Or(hn::And(hn::Gt(squares, Splat(kLeastSquares)), hn::Lt(squares, Splat(kMostSquares))),
                                   hn::Eq(sizes, hn::Zero(df)));
      in_range &= hn::AllTrue(df, scalable);
      const Floats scale =
          hn::IfThenElse(scalable, ScaleOf(hn::Div(squares, Splat(static_cast<float>(depth)))), Splat(1));
      const Floats inverse = Inverse(scale);
      for (size_t k = 0; k < depth; ++k) Store(hn::Mul(Load(at(k)), hn::Mul(inverse, Splat(kSigns[k % 8]))), at(k));
      for (size_t k = column / kLanes * 2; k < depth; k += kStep) {
        offset = hn::NegMulAdd(Load(at(k)), Load(at(k + 1)), offset);
      }
      Store(scale, block.scales + column);
      Store(offset, block.offsets + column);
    }
    if (!in_range || !AreEven(block, HWY_MIN(depth, channels))) block.offsets[0] = __builtin_nanf("");
  }

  static void PackBlock(const Matrix& matrix, size_t channel, size_t depth, size_t column, Block& block) {
    Interleave<1, kColumns>(matrix, channel, depth, column, block.values);
    Condition(block, depth, matrix.channels - channel);
  }

  static HWY_INLINE Floats ScaleOfRow(const float* values, size_t count) {
    const float squares = Total(count, [&](size_t i) { return hn::Mul(Load(values + i), Load(values + i)); });
    if (HWY_LIKELY(!(squares < kLeastSquares || squares > kMostSquares))) {
      return ScaleOf(Splat(squares / static_cast<float>(count)));
    }
    // Sizes are safe where squares are not, and their mean is near enough.
    const Floats share = Splat(1 / static_cast<float>(count));
    return PowerOfTwoBelow(Splat(Total(count, [&](size_t i) { return hn::Mul(hn::Abs(Load(values + i)), share); })));
  }

  static void Encode(const float* values, size_t count, const Encoding&, Row& row) {
    const Floats scale = ScaleOfRow(values, count);
    const Floats factors = hn::Mul(Inverse(scale), Load(kSigns));
    row.scale = hn::GetLane(scale);
    float pairs[kLanes];
    const auto products = [&](size_t i) {
      const Floats x = hn::Mul(Load(values + i), factors);
      Store(x, row.values + i);
      return hn::Mul(x, hn::Reverse2(df, x));
    };
    Store(LaneTotals(count, products), pairs);
    row.offsets[0] = row.offsets[1] = 0;
    for (size_t pair = 0; pair < kLanes / 2; ++pair) row.offsets[pair % 2] -= pairs[2 * pair];
    if (IsDwarfed(row, count)) row.offsets[0] = __builtin_nanf("");
  }

  // Whether three quarters of the scaled values, zeros aside, are tiny.
  static HWY_INLINE bool IsDwarfed(const Row& row, size_t count) {
    constexpr float kTiny = 1.0f / 64;
    return Total(count, [&](size_t i) {
             const Floats size = hn::Abs(Load(row.values + i));
             return hn::IfThenElse(hn::Lt(size, Splat(kTiny)), hn::IfThenElseZero(hn::Gt(size, hn::Zero(df)), Splat(1)),
                                   Splat(-3));
           }) > 0;
  }

  static HWY_INLINE Floats Start(const Row& row, const Block& block, size_t v) {
    return hn::Add(Splat(row.offsets[v]), Load(block.offsets + v * kLanes));
  }

  template <size_t R>
  static HWY_INLINE void Step(TileRows<float> rows, const float* weights, Floats (&sums)[R][kVectors]) {
    UNROLL
    for (size_t v = 0; v < kVectors; ++v, weights += 2 * kColumns) {
      const size_t plain = 1 - v;
      const auto weight = [&](size_t i, size_t vector) {
        return Pinned(Load(weights + i * kColumns + vector * kLanes));
      };
      const Floats p0 = weight(0, plain), p1 = weight(1, plain), w1 = weight(1, v), w0 = weight(0, v);
      UNROLL
      for (size_t r = 0; r < R; ++r) {
        // In assembly, because the order matters by a tenth, and GCC spills if it has to fill every register.
        Floats x0, x1;
        asm volatile(
            "vbroadcastss %[first], %[x0]\n"
            "vbroadcastss %[second], %[x1]\n"
            "vfmadd231ps %[p0], %[x0], %[plain]\n"
            "vfmadd231ps %[p1], %[x1], %[plain]\n"
            "vaddps %[w1], %[x0], %[x0]\n"
            "vaddps %[w0], %[x1], %[x1]\n"
            "vfmadd231ps %[x0], %[x1], %[paired]"
            : [plain] "+v"(sums[r][plain].raw), [paired] "+v"(sums[r][v].raw), [x0] "=&v"(x0.raw), [x1] "=&v"(x1.raw)
            : [first] "m"(rows[r][2 * v]), [second] "m"(rows[r][2 * v + 1]), [p0] "v"(p0.raw), [p1] "v"(p1.raw),
              [w0] "v"(w0.raw), [w1] "v"(w1.raw));
      }
    }
  }
};

}  // namespace
}  // namespace model_modifier
