// The one product loop. A format F supplies its element types, packing, encoding and multiply step:
//
//   Value, Weight     element types of an encoded row and of packed weights
//   Sum               the vector type that products are summed in
//   kRows, kVectors   the register tile
//   kStep             how many channels one Step takes
//   kScaled           whether blocks carry a scale and an offset
//   PackBlock, Encode write a WeightBlock and a RowBlock
//   kEncodedRows      optional: Encode takes up to so many rows at once
//   Step              sums += rows · weights
//   Tile              if kOwnTile: takes the place of RegisterTile and Step
//   Fallback          optional: the format that multiplies where NeedsFallback holds of either block
#pragma once

#include "kernels/simd-inl.h"

namespace model_modifier {
namespace {

// kBlock channels of one row. Its size is no multiple of 4 KiB, so the rows of a tile fall into different cache sets.
template <class Value>
struct alignas(64) RowBlock {
  Value values[kBlock];
  float scale, offsets[2];
};

// The rows of a tile, from some channel on.
template <class Value>
struct TileRows {
  const Value* first;
  HWY_INLINE const Value* operator[](size_t row) const {
    return first + row * (sizeof(RowBlock<Value>) / sizeof(Value));
  }
};

// Up to kBlock channels of a panel of columns. Packed weights are [blocks, panels] of these, cut to their depth.
template <class Weight, class Offset, size_t kColumns>
struct WeightBlock {
  float scales[kColumns];
  Offset offsets[kColumns];
  Weight values[kBlock * kColumns];  // as Interleave writes them

  static constexpr size_t Bytes(size_t depth) { return (8 + depth * sizeof(Weight)) * kColumns; }
};

// What formats have in common, and may override.
template <class ValueType, class WeightType, class SumType, size_t kTileRows, size_t kTileVectors>
struct Format {
  using Value = ValueType;
  using Weight = WeightType;
  using Sum = SumType;
  static constexpr size_t kRows = kTileRows, kVectors = kTileVectors, kColumns = kVectors * kLanes;
  static constexpr size_t kRowStep = 1;  // a tile takes as long as one of the next multiple of this many rows
  static constexpr bool kScaled = false, kOwnTile = false;
  using Row = RowBlock<Value>;
  using Block = WeightBlock<Weight, hn::TFromV<Sum>, kColumns>;
  using Packed = Block;  // what lies in memory; Stage turns it into a Block
  struct State {};       // lasts for one product, which ends with Flush

