// Attention for a block of queries at a time. Scores are held as [keys, queries], a query to a lane, so the softmax has
// no sum across lanes, keys need no padding, and a query's result does not depend on its neighbours.
#pragma once

#include "kernels/relative-inl.h"

namespace model_modifier {
namespace {

// Those of `keys` that some of the queries reach, or one if there is none.
Range KeysInReach(const Attention& a, Range queries, Range keys) {
  if (a.reach.is_open()) return keys;
  const size_t first = FirstKeyFrom(a, a.query_positions[queries.first] - a.reach.before, {keys.first, keys.end - 1});
  return {first, FirstKeyFrom(a, a.query_positions[queries.end - 1] + a.reach.after + 1, {first + 1, keys.end})};
}

// What the blocks of queries share, in the arithmetic F.
template <class F>
struct Head {
  Head(const Attention& a, Scratch& scratch)
      : reached(KeysInReach(a, {0, a.query_count}, {0, a.key_count})),
        keys(a.keys, reached, a.head_size, scratch),
        values(a, reached, scratch),
        relative(a, reached, scratch) {}

  const Range reached;
  const typename F::Keys keys;
  const typename F::Values values;
  const RelativeScores<typename F::Keys> relative;
};

class QueryBlock {
 public:
  QueryBlock(const Attention& attention, Range queries, Range keys, Scratch scratch)
      : a_(attention),
        queries_(queries),
        keys_(KeysInReach(a_, queries, keys)),
        lanes_(a_.query_positions, queries),
        transposed_{scratch.Take(RoundUp(a_.head_size, kLanes) * kQueries), kQueries},
        mixed_{scratch.Take(RoundUp(a_.head_size, kQueries) * kQueries), kQueries},
        scores_{scratch.Take(keys_.count() * kQueries), kQueries} {}

  template <class F>
  void Attend(const Head<F>& head) {
    Transpose(a_.queries, queries_, a_.head_size, a_.scale, transposed_.data);
    head.keys.Multiply(keys_, transposed_.data, scores_.data);
    head.relative.AddTo(scores_, queries_, lanes_, keys_);
    ApplyMasks(/*after_softmax=*/false);
    Exponentiate();
    ApplyMasks(/*after_softmax=*/true);
    PrepareContext();
    head.values.Mix(keys_, scores_, queries_.count(), mixed_);
    WriteContext();
    if (a_.best_scores) ReportQueries();
  }

 private:
  // Where is_neutral(m) holds, `combine` changes nothing.
  template <class IsNeutral, class Combine>
  HWY_INLINE void ApplyMask(const Mask mask, const IsNeutral& is_neutral, const Combine& combine) {
    const float* head = mask.data + a_.head * mask.head_stride;
    const int32_t* key_positions = a_.key_positions + keys_.first;
    const Rows scores = scores_;
    // Keys from the one position to the other are in the window of every query.
    const int32_t least_inside = a_.query_positions[queries_.end - 1] - mask.window.before;
    const int32_t most_inside = a_.query_positions[queries_.first] + mask.window.after;
    if (mask.query_stride == 0 && mask.window.is_open()) {
      // Most often this is a padding mask whose keys have been dropped.
      int changes = 0;
      const size_t first = key_positions[0] * mask.key_stride,
                   last = key_positions[keys_.count() - 1] * mask.key_stride;
      for (size_t i = first; i <= last; ++i) changes |= !is_neutral(head[i]);
      if (!changes) return;
    }
    const auto apply = [&](const auto& read) __attribute__((always_inline)) {
      for (size_t key = 0, keys = keys_.count(); key < keys; ++key) {
        const int32_t position = key_positions[key];
        const float* column = head + static_cast<size_t>(position) * mask.key_stride;
        const bool is_inside = position >= least_inside && position <= most_inside;
        if (is_inside && mask.query_stride == 0 && is_neutral(*column)) continue;
        UNROLL
        for (size_t lane = 0; lane < kQueries; lane += kLanes) {
          Floats m = read(column, lane);
          if (!is_inside) {
            const auto outside = hn::Or(hn::Gt(lanes_.At(lane), hn::Set(di, position + mask.window.before)),
                                        hn::Lt(lanes_.At(lane), hn::Set(di, position - mask.window.after)));
            m = hn::IfThenElse(hn::RebindMask(df, outside), Splat(mask.outside), m);
          }
          Store(combine(Load(scores[key] + lane), m), scores[key] + lane);
        }
      }
    };
    if (mask.query_stride == 0) return apply([](const float* column, size_t) { return Splat(*column); });
    const auto gather = [&](const float* column, size_t lane) {
      return hn::GatherIndex(df, column,
                             hn::Mul(lanes_.At(lane), hn::Set(di, static_cast<int32_t>(mask.query_stride))));
    };
    alignas(64) float for_all_keys[kQueries];
    for (size_t lane = 0; lane < kQueries; lane += kLanes) Store(gather(head, lane), for_all_keys + lane);
    apply([&](const float* column, size_t lane) {
      return !mask.key_stride        ? Load(for_all_keys + lane)
             : mask.query_stride < 0 ? lanes_.Backwards(df, column, lane)
                                     : gather(column, lane);
    });
  }

