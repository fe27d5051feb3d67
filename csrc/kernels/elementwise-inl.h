// The exponential, activations, norms, rotary positions and softmax.
#pragma once

#include "kernels/simd-inl.h"

namespace model_modifier {
namespace {

constexpr float kLog2E = 1.44269504f;

template <size_t N>
HWY_INLINE Floats Polynomial(Floats x, const float (&coefficients)[N]) {
  Floats sum = Splat(coefficients[N - 1]);
  UNROLL
  for (size_t i = 2; i <= N; ++i) sum = hn::MulAdd(sum, x, Splat(coefficients[N - i]));
  return sum;
}

// 2^x for x within ±126, to a relative 2e-7. NaN stays NaN.
HWY_INLINE Floats Exp2(Floats x) {
  constexpr float kMinimax[] = {1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151765f, 0.00132647424f};
  // Adding this rounds x to an integer, and leaves that integer's biased exponent in the lowest bits.
  const Floats rounder = Splat(0x1.8p23f + 127);
  const Floats shifted = hn::Add(x, rounder);
  const Floats power = hn::BitCast(df, hn::ShiftLeft<23>(hn::BitCast(di, shifted)));
  return hn::Mul(Polynomial(hn::Sub(x, hn::Sub(shifted, rounder)), kMinimax), power);
}

// e^x for x ≤ 0. It is exactly 0 below e^-69, which keeps denormals, slow on some CPUs, out of what follows.
HWY_INLINE Floats ExpOfNegative(Floats x) {
  const Floats exponent = hn::Mul(x, Splat(kLog2E));
  return hn::IfThenZeroElse(hn::Lt(exponent, Splat(-100)), Exp2(exponent));
}

HWY_INLINE Floats Relu(Floats x) { return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(df)), x); }

// x·Φ(x) = relu(x) - |x|·Φ(-|x|), with a minimax polynomial for log2 Φ(-|x|). The error is below 2e-7.
HWY_INLINE Floats Gelu(Floats x) {
  constexpr float kMinimax[] = {-1.0f,          -1.15113378f,     -0.458971024f,  -0.0531561375f,
                                0.00792235974f, -0.000722887227f, 2.79811811e-05f};
  const Floats size = hn::Min(hn::Abs(x), Splat(6));
  return hn::NegMulAdd(size, Exp2(Polynomial(size, kMinimax)), Relu(x));
}

// 1 + e^-x. NaN does not stay NaN.
HWY_INLINE Floats InverseSigmoid(Floats x) {
  return hn::Add(Splat(1), Exp2(hn::Clamp(hn::Mul(x, Splat(-kLog2E)), Splat(-100), Splat(100))));
}

HWY_INLINE Floats Sigmoid(Floats x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Div(Splat(1), InverseSigmoid(x))); }

// 2σ(2x) - 1 cancels near 0, so there an odd polynomial takes over.
HWY_INLINE Floats Tanh(Floats x) {
  constexpr float kMinimax[] = {-0.333332819f, 0.133314422f, -0.0537397156f, 0.0206390888f, -0.00570498873f};
  const Floats size = hn::Abs(x), square = hn::Mul(x, x);
  const Floats small = hn::MulAdd(hn::Mul(Polynomial(square, kMinimax), square), x, x);
  const Floats large = hn::Sub(Splat(1), hn::Div(Splat(2), InverseSigmoid(hn::Mul(size, Splat(-2)))));
  return hn::IfThenElse(hn::Gt(size, Splat(0.625f)), hn::CopySign(large, x), small);
}

// x·σ(x·slope)
HWY_INLINE Floats Swish(Floats x, Floats slope) { return hn::Div(x, InverseSigmoid(hn::Mul(x, slope))); }
HWY_INLINE Floats Silu(Floats x) { return Swish(x, Splat(1)); }
HWY_INLINE Floats GeluSigmoid(Floats x) { return Swish(x, Splat(1.702f)); }

// x/2·(1 + tanh(u)) = x·σ(2u), where u = √(2/π)·(x + 0.044715·x³)
HWY_INLINE Floats GeluTanh(Floats x) {
  constexpr float kSlope = 2 * 0.797884561f;
  return Swish(x, hn::MulAdd(hn::Mul(x, x), Splat(kSlope * 0.044715f), Splat(kSlope)));
}

// Either GELU in half of the instructions, to 2e-4: the polynomial is the fourth root of Φ(-|x|), and vanishes at 7.5.
constexpr float kRoughGelu[] = {0.839059918f, -0.156093676f, -0.0726257083f, 0.0221675698f, -0.00155973681f};
constexpr float kRoughGeluTanh[] = {0.839443756f, -0.158188501f, -0.0694258912f, 0.0207250509f, -0.0014194424f};
template <const float (&kMinimax)[5]>
HWY_INLINE Floats RoughGelu(Floats x) {
  const Floats size = hn::Min(hn::Abs(x), Splat(7.5f)), root = Polynomial(size, kMinimax), square = hn::Mul(root, root);
  return hn::NegMulAdd(size, hn::Mul(square, square), Relu(x));
}