  static HWY_INLINE const auto& Stage(const auto& packed, size_t, auto&) { return packed; }
  static HWY_INLINE void Flush(auto&) {}
  static HWY_INLINE void Arrange(auto&) {}  // makes rows of the sums that Step has left
  static HWY_INLINE Sum Start(const Row&, const Block&, size_t) { return hn::Zero(hn::DFromV<Sum>()); }
};

// Copies a block of a matrix into a panel, as [depth / kGroup, kColumns, kGroup].
template <size_t kGroup, size_t kColumns, class Weight>
void Interleave(const Matrix& matrix, size_t first_channel, size_t depth, size_t first_column, Weight* out) {
  const Weight* in = static_cast<const Weight*>(matrix.values) + first_channel * matrix.columns + first_column;
  for (size_t k = 0; k < depth; k += kGroup, in += kGroup * matrix.columns, out += kGroup * kColumns) {
    for (size_t column = 0; column < kColumns; ++column) {
      UNROLL
      for (size_t g = 0; g < kGroup; ++g) out[column * kGroup + g] = in[g * matrix.columns + column];
    }
  }
}

template <class F>
constexpr size_t PackedOffset(size_t depth, size_t columns, size_t channel, size_t column) {
  return channel / kBlock * (columns / F::kColumns) * F::Packed::Bytes(kBlock) +
         column / F::kColumns * F::Packed::Bytes(BlockSize(depth, channel));
}

template <class F>
size_t PackedBytes(size_t depth, size_t columns) {
  return PackedOffset<F>(depth, columns, (depth - 1) / kBlock * kBlock, columns);
}

template <class F>
void Pack(const Matrix& matrix, std::byte* packed) {
  for (size_t channel = 0; channel < matrix.depth; channel += kBlock) {
    for (size_t column = 0; column < matrix.columns; column += F::kColumns) {
      std::byte* block = packed + PackedOffset<F>(matrix.depth, matrix.columns, channel, column);
      F::PackBlock(matrix, channel, BlockSize(matrix.depth, channel), column, *As<typename F::Packed>(block));
    }
  }
}

template <class F>
void Encode(Rows values, size_t rows, size_t count, const Encoding& encoding, std::byte* out) {
  auto* blocks = As<typename F::Row>(out);
  const auto prefetch = [&](size_t r) {
    for (size_t byte = 0; byte < sizeof *blocks; byte += kLineBytes) PrefetchToWrite(out + r * sizeof *blocks + byte);
  };
  if constexpr (requires { F::kEncodedRows; }) {
    for (size_t first = 0; first < rows; first += F::kEncodedRows) {
      for (size_t r = first; r < first + F::kEncodedRows; ++r) prefetch(r + 2);
      F::Encode(values.From(first, 0), HWY_MIN(F::kEncodedRows, rows - first), count, encoding, blocks + first);
    }
  } else {
    for (size_t r = 0; r < rows; ++r) prefetch(r + 2), F::Encode(values[r], count, encoding, blocks[r]);
  }
}

// Walks through the next block of weights while the tiles of this one are computed.
struct Prefetcher {
  uintptr_t next, stride;

  HWY_INLINE void Advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    // Only a few rows leave a step more than one line to fetch.
    for (size_t i = kLineBytes; HWY_UNLIKELY(i < stride); i += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(next + i), 0, 2);
    }
    next += stride;
  }
};

// Where a tile's sums go: out = base + sums, once they are scaled. The base is `out` itself, or the bias in every row.
struct Target {
  Rows out, base;

  template <class F>
  HWY_INLINE void Prefetch(size_t r) const {
    for (size_t c = 0; c < F::kColumns; c += kLineBytes / sizeof(float)) PrefetchToWrite(out[r] + c);
  }

  template <class F>
  HWY_INLINE void Add(const typename F::Row& row, const typename F::Block& block, size_t r, size_t v,
                      typename F::Sum sum) const {
    const Floats before = Load(base[r] + v * kLanes);
    if constexpr (F::kScaled) {
      const Floats scale = hn::Mul(Splat(row.scale), Load(block.scales + v * kLanes));
      Store(hn::MulAdd(ToFloats(sum), scale, before), out[r] + v * kLanes);
    } else {
      Store(hn::Add(before, sum), out[r] + v * kLanes);
    }
  }

  HWY_INLINE void Advance(size_t rows) { out = out.From(rows, 0), base = base.From(rows, 0); }

  static HWY_INLINE Floats ToFloats(Floats v) { return v; }
  static HWY_INLINE Floats ToFloats(Ints v) { return hn::ConvertTo(df, v); }
};

// Computes R rows, a multiple of kRowStep, and stores those below `count`.
template <class F, size_t R>
HWY_INLINE void RegisterTile(const typename F::Row* rows, size_t count, const typename F::Block& block, size_t depth,
                             const Target& target, Prefetcher& prefetcher) {
  typename F::Sum sums[R][F::kVectors];
  UNROLL
  for (size_t r = 0; r < R; ++r) {
    target.Prefetch<F>(r);
    UNROLL
    for (size_t v = 0; v < F::kVectors; ++v) sums[r][v] = F::Start(rows[r], block, v);
  }
  const auto *values = rows->values, *end = values + depth;
  const auto* weights = block.values;
  do {
    prefetcher.Advance();
    F::Step({values}, weights, sums);
    values = Reloaded(values + F::kStep), weights = Reloaded(weights + F::kStep * F::kColumns);
  } while (values < end);
  F::Arrange(sums);
  UNROLL
  for (size_t r = 0; r < R; ++r) {
    if (r > R - F::kRowStep && r >= count) break;
    UNROLL
    for (size_t v = 0; v < F::kVectors; ++v) target.Add<F>(rows[r], block, r, v, sums[r][v]);
  }
}

