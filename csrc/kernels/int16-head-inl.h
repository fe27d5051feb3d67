// The two products of attention in int16, for layers in reduced precision on x86, where one instruction multiplies
// twice as many of those as of floats. The rounding error is a tenth of bfloat16's.
//
// Every key, value and query has a scale of its own, and integer sums are exact. So a key of weight 0 changes no bit,
// whether it is left out or not.
#pragma once

#include "kernels/strips-inl.h"

namespace model_modifier {
namespace {

struct Int16Head {
  using Sum = Ints;

  // Queries and keys are scaled to this L2 norm, so that their product fits whatever the head size.
  static constexpr float kNormLimit = 32000;
  // Weights are scaled and summed for each span of this many positions.
  static constexpr int32_t kSpan = 128, kWeightLimit = 8191, kValueLimit = 2047;
  static_assert(int64_t{kSpan} * kWeightLimit * kValueLimit <= INT32_MAX);

  static constexpr hn::Repartition<int16_t, decltype(di)> d16{};

  template <size_t R, class Left>
  static HWY_INLINE void Step(Ints (&sums)[R][kQueryVectors], const Left& left, const float* right) {
    OuterProduct(
        sums, [&](size_t r) { return LoadFactor(di, left(r)); },
        [&](size_t v) { return hn::BitCast(di, Load(right + v * kLanes)); },
        [](Ints x, Ints w, Ints sum) {
#if MM_INT8_DOT && HWY_MAX_BYTES >= 64
          return Pinned(Ints{_mm512_dpwssd_epi32(sum.raw, x.raw, w.raw)});
#elif MM_INT8_DOT
          return Pinned(Ints{_mm256_dpwssd_avx_epi32(sum.raw, x.raw, w.raw)});
#else
          return Accumulate(hn::WidenMulPairwiseAdd(di, hn::BitCast(d16, x), hn::BitCast(d16, w)), sum);
#endif
        });
  }

  // Adding 1.5·2²³ rounds to an integer and leaves it in the lower half of each word.
  static HWY_INLINE Ints Rounded(Floats x, Floats factor) {
    return hn::BitCast(di, hn::MulAdd(x, factor, Splat(0x1.8p23f)));
  }
  static HWY_INLINE Floats Paired(Ints first, Ints second) {
    return hn::BitCast(df, hn::OddEven(hn::BitCast(d16, hn::ShiftLeft<16>(second)), hn::BitCast(d16, first)));
  }
  // What takes `size` to `limit`.
  static HWY_INLINE Floats Factor(Floats size, float limit) {
    return hn::IfThenElseZero(hn::Gt(size, Splat(1e-30f)), hn::Div(Splat(limit), size));
  }
  // Compared as integers, NaN is the largest magnitude, so it reaches the scale and with it the result.
  static HWY_INLINE Ints Larger(Ints bits, Floats x) { return hn::Max(bits, hn::BitCast(di, hn::Abs(x))); }

  // A word holds two channels: for each two vectors of the row, a lane of the first and that lane of the second.
  class Keys {
   public:
    HWY_NOINLINE Keys(Rows from, Range rows, size_t head_size, Scratch& scratch)
        : head_size_(head_size),
          width_(RoundUp(head_size, 2 * kLanes) / 2),
          strips_(rows, width_, scratch),
          first_(rows.first),
          scales_(scratch.Take(rows.count())),
          rounded_(scratch.Take(width_ * kQueries)) {
      for (size_t row = rows.first; row < rows.end; ++row) {
        const HeadRow key(from, row, head_size);
        Floats squares = hn::Zero(df);
        for (size_t c = 0; c < head_size; c += kLanes) squares = hn::MulAdd(key(c), key(c), squares);
        const Floats norm = hn::Sqrt(hn::SumOfLanes(df, squares)), factor = Factor(norm, kNormLimit);
        scales_[row - first_] = hn::GetLane(norm) * (1 / kNormLimit);
        strips_.Fill(row, [&](size_t word) {
          return Paired(Rounded(key(2 * word), factor), Rounded(key(2 * word + kLanes), factor));
        });
      }
    }

    HWY_NOINLINE void Multiply(Range rows, const float* transposed, float* out) const {
      alignas(64) float query_scales[kQueries];
      for (size_t lane = 0; lane < kQueries; lane += kLanes) {
        const Floats norms = NormsOf(transposed, head_size_, lane), factors = Factor(norms, kNormLimit);
        Store(hn::Mul(norms, Splat(1 / kNormLimit)), query_scales + lane);
        const auto rounded = [&, size = head_size_](size_t c) {
          return c < size ? Rounded(Load(transposed + c * kQueries + lane), factors) : hn::Zero(di);
        };
        float* to = rounded_ + lane;
        for (size_t word = 0, width = width_; word < width; ++word) {
          const size_t c = word + word / kLanes * kLanes;
          Store(Paired(rounded(c), rounded(c + kLanes)), to + word * kQueries);
        }
      }
      const Strips strips = strips_;
      const float *queries = rounded_, *key_scales = scales_ + (rows.first - first_);
      SmallProduct(
          rows.count(), [](size_t, size_t) { return hn::Zero(di); },
          [&](auto& sums, size_t row)
              __attribute__((always_inline)) { strips.AddRowsTimes<Int16Head>(sums, rows.first + row, queries); },
          [&](Ints sum, size_t row, size_t lane) {
            Store(hn::Mul(hn::ConvertTo(df, sum), hn::Mul(Splat(key_scales[row]), Load(query_scales + lane))),
                  out + row * kQueries + lane);
          });
    }