template <Floats (*kFunction)(Floats)>
void Activate(float* values, const float* factors, size_t count) {
  // Four vectors at once, to overlap their long chains of dependent instructions.
  for (size_t i = 0; i < count; i += 4 * kLanes) {
    Floats results[4];
    UNROLL
    for (size_t v = 0; v < 4; ++v) results[v] = kFunction(Load(values + i + v * kLanes));
    if (factors) {
      UNROLL
      for (size_t v = 0; v < 4; ++v) results[v] = hn::Mul(results[v], Load(factors + i + v * kLanes));
    }
    UNROLL
    for (size_t v = 0; v < 4; ++v) Store(results[v], values + i + v * kLanes);
  }
}

// Every activation, by the name that a description gives it.
constexpr Activation kActivations[] = {
    {"gelu", Activate<Gelu>, Activate<RoughGelu<kRoughGelu>>},
    {"gelu_tanh", Activate<GeluTanh>, Activate<RoughGelu<kRoughGeluTanh>>},
    {"gelu_sigmoid", Activate<GeluSigmoid>},
    {"silu", Activate<Silu>},
    {"relu", Activate<Relu>},
    {"tanh", Activate<Tanh>},
    {"sigmoid", Activate<Sigmoid>},
};

// The sum of term(0), term(kLanes), … over a padded count.
template <class Term>
HWY_INLINE Floats LaneTotals(size_t count, const Term& term) {
  Floats sums[4] = {hn::Zero(df), hn::Zero(df), hn::Zero(df), hn::Zero(df)};
  for (size_t i = 0; i < count; i += 4 * kLanes) {
    UNROLL
    for (size_t v = 0; v < 4; ++v) sums[v] = hn::Add(sums[v], term(i + v * kLanes));
  }
  return hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
}

template <class Term>
HWY_INLINE float Total(size_t count, const Term& term) {
  return hn::ReduceSum(df, LaneTotals(count, term));
}

// The variance is taken about the mean, in a pass of its own, so a large mean costs no accuracy.
void Normalize(const Norm& norm, const float* in, float* out) {
  const size_t size = norm.size, padded = Padded(size);
  const float sum = norm.centred ? Total(padded, [&](size_t i) { return Load(in + i); }) : 0;
  const Floats mean = Splat(sum / static_cast<float>(size));
  const float squares = Total(padded, [&](size_t i) {
    Floats centred = hn::Sub(Load(in + i), mean);
    if (HWY_UNLIKELY(i + kLanes > size)) centred = hn::IfThenElseZero(hn::FirstN(df, i < size ? size - i : 0), centred);
    return hn::Mul(centred, centred);
  });
  const Floats inverse = Splat(1 / __builtin_sqrtf(squares / static_cast<float>(size) + norm.epsilon));
  const float *scale = norm.scale, *shift = norm.shift;
  for (size_t i = 0; i < padded; i += kLanes) {
    Store(hn::MulAdd(hn::Mul(hn::Sub(Load(in + i), mean), inverse), Load(scale + i), Load(shift + i)), out + i);
  }
}

void Turn(const Rotary& rotary, size_t heads, size_t head_size, float* row) {
  const bool interleaved = rotary.interleaved;
  const size_t half = rotary.size / 2, end = interleaved ? rotary.size : half;
  const float *cosines = rotary.cos, *sines = rotary.sin;
  for (float* head = row; head < row + heads * head_size; head += head_size) {
    for (size_t c = 0; c < end; c += kLanes) {
      const Floats cos = LoadUpTo(cosines + c, end - c), sin = LoadUpTo(sines + c, end - c);
      const Floats x = LoadUpTo(head + c, end - c),
                   y = interleaved ? hn::Reverse2(df, x) : LoadUpTo(head + half + c, end - c);
      StoreUpTo(hn::MulAdd(y, sin, hn::Mul(x, cos)), head + c, end - c);
      if (!interleaved) StoreUpTo(hn::NegMulAdd(x, sin, hn::Mul(y, cos)), head + half + c, end - c);
    }
  }
}

void Softmax(const float* in, size_t size, bool logarithm, float* out) {
  const size_t padded = Padded(size);
  const Floats lowest = Splat(-__builtin_inff());
  const auto logits = [&](size_t i) {
    if (HWY_LIKELY(i + kLanes <= size)) return Load(in + i);
    return hn::IfThenElse(hn::FirstN(df, i < size ? size - i : 0), Load(in + i), lowest);
  };
  Floats best = lowest;
  for (size_t i = 0; i < size; i += kLanes) best = hn::Max(best, logits(i));
  best = hn::MaxOfLanes(df, best);
  const float sum = Total(padded, [&](size_t i) {
    const Floats shifted = hn::Sub(logits(i), best), exponential = ExpOfNegative(shifted);
    Store(logarithm ? shifted : exponential, out + i);
    return exponential;
  });
  const Floats divisor = Splat(logarithm ? __builtin_logf(sum) : sum);
  for (size_t i = 0; i < size; i += kLanes) {
    Store(logarithm ? hn::Sub(Load(out + i), divisor) : hn::Div(Load(out + i), divisor), out + i);
  }
}

}  // namespace
}  // namespace model_modifier
