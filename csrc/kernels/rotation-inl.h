// What every int8 format does to a block of a row before and after it finds a scale.
//
// The block is centred, balanced and rotated by a Hadamard matrix, which spreads an outlying channel over all of it.
// quantize.cc does the inverse to the weights.
#pragma once

#include "kernels/float32-inl.h"

namespace model_modifier {
namespace {

constexpr size_t kRun = kPadding, kRunVectors = kRun / kLanes, kQuarters = kLanes / 4;
using RunVectors = Floats[kRunVectors];

// The Hadamard transform across N vectors.
template <size_t N>
HWY_INLINE void RotateVectors(Floats (&v)[N]) {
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
}

// -1 in the lanes whose number shares an odd count of bits with `bits`, and 1 in the others.
HWY_INLINE Floats Signs(unsigned bits) {
  alignas(64) float signs[kLanes];
  UNROLL
  for (unsigned lane = 0; lane < kLanes; ++lane) signs[lane] = __builtin_parity(lane & bits) ? -1 : 1;
  return hn::Load(df, signs);
}

template <size_t kRuns>
HWY_INLINE void MixRuns(const float* values, size_t end, const Encoding encoding, float* out) {
  for (size_t first = 0; first < end; first += kLanes) {
    Floats v[kRuns];
    UNROLL
    for (size_t run = 0, i = first; run < kRuns; ++run, i += kRun) {
      v[run] = hn::MulAdd(Load(values + i), Load(encoding.factors + i), Load(encoding.terms + i));
      v[run] = hn::MulAdd(v[run], Signs(1), hn::Reverse2(df, v[run]));
      v[run] = hn::MulAdd(v[run], Signs(2), hn::Shuffle1032(v[run]));
    }
    RotateVectors(v);
    UNROLL
    for (size_t run = 0; run < kRuns; ++run) Store(v[run], out + first + run * kRun);
  }
}

// Centres and balances a block, and takes the steps of the rotation that cross runs, and those within four channels.
HWY_INLINE void StartRotation(const float* values, size_t count, const Encoding& encoding, float* out) {
  if (HWY_LIKELY(RotationSize(count) == 4 * kRun)) return MixRuns<4>(values, kRun, encoding, out);
  if (RotationSize(count) == 2 * kRun) return MixRuns<2>(values, kRun, encoding, out);
  MixRuns<1>(values, count, encoding, out);
}

// Takes the other steps, for one run. Loads do the shuffling between the quarters of a vector.
HWY_INLINE void FinishRotation(const float* run, RunVectors& v) {
  UNROLL
  for (size_t i = 0; i < kRunVectors; ++i, run += kLanes) {
    v[i] = hn::LoadDup128(df, run);
    UNROLL
    for (unsigned q = 1; q < kQuarters; ++q) v[i] = hn::MulAdd(hn::LoadDup128(df, run + 4 * q), Signs(4 * q), v[i]);
  }
  RotateVectors(v);
}

// Writes a run as the bytes round(v[i] · inverse(i)) + kZero.
template <int kZero, class Inverse>
HWY_INLINE void RoundRun(const RunVectors& v, const Inverse& inverse, uint8_t* out) {
  const hn::Repartition<int16_t, decltype(di)> d16;
  const hn::Repartition<uint8_t, decltype(di)> d8;
  // Adding 1.5·2²³ rounds to an integer and leaves it in the lowest byte.
  const auto rounded = [&](size_t i) {
    return hn::And(hn::BitCast(di, hn::MulAdd(v[i], inverse(i), Splat(0x1.8p23f + kZero))), hn::Set(di, 0xff));
  };
  const auto pair = [&](size_t i) { return hn::ReorderDemote2To(d16, rounded(i), rounded(i + 1)); };
  // Narrowing keeps each value within its 16 bytes of the vector.
  alignas(64) int32_t order[kLanes];
  UNROLL
  for (size_t lane = 0; lane < kLanes; ++lane) order[lane] = lane % kQuarters * 4 + lane / kQuarters;
  UNROLL
  for (size_t i = 0; i < kRunVectors; i += 4) {
    Ints words = hn::BitCast(di, hn::ReorderDemote2To(d8, pair(i), pair(i + 2)));
    if constexpr (kQuarters > 1) words = hn::TableLookupLanes(words, hn::SetTableIndices(di, order));
    hn::StoreU(hn::BitCast(d8, words), d8, out + i * kLanes);
  }
}

}  // namespace
}  // namespace model_modifier