// One block of weights, which stays in L1, against all the rows.
template <class F>
HWY_NOINLINE void MultiplyBlock(const typename F::Row* rows, size_t count, const typename F::Block& block, size_t depth,
                                Target target, Prefetcher prefetcher, auto& state) {
  if constexpr (F::kOwnTile) {
    for (size_t r = 0; r < count; r += F::kRows, target.Advance(F::kRows)) {
      F::Tile(rows + r, HWY_MIN(F::kRows, count - r), block, depth, target, prefetcher, state);
    }
  } else {
    ForEachTile<F::kRows / F::kRowStep>(DivideUp(count, F::kRowStep), [&](auto steps) __attribute__((always_inline)) {
      constexpr size_t kHeight = steps.value * F::kRowStep;
      RegisterTile<F, kHeight>(rows, count, block, depth, target, prefetcher);
      rows += kHeight, count -= kHeight, target.Advance(kHeight);
    });
  }
}

// How far each step of Tile must prefetch to cover one packed block of F.
template <class F, class Tile>
constexpr size_t PrefetchStride(size_t rows, size_t depth) {
  return DivideUp(F::Packed::Bytes(depth), DivideUp(rows, Tile::kRows) * (depth / Tile::kStep));
}

template <class F>
concept HasFallback = requires { typename F::Fallback; };

// Takes runs of rows that need the same tile, so that no row's result depends on its neighbours.
template <class F>
void MultiplyWithFallback(const typename F::Row* rows, size_t count, const typename F::Block& block, size_t depth,
                          Target target, uintptr_t next, auto& state) {
  const auto falls_back = [&](size_t r) { return F::NeedsFallback(block) || F::NeedsFallback(rows[r]); };
  for (size_t first = 0, end = 0; first < count; first = end) {
    while (end < count && falls_back(end) == falls_back(first)) ++end;
    const uintptr_t share = next + F::Packed::Bytes(depth) * first / count;
    if (falls_back(first)) {
      MultiplyBlock<typename F::Fallback>(rows + first, end - first, block, depth, target,
                                          {share, PrefetchStride<F, typename F::Fallback>(count, depth)}, state);
    } else {
      MultiplyBlock<F>(rows + first, end - first, block, depth, target, {share, PrefetchStride<F, F>(count, depth)},
                       state);
    }
    target.Advance(end - first);
  }
}

template <class F>
void Multiply(const Product& p) {
  alignas(64) typename F::State state;
  const auto weights = [&](size_t channel, size_t column) {
    return p.weights + PackedOffset<F>(p.depth, p.all_columns, channel, p.first_column + column);
  };
  for (size_t channel = 0; channel < p.depth; channel += kBlock) {
    const auto* rows = As<typename F::Row>(p.input.At(channel / kBlock, p.first_row));
    const size_t depth = BlockSize(p.depth, channel), stride = PrefetchStride<F, F>(p.rows, depth);
    [[maybe_unused]] bool has_fallback_rows = false;
    if constexpr (HasFallback<F>) {
      for (size_t r = 0; r < p.rows; ++r) has_fallback_rows |= F::NeedsFallback(rows[r]);
    }
    for (size_t column = 0; column < p.columns; column += F::kColumns) {
      // After the last block comes, most likely, the same thread's product with the columns to the right.
      const std::byte* next = column + F::kColumns < p.columns ? weights(channel, column + F::kColumns)
                              : channel + kBlock < p.depth     ? weights(channel + kBlock, 0)
                                                               : weights(0, p.columns);
      const Rows out = p.out.From(0, column), bias{const_cast<float*>(p.bias) + p.first_column + column, 0};
      const auto& block = F::Stage(*As<typename F::Packed>(weights(channel, column)), depth, state);
      const Target target{out, p.accumulate || channel > 0 ? out : bias};
      if constexpr (HasFallback<F>) {
        if (HWY_UNLIKELY(has_fallback_rows || F::NeedsFallback(block))) {
          MultiplyWithFallback<F>(rows, p.rows, block, depth, target, reinterpret_cast<uintptr_t>(next), state);
          continue;
        }
      }
      MultiplyBlock<F>(rows, p.rows, block, depth, target, {reinterpret_cast<uintptr_t>(next), stride}, state);
    }
  }
  F::Flush(state);
  // Last, when the tiles have brought `out` into the cache.
  for (size_t r = 0; p.accumulate && r < p.rows; ++r) {
    float* out = p.out[r];
    const float* bias = p.bias + p.first_column;
    for (size_t c = 0, end = p.columns; c < end; c += kLanes) Store(hn::Add(Load(out + c), Load(bias + c)), out + c);
  }
}

