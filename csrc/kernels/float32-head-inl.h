// The two products of attention in fp32. Another arithmetic offers the same two classes.
#pragma once

#include "kernels/strips-inl.h"

namespace model_modifier {
namespace {

struct Float32Head {
  using Sum = Floats;

  template <size_t R, class Left>
  static HWY_INLINE void Step(Floats (&sums)[R][kQueryVectors], const Left& left, const float* right) {
    FloatStep(sums, left, right);
  }

  static HWY_NOINLINE Strips Copy(Rows from, Range rows, size_t head_size, Scratch& scratch) {
    const Strips strips(rows, head_size, scratch);
    for (size_t row = rows.first; row < rows.end; ++row) strips.Fill(row, HeadRow(from, row, head_size));
    return strips;
  }

  class Keys {
   public:
    Keys(Rows from, Range rows, size_t head_size, Scratch& scratch) : strips_(Copy(from, rows, head_size, scratch)) {}

    // out [rows, kQueries] = those rows · transposed [head size, kQueries]
    HWY_NOINLINE void Multiply(Range rows, const float* transposed, float* out) const {
      const Strips strips = strips_;
      SmallProduct(
          rows.count(), [](size_t, size_t) { return hn::Zero(df); },
          [&](auto& sums, size_t row)
              __attribute__((always_inline)) { strips.AddRowsTimes<Float32Head>(sums, rows.first + row, transposed); },
          [&](Floats sum, size_t row, size_t lane) { Store(sum, out + row * kQueries + lane); });
    }

   private:
    Strips strips_;
  };

  class Values {
   public:
    Values(const Attention& a, Range keys, Scratch& scratch)
        : strips_(Copy(a.values, keys, a.head_size, scratch)), head_size_(a.head_size) {}

    // mixed [head size / kQueries, kQueries, kQueries] += weights [keys, queries]ᵀ · those values
    HWY_NOINLINE void Mix(Range keys, Rows weights, size_t queries, Rows mixed) const {
      // So many keys' weights and strip of values fit in L1.
      constexpr size_t kKeysAtOnce = 2048 / kQueries;
      for (size_t key = 0; key < keys.count(); key += kKeysAtOnce) {
        const size_t count = HWY_MIN(kKeysAtOnce, keys.count() - key);
        for (size_t column = 0; column < head_size_; column += kQueries) {
          const float* values = strips_.At(keys.first + key, column);
          float* out = mixed[column];
          SmallProduct(
              queries, [&](size_t query, size_t lane) { return Load(out + query * kQueries + lane); },
              [&](auto& sums, size_t query) __attribute__((always_inline)) {
                AddProducts<Float32Head, 1, kQueries>(sums, weights[key] + query, values, count);
              },
              [&](Floats sum, size_t query, size_t lane) { Store(sum, out + query * kQueries + lane); });
        }
      }
    }

   private:
    Strips strips_;
    size_t head_size_;
  };
};

}  // namespace
}  // namespace model_modifier
