// Rounds rows to int8 for 16-bit sums: each strand to a scale of its own, within the limits in kernels.h.
#pragma once

#include "kernels/rotation-inl.h"

namespace model_modifier {
namespace {

template <size_t kSpan>
struct Strands {
  static constexpr size_t kSpans = kBlock / kSpan, kSpanVectors = kSpan / kLanes;
  static constexpr hn::Full128<float> d4{};
  using FourFloats = hn::Vec<decltype(d4)>;

  struct alignas(64) Row {
    uint8_t values[kBlock];
    int16_t factors[kSpans][2];  // a strand's scale, in units of `scale`
    float scale;
  };

  // Compared as integers, NaN is the largest square, so it reaches the scale and with it the result.
  static constexpr auto Larger = [](auto a, auto b) {
    const hn::DFromV<decltype(a)> d;
    const hn::RebindToUnsigned<decltype(d)> du;
    return hn::BitCast(d, hn::Max(hn::BitCast(du, a), hn::BitCast(du, b)));
  };
  static constexpr auto Added = [](auto a, auto b) { return hn::Add(a, b); };

  template <class V, class Combine>
  static HWY_INLINE FourFloats CombineQuarters(V v, const Combine& combine) {
    if constexpr (sizeof v == sizeof(FourFloats)) {
      return v;
    } else {
      const hn::Half<hn::DFromV<V>> half;
      return CombineQuarters(combine(hn::LowerHalf(half, v), hn::UpperHalf(half, v)), combine);
    }
  }

  // What `combine` makes of each of the four strands in two spans.
  template <class Combine>
  static HWY_INLINE FourFloats CombineStrands(const Floats* spans, const Combine& combine) {
    const FourFloats first = CombineQuarters(spans[0], combine), second = CombineQuarters(spans[1], combine);
    return combine(hn::ConcatEven(d4, second, first), hn::ConcatOdd(d4, second, first));
  }

  // One row on its way.
  struct Rotated {
    RunVectors runs[kBlock / kRun];
    FourFloats sums[kSpans / 2], largest[kSpans / 2];  // of each strand's squares
    alignas(16) float inverses[kSpans][4];             // of the strands' scales, as they lie in four channels
  };

  static HWY_INLINE void Measure(const float* mixed, size_t count, Rotated& rotated) {
    Floats sums[kSpans], largest[kSpans];
    UNROLL
    for (size_t run = 0; run < kBlock / kRun; ++run) {
      RunVectors v;
      if (run * kRun < count) FinishRotation(mixed + run * kRun, v);
      UNROLL
      for (size_t i = 0; i < kRunVectors; ++i) {
        const size_t span = (run * kRun + i * kLanes) / kSpan;
        const Floats x = rotated.runs[run][i] = run * kRun < count ? v[i] : hn::Zero(df), square = hn::Mul(x, x);
        sums[span] = i % kSpanVectors ? Added(sums[span], square) : square;
        largest[span] = i % kSpanVectors ? Larger(largest[span], square) : square;
      }
    }
    UNROLL
    for (size_t i = 0; i < kSpans / 2; ++i) {
      rotated.sums[i] = CombineStrands(sums + 2 * i, Added),
      rotated.largest[i] = CombineStrands(largest + 2 * i, Larger);
    }
  }

  static HWY_INLINE void FindScales(Rotated& rotated, Row& row) {
    constexpr float kNormLimit = 32767 / kWeightNormLimit - kRoundingNorm;
    FourFloats scales[kSpans / 2], total = hn::Zero(d4);
    UNROLL
    for (size_t i = 0; i < kSpans / 2; ++i) {
      scales[i] =
          hn::Sqrt(Larger(hn::Mul(rotated.sums[i], hn::Set(d4, 1 / (kNormLimit * kNormLimit))),
                          hn::Mul(rotated.largest[i], hn::Set(d4, 1.0f / (kActivationLimit * kActivationLimit)))));
      total = hn::Add(total, scales[i]);
      const FourFloats inverse = hn::Div(hn::Set(d4, 1), scales[i]);
      hn::Store(hn::InterleaveLower(d4, inverse, inverse), d4, rotated.inverses[2 * i]);
      hn::Store(hn::InterleaveUpper(d4, inverse, inverse), d4, rotated.inverses[2 * i + 1]);
    }
    // The factors sum to this, so each fits 16 bits and the block's sum 32.
    constexpr float kAllFactors = 32000;
    total = hn::SumOfLanes(d4, total);
    row.scale = hn::GetLane(total) * (1 / kAllFactors);
    const hn::Full128<int16_t> d4x16;
    const auto factors = [&, inverse = hn::Div(hn::Set(d4, kAllFactors), total)](size_t i) {
      return hn::BitCast(d4x16, hn::MulAdd(scales[i], inverse, hn::Set(d4, 0x1.8p23f)));
    };
    for (size_t i = 0; i < kSpans / 2; i += 2) {
      hn::Store(hn::ConcatEven(d4x16, factors(i + 1), factors(i)), d4x16, row.factors[2 * i]);
    }
  }

  // Squares overflow and underflow long before the values do, so such a row is measured again at another size. Above
  // the floor, a strand whose squares have vanished has a factor of 0.
  static HWY_INLINE bool IsOutOfRange(const Row& row) { return row.scale < 1e-17f || row.scale > 1e12f; }
  static HWY_NOINLINE void Rescale(float* mixed, size_t count, Rotated& rotated, Row& row) {
    const float factor = row.scale < 1 ? 0x1p80f : 0x1p-80f;
    for (size_t i = 0; i < count; i += kLanes) Store(hn::Mul(Load(mixed + i), Splat(factor)), mixed + i);
    Measure(mixed, count, rotated);
    FindScales(rotated, row);
    row.scale /= factor;
  }

  // Each step takes all of the rows, so that their long chains of dependent instructions overlap.
  static constexpr size_t kEncodedRows = 4;
  static HWY_INLINE void Encode(Rows values, size_t rows, size_t count, const Encoding& encoding, Row* out) {
    alignas(64) float mixed[kEncodedRows][kBlock];
    Rotated rotated[kEncodedRows];
    for (size_t r = 0; r < rows; ++r) StartRotation(values[r], count, encoding, mixed[r]);
    NO_UNROLL
    for (size_t r = 0; r < rows; ++r) {
      HWY_LIKELY(count == kBlock) ? Measure(mixed[r], kBlock, rotated[r]) : Measure(mixed[r], count, rotated[r]);
    }
    for (size_t r = 0; r < rows; ++r) FindScales(rotated[r], out[r]);
    NO_UNROLL
    for (size_t r = 0; r < rows; ++r) {
      if (HWY_UNLIKELY(IsOutOfRange(out[r]))) Rescale(mixed[r], count, rotated[r], out[r]);
      for (size_t run = 0; run < count / kRun; ++run) {
        const auto inverse = [&](size_t i) {
          return hn::LoadDup128(df, rotated[r].inverses[run * (kRun / kSpan) + i / kSpanVectors]);
        };
        RoundRun<kActivationLimit>(rotated[r].runs[run], inverse, out[r].values + run * kRun);
      }
    }
  }
};

}  // namespace
}  // namespace model_modifier
