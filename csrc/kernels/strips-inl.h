// The small products of attention: many rows of a head against a block of vectors that lie one to a lane.
#pragma once

#include "kernels/float32-inl.h"

namespace model_modifier {
namespace {

constexpr size_t kQueryVectors = 2, kQueries = kQueryVectors * kLanes;
constexpr size_t kAttentionRows = kHas32Registers ? 12 : 6;
static_assert(kQueryBlock % kQueries == 0);

// sums[r] += Σₖ left[r · kRowStride + k · kDepthStride] · right[k], where `right` is [depth, kQueries].
template <size_t kRowStride, size_t kDepthStride, size_t R>
HWY_INLINE void AddProducts(Floats (&sums)[R][kQueryVectors], const float* left, const float* right, size_t depth) {
  // GCC keeps the sums in memory if the loop might not run.
  do {
    FloatStep(sums, [&](size_t r) { return left + r * kRowStride; }, right);
    left += kDepthStride, right += kQueries;
  } while (--depth);
}

// Covers out [rows, kQueries] with register tiles, which start from zero if `fresh`, and calls add(sums, first row).
template <class Add>
HWY_INLINE void SmallProduct(size_t rows, float* out, bool fresh, const Add& add) {
  size_t row = 0;
  ForEachTile<kAttentionRows>(rows, [&](auto height) __attribute__((always_inline)) {
    Floats sums[height.value][kQueryVectors];
    UNROLL
    for (size_t r = 0; r < height.value; ++r) {
      UNROLL
      for (size_t v = 0; v < kQueryVectors; ++v)
        sums[r][v] = fresh ? hn::Zero(df) : Load(out + (row + r) * kQueries + v * kLanes);
    }
    add(sums, row);
    UNROLL
    for (size_t r = 0; r < height.value; ++r, ++row) {
      UNROLL
      for (size_t v = 0; v < kQueryVectors; ++v) Store(sums[r][v], out + row * kQueries + v * kLanes);
    }
  });
}

struct Range {
  size_t first, end;
  size_t count() const { return end - first; }
};

// Hands out parts of an attention's scratch.
struct Scratch {
  float* next;
  float* Take(size_t floats) { return (next += floats) - floats; }
};

// Some rows of a head, copied next to one another as [head size / kQueries, rows, kQueries] and padded with zeros.
class Strips {
 public:
  Strips(Rows from, Range rows, size_t head_size, Scratch& scratch)
      : data_(scratch.Take(rows.count() * RoundUp(head_size, kQueries))), rows_(rows) {
    for (size_t row = rows.first; row < rows.end; ++row) {
      for (size_t c = 0; c < RoundUp(head_size, kQueries); c += kLanes) {
        __builtin_prefetch(from[HWY_MIN(row + 8, rows.end - 1)] + c);
        Store(c < head_size ? LoadUpTo(from[row] + c, head_size - c) : hn::Zero(df),
              At(row, c / kQueries * kQueries) + c % kQueries);
      }
    }
  }

  // In the strip that starts at `column`.
  float* At(size_t row, size_t column) const { return data_ + column * rows_.count() + (row - rows_.first) * kQueries; }

 private:
  float* data_;
  Range rows_;
};

// Writes scale · vectors as [head size, kQueries]. Lanes past the last vector repeat it.
HWY_NOINLINE void Transpose(Rows from, Range vectors, size_t head_size, float scale, float* out) {
  for (size_t lane = 0; lane < kQueries; ++lane) {
    const float* vector = from[HWY_MIN(vectors.first + lane, vectors.end - 1)];
    _Pragma("GCC unroll 8") for (size_t k = 0; k < head_size; ++k) out[k * kQueries + lane] = vector[k] * scale;
  }
}

// out [rows, kQueries] = strips [rows, head size] · transposed [head size, kQueries]
HWY_NOINLINE void DotProducts(const Strips strips, Range rows, const float* transposed, size_t head_size, float* out) {
  SmallProduct(rows.count(), out, /*fresh=*/true, [&](auto& sums, size_t row) __attribute__((always_inline)) {
    size_t column = 0;
    do {
      AddProducts<kQueries, 1>(sums, strips.At(rows.first + row, column), transposed + column * kQueries,
                               HWY_MIN(kQueries, head_size - column));
    } while ((column += kQueries) < head_size);
  });
}

// The positions of a block of queries, one to a lane.
class QueryLanes {
 public:
  QueryLanes(const int32_t* positions, Range queries) {
    for (size_t lane = 0; lane < kQueries; ++lane) {
      positions_[lane] = positions[HWY_MIN(queries.first + lane, queries.end - 1)];
    }
    successive_ = queries.count() == kQueries && positions_[kQueries - 1] - positions_[0] == int32_t{kQueries - 1};
  }

  HWY_INLINE Ints At(size_t lane) const { return hn::Load(di, positions_ + lane); }

  // values[-position], from `lane` on.
  template <class D>
  HWY_INLINE hn::Vec<D> Backwards(D d, const hn::TFromD<D>* values, size_t lane) const {
    if (successive_) return hn::Reverse(d, hn::LoadU(d, values - positions_[lane + kLanes - 1]));
    return hn::GatherIndex(d, values - positions_[kQueries - 1],
                           hn::Sub(hn::Set(di, positions_[kQueries - 1]), At(lane)));
  }

 private:
  alignas(64) int32_t positions_[kQueries];
  bool successive_;
};

}  // namespace
}  // namespace model_modifier
