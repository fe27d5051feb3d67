// Attention for a block of queries at a time. Scores are held as [keys, queries], a query to a lane, so the softmax has
// no sum across lanes, keys need no padding, and a query's result does not depend on its neighbours.
#pragma once

#include "kernels/float32-inl.h"

namespace model_modifier {
namespace {

constexpr size_t kQueryVectors = 2, kQueries = kQueryVectors * kLanes;
constexpr size_t kAttentionRows = kHas32Registers ? 12 : 6;
static_assert(kQueryBlock % kQueries == 0);
// A key whose score is this far below the best has a weight of under 1e-13.
constexpr float kNegligibleScore = 30;

// emit(row, v, Σₖ value(row, k) · vectors[k][v]) for each of `rows`.
template <class Value, class Emit>
HWY_INLINE void SmallProduct(size_t rows, size_t depth, const Value& value, Rows vectors, const Emit& emit) {
  // Tiles of even height, because a very low one is bound by latency.
  for (size_t row = 0, tiles = DivideUp(rows, kAttentionRows); tiles > 0; --tiles) {
    const size_t height = DivideUp(rows - row, tiles);
    WithCount<kAttentionRows>(height, [&](auto n) __attribute__((always_inline)) {
      Floats sums[n.value][kQueryVectors];
      UNROLL
      for (size_t r = 0; r < n.value; ++r) sums[r][0] = sums[r][1] = hn::Zero(df);
      _Pragma("GCC unroll 2") for (size_t k = 0; k < depth; ++k) {
        FloatStep(sums, [&](size_t r) { return value(row + r, k); }, vectors[k]);
      }
      UNROLL
      for (size_t r = 0; r < n.value; ++r) emit(row + r, 0, sums[r][0]), emit(row + r, 1, sums[r][1]);
    });
    row += height;
  }
}

class QueryBlock {
 public:
  QueryBlock(const Attention& attention, size_t first)
      : a_(attention),
        first_(first),
        count_(HWY_MIN(kQueries, a_.query_count - first)),
        transposed_{a_.scratch, kQueries},
        scores_{transposed_[a_.head_size], kQueries} {}

  bool Attend() {
    Score();
    ApplyMasks(/*after_softmax=*/false);
    Exponentiate();
    ApplyMasks(/*after_softmax=*/true);
    MixValues();
    return !a_.dropped_offsets || DroppedKeysAreNegligible();
  }

 private:
  // Lanes past the last query repeat it.
  size_t QueryOf(size_t lane) const { return first_ + HWY_MIN(lane, count_ - 1); }

  HWY_NOINLINE void Score() {
    const Rows keys = a_.keys, scores = scores_;
    const size_t head_size = a_.head_size;
    for (size_t lane = 0; lane < kQueries; ++lane) {
      const float* query = a_.queries[QueryOf(lane)];
      float* column = transposed_.data + lane;
      _Pragma("GCC unroll 8") for (size_t k = 0; k < head_size; ++k) column[k * kQueries] = query[k];
    }
    const float scale = a_.scale;
    SmallProduct(
        a_.key_count, head_size, [&](size_t key, size_t k) { return keys[key][k]; }, {transposed_.data, kQueries},
        [&](size_t key, size_t v, Floats sum) { Store(hn::Mul(sum, Splat(scale)), scores[key] + v * kLanes); });
  }

  template <class Combine>
  HWY_INLINE void ApplyMask(const Mask mask, const Combine& combine) {
    const float* head = mask.data + a_.head * mask.head_stride;
    const int32_t* key_positions = a_.key_positions;
    alignas(64) int32_t offsets[kQueries];
    for (size_t lane = 0; lane < kQueries; ++lane) {
      offsets[lane] = a_.query_positions[QueryOf(lane)] * static_cast<int32_t>(mask.query_stride);
    }
    const Rows scores = scores_;
    for (size_t key = 0, keys = a_.key_count; key < keys; ++key) {
      const float* column = head + static_cast<size_t>(key_positions[key]) * mask.key_stride;
      UNROLL
      for (size_t lane = 0; lane < kQueries; lane += kLanes) {
        const Floats m = mask.query_stride ? hn::GatherIndex(df, column, hn::Load(di, offsets + lane)) : Splat(*column);
        Store(combine(Load(scores[key] + lane), m), scores[key] + lane);
      }
    }
  }

