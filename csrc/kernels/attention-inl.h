// Attention for a block of queries at a time. Scores are held as [keys, queries], a query to a lane, so the softmax has
// no sum across lanes, keys need no padding, and a query's result does not depend on its neighbours.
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

// A head's keys or values, copied next to one another as [head size / kQueries, keys, kQueries] and padded with zeros.
class Strips {
 public:
  Strips(Rows from, size_t keys, size_t head_size, float* to) : data_(to), keys_(keys) {
    for (size_t key = 0; key < keys; ++key) {
      for (size_t c = 0; c < RoundUp(head_size, kQueries); c += kLanes) {
        __builtin_prefetch(from[HWY_MIN(key + 8, keys - 1)] + c);
        const Floats v = HWY_LIKELY(c + kLanes <= head_size) ? Load(from[key] + c)
                         : c < head_size                     ? hn::LoadN(df, from[key] + c, head_size - c)
                                                             : hn::Zero(df);
        Store(v, At(c / kQueries * kQueries)[key] + c % kQueries);
      }
    }
  }

  // The strip that starts at `column`.
  Rows At(size_t column) const { return {data_ + column * keys_, kQueries}; }

 private:
  float* data_;
  size_t keys_;
};

class QueryBlock {
 public:
  QueryBlock(const Attention& attention, const Strips& keys, const Strips& values, float* scratch, size_t first)
      : a_(attention),
        keys_(keys),
        values_(values),
        first_(first),
        count_(HWY_MIN(kQueries, a_.query_count - first)),
        transposed_{scratch, kQueries},
        mixed_{transposed_[a_.head_size], kQueries},
        scores_{mixed_[RoundUp(a_.head_size, kQueries)], kQueries} {}

  void Attend() {
    Score();
    ApplyMasks(/*after_softmax=*/false);
    Exponentiate();
    ApplyMasks(/*after_softmax=*/true);
    MixValues();
    if (a_.best_scores) ReportQueries();
  }

 private:
  // Lanes past the last query repeat it.
  size_t QueryOf(size_t lane) const { return first_ + HWY_MIN(lane, count_ - 1); }

  HWY_NOINLINE void Score() {
    const size_t head_size = a_.head_size;
    const float scale = a_.scale;
    float* const transposed = transposed_.data;
    for (size_t lane = 0; lane < kQueries; ++lane) {
      const float* query = a_.queries[QueryOf(lane)];
      _Pragma("GCC unroll 8") for (size_t k = 0; k < head_size; ++k) transposed[k * kQueries + lane] = query[k] * scale;
    }
    SmallProduct(a_.key_count, scores_.data, /*fresh=*/true,
                 [&](auto& sums, size_t key) __attribute__((always_inline)) {
                   size_t column = 0;
                   do {
                     AddProducts<kQueries, 1>(sums, keys_.At(column)[key], transposed_[column],
                                              HWY_MIN(kQueries, head_size - column));
                   } while ((column += kQueries) < head_size);
                 });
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
      } else if (mask.kind == MaskKind::kMultiply) {
        ApplyMask(mask, [&](Floats s, Floats m) { return hn::Mul(s, hn::Mul(value, m)); });
      } else {
        ApplyMask(mask, [&](Floats p, Floats m) {
          return hn::IfThenZeroElse(hn::Eq(m, hn::Zero(df)), hn::Mul(p, hn::Mul(value, m)));
        });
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
      // A sum is NaN only if a weight is, and those that a gate does not zero pass it on.
      Store(hn::IfThenElse(hn::IsNaN(sums[v]), Splat(1), hn::Div(Splat(1), sums[v])), inverse_sums_ + v * kLanes);
    }
  }

  HWY_NOINLINE void MixValues() {
    // So many keys' weights and strip of values fit in L1.
    constexpr size_t kKeysAtOnce = 2048 / kQueries;
    const size_t size = a_.head_size;
    for (size_t key = 0; key < a_.key_count; key += kKeysAtOnce) {
      const size_t keys = HWY_MIN(kKeysAtOnce, a_.key_count - key);
      for (size_t column = 0; column < size; column += kQueries) {
        SmallProduct(count_, mixed_[column], key == 0, [&](auto& sums, size_t query) __attribute__((always_inline)) {
          AddProducts<1, kQueries>(sums, scores_[key] + query, values_.At(column)[key], keys);
        });
      }
    }
    for (size_t column = 0; column < size; column += kQueries) {
      for (size_t query = 0; query < count_; ++query) {
        for (size_t c = 0, width = HWY_MIN(kQueries, size - column); c < width; c += kLanes) {
          const Floats v = hn::Mul(Load(mixed_[column + query] + c), Splat(inverse_sums_[query]));
          float* to = a_.out[first_ + query] + column + c;
          HWY_LIKELY(width - c >= kLanes) ? Store(v, to) : hn::StoreN(v, df, to, width - c);
        }
      }
    }
  }

  void ReportQueries() const {
    alignas(64) float norms[kQueries];
    Floats squares[kQueryVectors] = {hn::Zero(df), hn::Zero(df)};
    for (const float* q = transposed_.data; q < transposed_[a_.head_size]; q += kQueries) {
      UNROLL
      for (size_t v = 0; v < kQueryVectors; ++v) {
        squares[v] = hn::MulAdd(Load(q + v * kLanes), Load(q + v * kLanes), squares[v]);
      }
    }
    for (size_t v = 0; v < kQueryVectors; ++v) Store(hn::Sqrt(squares[v]), norms + v * kLanes);
    for (size_t i = 0; i < count_; ++i) {
      a_.best_scores[first_ + i] = best_[i];
      a_.query_norms[first_ + i] = norms[i];
    }
  }

  const Attention& a_;
  const Strips keys_, values_;
  const size_t first_, count_;
  const Rows transposed_, mixed_, scores_;  // [head size, queries], strips of the result, and [keys, queries]
  float best_[kQueries], inverse_sums_[kQueries];
};

void Attend(const Attention& attention) {
  const size_t keys = attention.key_count, size = attention.head_size, floats = keys * RoundUp(size, kQueries);
  const Strips key_strips(attention.keys, keys, size, attention.scratch);
  const Strips value_strips(attention.values, keys, size, attention.scratch + floats);
  for (size_t first = 0; first < attention.query_count; first += kQueries) {
    QueryBlock(attention, key_strips, value_strips, attention.scratch + 2 * floats, first).Attend();
  }
}

}  // namespace
}  // namespace model_modifier