   private:
    const size_t head_size_, width_;
    const Strips strips_;
    const size_t first_;
    float *const scales_, *const rounded_;  // the latter holds the queries
  };

  // A word holds one channel of two successive keys. A value's scale goes into its weights.
  class Values {
   public:
    HWY_NOINLINE Values(const Attention& a, Range keys, Scratch& scratch)
        : a_(a),
          strips_({0, DivideUp(keys.count(), 2)}, a.head_size, scratch),
          first_(keys.first),
          scales_(scratch.Take(keys.count())) {
      const auto factor_of = [&](const HeadRow& value, size_t key) {
        Ints bits = hn::Zero(di);
        for (size_t c = 0; c < value.size; c += kLanes) bits = Larger(bits, value(c));
        const Floats largest = hn::BitCast(df, hn::MaxOfLanes(di, bits));
        scales_[key - first_] = hn::GetLane(largest) * (1.0f / kValueLimit);
        return Factor(largest, kValueLimit);
      };
      for (size_t key = keys.first; key < keys.end; key += 2) {
        const size_t next = HWY_MIN(key + 1, keys.end - 1);
        const HeadRow first(a.values, key, a.head_size), second(a.values, next, a.head_size);
        const Floats factors[] = {factor_of(first, key), factor_of(second, next)};
        strips_.Fill((key - first_) / 2,
                     [&](size_t c) { return Paired(Rounded(first(c), factors[0]), Rounded(second(c), factors[1])); });
      }
    }

    void Mix(Range keys, Rows weights, size_t queries, Rows mixed) const {
      for (size_t key = keys.first, end; key < keys.end; key = end) {
        end = FirstKeyFrom(a_, (a_.key_positions[key] / kSpan + 1) * kSpan, {key, HWY_MIN(key + kSpan, keys.end)});
        MixSpan({key - first_, end - first_}, weights[key - keys.first], queries, mixed);
      }
    }

   private:
    // These keys count from the first value.
    HWY_NOINLINE void MixSpan(Range keys, const float* weights, size_t queries, Rows mixed) const {
      const float* value_scales = scales_;
      const auto weight = [&](size_t key, size_t v) {
        return hn::Mul(Load(weights + (key - keys.first) * kQueries + v * kLanes), Splat(value_scales[key]));
      };
      Ints largest[kQueryVectors] = {hn::Zero(di), hn::Zero(di)};
      for (size_t key = keys.first; key < keys.end; ++key) {
        UNROLL
        for (size_t v = 0; v < kQueryVectors; ++v) largest[v] = Larger(largest[v], weight(key, v));
      }
      alignas(64) float scales[kQueries], rounded[kSpan / 2 + 1][kQueries];
      Floats factors[kQueryVectors];
      UNROLL
      for (size_t v = 0; v < kQueryVectors; ++v) {
        factors[v] = Factor(hn::BitCast(df, largest[v]), kWeightLimit);
        Store(hn::Mul(hn::BitCast(df, largest[v]), Splat(1.0f / kWeightLimit)), scales + v * kLanes);
      }
      const Range pairs{keys.first / 2, DivideUp(keys.end, 2)};
      for (size_t pair = pairs.first; pair < pairs.end; ++pair) {
        UNROLL
        for (size_t v = 0; v < kQueryVectors; ++v) {
          const Ints first = 2 * pair >= keys.first ? Rounded(weight(2 * pair, v), factors[v]) : hn::Zero(di);
          const Ints second = 2 * pair + 1 < keys.end ? Rounded(weight(2 * pair + 1, v), factors[v]) : hn::Zero(di);
          Store(Paired(first, second), rounded[pair - pairs.first] + v * kLanes);
        }
      }
      for (size_t column = 0; column < a_.head_size; column += kQueries) {
        const float* values = strips_.At(pairs.first, column);
        float* out = mixed[column];
        SmallProduct(
            queries, [](size_t, size_t) { return hn::Zero(di); },
            [&](auto& sums, size_t query) __attribute__((always_inline)) {
              AddProducts<Int16Head, 1, kQueries>(sums, rounded[0] + query, values, pairs.count());
            },
            [&](Ints sum, size_t query, size_t lane) {
              float* to = out + query * kQueries + lane;
              Store(hn::MulAdd(hn::ConvertTo(df, sum), Splat(scales[query]), Load(to)), to);
            });
      }
    }

    const Attention& a_;
    const Strips strips_;
    const size_t first_;
    float* const scales_;
  };
};

}  // namespace
}  // namespace model_modifier
