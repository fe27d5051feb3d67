// Highway, fixed to the instruction set that this object file is compiled for.
//
// The *-inl.h files are compiled once for each path. All they define has internal linkage, and they call nothing inline
// from the standard library: the linker could otherwise hand an AVX-512 copy of a function to a CPU without it.
#pragma once

#include <hwy/highway.h>

#include "kernels/kernels.h"

// The switches that a path may set.
#ifndef MM_WINOGRAD
#define MM_WINOGRAD 0
#endif
#ifndef MM_INT8_DOT
#define MM_INT8_DOT 0
#endif

#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace model_modifier {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
constexpr hn::ScalableTag<float> df;
constexpr hn::ScalableTag<int32_t> di;
constexpr size_t kLanes = hn::MaxLanes(df);
constexpr bool kHas32Registers = HWY_ARCH_ARM_A64 || kLanes == 16;

template <size_t N>
struct Count {
  static constexpr size_t value = N;
};

// Covers `rows` with tiles of up to kMost, and calls `function` with the height of each as a compile-time constant.
// Heights differ by at most one, because a very low tile is bound by latency.
template <size_t kMost, class Function>
HWY_INLINE void ForEachTile(size_t rows, const Function& function) {
  for (size_t tiles = DivideUp(rows, kMost); rows > tiles * (kMost - 1); rows -= kMost, --tiles) {
    function(Count<kMost>());
  }
  if constexpr (kMost > 1) {
    if (rows) ForEachTile<kMost - 1>(rows, function);
  }
}

// Holds a vector in a register at this point. GCC otherwise reloads operands at each use, or reorders an unrolled tile
// until it spills.
template <class V>
HWY_INLINE V Pinned(V v) {
#if HWY_ARCH_X86
  asm volatile("" : "+v"(v.raw));
#else
  asm volatile("" : "+w"(v.raw));
#endif
  return v;
}

// Makes the compiler load through a pointer again, where it would otherwise spill what it loaded before.
template <class T>
HWY_INLINE const T* Reloaded(const T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// sum + a·b in the register of `sum`, with `a` from LoadFactor. Left to choose, GCC overwrites a factor and spends
// moves on undoing that.
HWY_INLINE Floats Accumulate(Floats a, Floats b, Floats sum) {
#if HWY_ARCH_X86 && HWY_NATIVE_FMA
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#elif HWY_ARCH_ARM_A64
  asm volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
  return sum;
#else
  return Pinned(hn::MulAdd(a, b, sum));
#endif
}

HWY_INLINE Ints Accumulate(Ints term, Ints sum) {
#if HWY_ARCH_X86 && HWY_NATIVE_FMA
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum.raw) : "v"(term.raw));
  return sum;
#else
  return Pinned(hn::Add(term, sum));
#endif
}

template <class T>
HWY_INLINE const T* As(const std::byte* bytes) {
  return reinterpret_cast<const T*>(bytes);
}
template <class T>
HWY_INLINE T* As(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}

HWY_INLINE Floats Splat(float value) { return hn::Set(df, value); }
HWY_INLINE Floats Load(const float* from) { return hn::LoadU(df, from); }
HWY_INLINE void Store(Floats v, float* to) { hn::StoreU(v, df, to); }

// The same for the first `count` lanes, or all if there are no more. The others load as 0.
HWY_INLINE Floats LoadUpTo(const float* from, size_t count) {
  return HWY_LIKELY(count >= kLanes) ? Load(from) : hn::LoadN(df, from, count);
}
HWY_INLINE void StoreUpTo(Floats v, float* to, size_t count) {
  HWY_LIKELY(count >= kLanes) ? Store(v, to) : hn::StoreN(v, df, to, count);
}

// Four bytes, whatever they hold, as the factor of every lane. Arm's instructions take that from the first lane alone,
// and filling the others would cost a multiplier's turn.
template <class D>
HWY_INLINE hn::Vec<D> LoadFactor([[maybe_unused]] D d, const void* from) {
#if HWY_ARCH_ARM_A64
  using Word [[gnu::may_alias]] = float;
  hn::Vec<D> factor;
  asm("ldr %s0, %1" : "=w"(factor.raw) : "m"(*static_cast<const Word*>(from)));
  return factor;
#else
  hn::TFromD<D> word;
  __builtin_memcpy(&word, from, sizeof word);
  return hn::Set(d, word);
#endif
}

}  // namespace
}  // namespace model_modifier
