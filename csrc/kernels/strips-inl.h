// The small products of attention: many rows of a head against a block of vectors that lie one to a lane.
#pragma once

#include "kernels/float32-inl.h"

namespace model_modifier {
namespace {

constexpr size_t kQueryVectors = 2, kQueries = kQueryVectors * kLanes;
constexpr size_t kAttentionRows = kHas32Registers ? 12 : 6;
static_assert(kQueryBlock % kQueries == 0);

// sums[r] += Σₖ left[r · kRowStride + k · kDepthStride] · right[k], where `right` is [depth, kQueries].
template <class F, size_t kRowStride, size_t kDepthStride, size_t R>
HWY_INLINE void AddProducts(typename F::Sum (&sums)[R][kQueryVectors], const float* left, const float* right,
                            size_t depth) {
  // GCC keeps the sums in memory if the loop might not run.
  do {
    F::Step(sums, [&](size_t r) { return left + r * kRowStride; }, right);
    left += kDepthStride, right += kQueries;
  } while (--depth);
}

// Covers [rows, kQueries] with register tiles. Each sum begins as start(row, lane), goes through add(sums, first row),
// and ends in finish(sum, row, lane).
template <class Start, class Add, class Finish>
HWY_INLINE void SmallProduct(size_t rows, const Start& start, const Add& add, const Finish& finish) {
  size_t row = 0;
  ForEachTile<kAttentionRows>(rows, [&](auto height) __attribute__((always_inline)) {
    decltype(start(0, 0)) sums[height.value][kQueryVectors];
    UNROLL
    for (size_t r = 0; r < height.value; ++r) {
      UNROLL
      for (size_t v = 0; v < kQueryVectors; ++v) sums[r][v] = start(row + r, v * kLanes);
    }
    add(sums, row);
    UNROLL
    for (size_t r = 0; r < height.value; ++r, ++row) {
      UNROLL
      for (size_t v = 0; v < kQueryVectors; ++v) finish(sums[r][v], row, v * kLanes);
    }
  });
}

struct Range {
  size_t first, end;
  size_t count() const { return end - first; }
};

// The first of `keys` that is at `position` or past it, or else their end.
size_t FirstKeyFrom(const Attention& a, int32_t position, Range keys) {
  while (keys.first < keys.end) {
    const size_t middle = (keys.first + keys.end) / 2;
    a.key_positions[middle] < position ? keys.first = middle + 1 : keys.end = middle;
  }
  return keys.first;
}

// Hands out parts of an attention's scratch.
struct Scratch {
  float* next;
  float* Take(size_t floats) {
    float* taken = next;
    next += RoundUp(floats, kQueries);
    return taken;
  }
};

// Rows of four-byte words, cut into strips that each lie together: [width / kQueries, rows, kQueries].
class Strips {
 public:
  Strips(Range rows, size_t width, Scratch& scratch)
      : data_(scratch.Take(rows.count() * RoundUp(width, kQueries))), rows_(rows), width_(width) {}

  // Stores words(column) for each vector of a row, its padding included.
  template <class Words>
  HWY_INLINE void Fill(size_t row, const Words& words) const {
    for (size_t column = 0; column < width_; column += kQueries) {
      UNROLL
      for (size_t lane = 0; lane < kQueries; lane += kLanes) Store(words(column + lane), At(row, column) + lane);
    }
  }

  // In the strip that starts at `column`.
  float* At(size_t row, size_t column) const { return data_ + column * rows_.count() + (row - rows_.first) * kQueries; }

  // sums += the rows from `first` on · lanes [width, kQueries]
  template <class F, class Sums>
  HWY_INLINE void AddRowsTimes(Sums& sums, size_t first, const float* lanes) const {
    size_t column = 0;
    do {
      AddProducts<F, kQueries, 1>(sums, At(first, column), lanes + column * kQueries,
                                  HWY_MIN(kQueries, width_ - column));
    } while ((column += kQueries) < width_);
  }

 private:
  float* data_;
  Range rows_;
  size_t width_;
};

// One row of a head, with zeros past its end.
struct HeadRow {
  // Asks for a later row too, since they lie too far apart for the CPU to guess it.
  HeadRow(Rows from, size_t row, size_t head_size) : data(from[row]), size(head_size) {
    for (size_t c = 0; c < size; c += kLineBytes / sizeof(float)) __builtin_prefetch(data + 8 * from.stride + c);
  }
  HWY_INLINE Floats operator()(size_t column) const {
    return HWY_LIKELY(column < size) ? LoadUpTo(data + column, size - column) : hn::Zero(df);
  }

  const float* data;
  size_t size;
};

// Writes scale · vectors as [head size, kQueries], and zeros up to a multiple of kLanes. Lanes past the last vector
// repeat it.
HWY_NOINLINE void Transpose(Rows from, Range vectors, size_t head_size, float scale, float* out) {
  for (size_t lane = 0; lane < kQueries; lane += kLanes) {
    for (size_t column = 0; column < head_size; column += kLanes) {
      Floats square[kLanes], next[kLanes];
      UNROLL
      for (size_t i = 0; i < kLanes; ++i) {
        const float* vector = from[HWY_MIN(vectors.first + lane + i, vectors.end - 1)] + column;
        __builtin_prefetch(vector + kQueries * from.stride, 0, 2);
        square[i] = hn::Mul(LoadUpTo(vector, head_size - column), Splat(scale));
      }
      UNROLL
      for (size_t round = 1; round < kLanes; round *= 2) {
        UNROLL
        for (size_t i = 0; i < kLanes / 2; ++i) {
          next[2 * i] = hn::InterleaveWholeLower(df, square[i], square[i + kLanes / 2]);
          next[2 * i + 1] = hn::InterleaveWholeUpper(df, square[i], square[i + kLanes / 2]);
        }
        UNROLL
        for (size_t i = 0; i < kLanes; ++i) square[i] = next[i];
      }
      UNROLL
      for (size_t i = 0; i < kLanes; ++i) Store(square[i], out + (column + i) * kQueries + lane);
    }
  }
}

// The L2 norms of transposed vectors, from `lane` on.
HWY_INLINE Floats NormsOf(const float* transposed, size_t head_size, size_t lane) {
  Floats squares[2] = {hn::Zero(df), hn::Zero(df)};
  for (const float* x = transposed + lane; x < transposed + head_size * kQueries; x += 2 * kQueries) {
    UNROLL
    for (size_t i = 0; i < 2; ++i) squares[i] = hn::MulAdd(Load(x + i * kQueries), Load(x + i * kQueries), squares[i]);
  }
  return hn::Sqrt(hn::Add(squares[0], squares[1]));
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