  HWY_NOINLINE void ApplyMasks(bool after_softmax) {
    for (size_t i = 0; i < a_.mask_count; ++i) {
      const Mask& mask = a_.masks[i];
      if ((mask.kind == MaskKind::kGate) != after_softmax) continue;
      const Floats value = Splat(mask.value);
      if (mask.kind == MaskKind::kAdd) {
        ApplyMask(mask, [&](Floats s, Floats m) { return hn::Add(s, hn::Mul(value, m)); });
      } else if (mask.kind == MaskKind::kSelect) {
        ApplyMask(mask, [&](Floats s, Floats m) { return hn::IfThenElse(hn::Eq(m, hn::Zero(df)), value, s); });
      } else {
        ApplyMask(mask, [&](Floats s, Floats m) { return hn::Mul(s, hn::Mul(value, m)); });
      }
    }
  }

  // The softmax but for its division, which MixValues does on fewer numbers.
  HWY_NOINLINE void Exponentiate() {
    float *const begin = scores_.data, *const end = scores_[a_.key_count];
    Floats best[kQueryVectors] = {Load(begin), Load(begin + kLanes)};
    Floats sums[kQueryVectors] = {hn::Zero(df), hn::Zero(df)};
    for (const float* s = begin; s < end; s += kQueries) {
      UNROLL
      for (size_t v = 0; v < kQueryVectors; ++v) best[v] = hn::Max(best[v], Load(s + v * kLanes));
    }
    for (float* s = begin; s < end; s += kQueries) {
      UNROLL
      for (size_t v = 0; v < kQueryVectors; ++v) {
        const Floats weight = ExpOfNegative(hn::Sub(Load(s + v * kLanes), best[v]));
        sums[v] = hn::Add(sums[v], weight);
        Store(weight, s + v * kLanes);
      }
    }
    for (size_t v = 0; v < kQueryVectors; ++v) {
      Store(best[v], best_ + v * kLanes);
      Store(hn::Div(Splat(1), sums[v]), inverse_sums_ + v * kLanes);
    }
  }

  HWY_NOINLINE void MixValues() {
    const float* weights = scores_.data;
    const Rows out = a_.out.From(first_, 0);
    for (size_t column = 0, size = a_.head_size; column < size; column += kQueries) {
      SmallProduct(
          count_, a_.key_count, [&](size_t query, size_t key) { return weights[key * kQueries + query]; },
          a_.values.From(0, column),
          [&](size_t query, size_t v, Floats sum) {
            const size_t at = column + v * kLanes;
            if (at < size) hn::StoreN(hn::Mul(sum, Splat(inverse_sums_[query])), df, out[query] + at, size - at);
          });
    }
  }

  // By Cauchy-Schwarz, a dropped key's score is at most |scale|·‖query‖·‖key‖ and its offset. A query that is not
  // finite gives NaN with any keys.
  bool DroppedKeysAreNegligible() const {
    alignas(64) float norms[kQueries];
    for (size_t lane = 0; lane < kQueries; lane += kLanes) {
      Floats squares = hn::Zero(df);
      for (size_t k = 0; k < a_.head_size; ++k) {
        squares = hn::MulAdd(Load(transposed_[k] + lane), Load(transposed_[k] + lane), squares);
      }
      Store(hn::Sqrt(squares), norms + lane);
    }
    for (size_t i = 0; i < count_; ++i) {
      const float most = a_.dropped_offsets[first_ + i] + __builtin_fabsf(a_.scale) * norms[i] * a_.dropped_key_norm;
      if (norms[i] == norms[i] && !(most < best_[i] - kNegligibleScore)) return false;
    }
    return true;
  }

  const Attention& a_;
  const size_t first_, count_;
  const Rows transposed_, scores_;  // [head size, queries] and [keys, queries]
  float best_[kQueries], inverse_sums_[kQueries];
};

bool Attend(const Attention& attention) {
  bool exact = true;
  for (size_t first = 0; first < attention.query_count; first += kQueries)
    exact &= QueryBlock(attention, first).Attend();
  return exact;
}

}  // namespace
}  // namespace model_modifier