  HWY_NOINLINE void ApplyMasks(bool after_softmax) {
    for (size_t i = 0; i < a_.mask_count; ++i) {
      const Mask& mask = a_.masks[i];
      if ((mask.kind == MaskKind::kGate) != after_softmax) continue;
      const Floats value = Splat(mask.value);
      const auto is_one = [value = mask.value](float m) { return value * m == 1; };
      if (mask.kind == MaskKind::kAdd) {
        ApplyMask(
            mask, [value = mask.value](float m) { return value * m == 0; },
            [&](Floats s, Floats m) { return hn::Add(s, hn::Mul(value, m)); });
      } else if (mask.kind == MaskKind::kSelect) {
        ApplyMask(
            mask, [](float m) { return m != 0; },
            [&](Floats s, Floats m) { return hn::IfThenElse(hn::Eq(m, hn::Zero(df)), value, s); });
      } else if (mask.kind == MaskKind::kMultiply) {
        ApplyMask(mask, is_one, [&](Floats s, Floats m) { return hn::Mul(s, hn::Mul(value, m)); });
      } else {
        ApplyMask(mask, is_one, [&](Floats p, Floats m) {
          return hn::IfThenZeroElse(hn::Eq(m, hn::Zero(df)), hn::Mul(p, hn::Mul(value, m)));
        });
      }
    }
  }

  // The softmax but for its division, which WriteContext does on fewer numbers.
  HWY_NOINLINE void Exponentiate() {
    float *const begin = scores_.data, *const end = scores_[keys_.count()];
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

  void PrepareContext() const {
    for (float *sum = mixed_.data, *end = scores_.data; sum < end; sum += kLanes) Store(hn::Zero(df), sum);
    for (size_t query = queries_.first; query < queries_.end; ++query) {
      for (size_t c = 0; c < a_.head_size; c += kLineBytes / sizeof(float)) PrefetchToWrite(a_.out[query] + c);
    }
  }

  HWY_NOINLINE void WriteContext() const {
    const size_t size = a_.head_size, count = queries_.count();
    for (size_t column = 0; column < size; column += kQueries) {
      for (size_t query = 0; query < count; ++query) {
        for (size_t c = 0, width = HWY_MIN(kQueries, size - column); c < width; c += kLanes) {
          const Floats v = hn::Mul(Load(mixed_[column + query] + c), Splat(inverse_sums_[query]));
          StoreUpTo(v, a_.out[queries_.first + query] + column + c, width - c);
        }
      }
    }
  }

  void ReportQueries() const {
    alignas(64) float norms[kQueries];
    for (size_t lane = 0; lane < kQueries; lane += kLanes)
      Store(NormsOf(transposed_.data, a_.head_size, lane), norms + lane);
    for (size_t i = 0; i < queries_.count(); ++i) {
      a_.best_scores[queries_.first + i] = best_[i];
      a_.query_norms[queries_.first + i] = norms[i];
    }
  }

  const Attention& a_;
  const Range queries_, keys_;
  const QueryLanes lanes_;
  const Rows transposed_, mixed_, scores_;  // [head size, queries], strips of the result, and [keys, queries]
  float best_[kQueries], inverse_sums_[kQueries];
};

template <class F>
void Attend(const Attention& attention) {
  Scratch scratch{attention.scratch};
  const Head<F> head(attention, scratch);
  for (size_t first = 0; first < attention.query_count; first += kQueries) {
    QueryBlock(attention, {first, HWY_MIN(first + kQueries, attention.query_count)}, head.reached, scratch)
        .Attend(head);
  }
}

}  // namespace
}  // namespace model_modifier