// Repeats one block on operands in L1: the rate that no product in this format can pass.
template <class F>
double Spin(size_t repeats) {
  constexpr size_t kCount = RoundUp(sizeof(typename F::Value) == 1 ? 24 : 1, F::kRows);
  typename F::Row rows[kCount] = {};
  alignas(64) typename F::Block block = {};
  alignas(64) typename F::State state;
  alignas(64) float out[kCount * F::kColumns] = {};
  for (size_t i = 0; i < repeats; ++i) {
    asm volatile("" : : "r"(rows), "r"(&block), "r"(out) : "memory");
    MultiplyBlock<F>(rows, kCount, block, kBlock, {{out, F::kColumns}, {out, F::kColumns}},
                     {reinterpret_cast<uintptr_t>(&block), 0}, state);
  }
  F::Flush(state);
  return 2.0 * static_cast<double>(repeats * kCount * F::kColumns * kBlock);
}

// `Plain` is the format whose rate counts as the CPU's multiply-add peak.
template <class F, class Plain = F>
constexpr ProductKernels ProductsOf(const char* instructions) {
  static_assert(kPadding % F::kColumns == 0 && kPadding % F::kStep == 0 && F::kRows <= kOperandSlack);
  return {instructions, F::kRowStep, sizeof(typename F::Row), PackedBytes<F>, Pack<F>, Encode<F>,
          Multiply<F>,  Spin<Plain>};
}

// sums[r][v] = multiply_add(row(r), weights[v], sums[r][v]) over a register tile.
template <size_t R, size_t V, class Sum, class Row, class Weight, class MultiplyAdd>
HWY_INLINE void OuterProduct(Sum (&sums)[R][V], const Row& row, const Weight& weight, const MultiplyAdd& multiply_add) {
  decltype(weight(0)) weights[V];
  UNROLL
  for (size_t v = 0; v < V; ++v) weights[v] = Pinned(weight(v));
  UNROLL
  for (size_t r = 0; r < R; ++r) {
    const auto x = row(r);
    UNROLL
    for (size_t v = 0; v < V; ++v) sums[r][v] = multiply_add(x, weights[v], sums[r][v]);
  }
}

// The same for formats whose lanes each hold a group of channels.
template <size_t R, size_t V, class Sum, class Value, class Weight, class Dot>
HWY_INLINE void GroupProduct(Sum (&sums)[R][V], TileRows<Value> rows, const Weight* weights, const Dot& dot) {
  OuterProduct(
      sums, [&](size_t r) { return LoadFactor(di, rows[r]); },
      [&](size_t v) { return hn::LoadU(di, reinterpret_cast<const int32_t*>(weights) + v * kLanes); },
      [&](Ints x, Ints w, Sum sum) { return Pinned(dot(x, w, sum)); });
}

}  // namespace
}  // namespace model_modifier
