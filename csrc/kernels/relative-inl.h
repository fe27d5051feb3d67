// DeBERTa's terms of the scores. A block of vectors meets each row of a table that it needs once, and the scores then
// pick from those products by distance.
#pragma once

#include "kernels/strips-inl.h"

namespace model_modifier {
namespace {

template <class Keys>
class RelativeScores {
 public:
  RelativeScores(const Attention& attention, Range keys, Scratch& scratch)
      : a_(attention),
        queries_{0, a_.query_count},
        first_key_(keys.first),
        key_rows_(RowsFor(kRelativeKeys, queries_, keys)),
        query_rows_(RowsFor(kRelativeQueries, queries_, keys)),
        key_table_(a_.relative[kRelativeKeys].table, key_rows_, a_.head_size, scratch),
        transposed_(scratch.Take(RoundUp(a_.head_size, kLanes) * kQueries)),
        of_queries_(scratch.Take(key_rows_.count() * kQueries)),
        of_keys_{scratch.Take(query_rows_.count() * RoundUp(keys.count(), kQueries)), query_rows_.count() * kQueries} {
    const RelativeTerm& term = a_.relative[kRelativeQueries];
    if (!term.indices) return;
    const Keys query_table(term.table, query_rows_, a_.head_size, scratch);
    for (size_t key = keys.first; key < keys.end; key += kQueries) {
      const Range block{key, HWY_MIN(key + kQueries, keys.end)}, rows = RowsFor(kRelativeQueries, queries_, block);
      Transpose(a_.keys, block, a_.head_size, term.scale, transposed_);
      query_table.Multiply(rows, transposed_,
                           of_keys_[(key - first_key_) / kQueries] + (rows.first - query_rows_.first) * kQueries);
    }
  }

  // `scores` are [keys, kQueries].
  HWY_NOINLINE void AddTo(Rows scores, Range queries, const QueryLanes& lanes, Range keys) const {
    // products(key) is [rows from `first_row`, kQueries], and column(key, lane) says where in a row to look.
    const auto add = [&](const RelativeTerm& term, size_t first_row, const auto& products, const auto& column) {
      for (size_t key = keys.first; key < keys.end; ++key) {
        UNROLL
        for (size_t lane = 0; lane < kQueries; lane += kLanes) {
          const Ints index = lanes.Backwards(di, term.indices + a_.key_positions[key], lane);
          const Ints row = hn::Sub(index, hn::Set(di, static_cast<int32_t>(first_row)));
          const Ints at = hn::Add(hn::ShiftLeft<__builtin_ctz(kQueries)>(row), column(key, lane));
          float* score = scores[key - keys.first] + lane;
          Store(hn::Add(Load(score), hn::GatherIndex(df, products(key), at)), score);
        }
      }
    };
    if (const RelativeTerm& term = a_.relative[kRelativeKeys]; term.indices) {
      const Range rows = RowsFor(kRelativeKeys, queries, keys);
      Transpose(a_.queries, queries, a_.head_size, term.scale, transposed_);
      key_table_.Multiply(rows, transposed_, of_queries_);
      add(
          term, rows.first, [&](size_t) { return of_queries_; },
          [](size_t, size_t lane) { return hn::Iota(di, lane); });
    }
    if (const RelativeTerm& term = a_.relative[kRelativeQueries]; term.indices) {
      add(
          term, query_rows_.first, [&](size_t key) { return of_keys_[(key - first_key_) / kQueries]; },
          [&](size_t key, size_t) { return hn::Set(di, static_cast<int32_t>((key - first_key_) % kQueries)); });
    }
  }

 private:
  // The rows of a table that these queries and keys may pick.
  Range RowsFor(RelativeTable table, Range queries, Range keys) const {
    const int32_t* indices = a_.relative[table].indices;
    if (!indices) return {0, 0};
    const int32_t last = a_.key_positions[keys.end - 1] - a_.query_positions[queries.first];
    int32_t least = indices[last], most = least;
    for (int32_t distance = a_.key_positions[keys.first] - a_.query_positions[queries.end - 1]; distance < last;
         ++distance) {
      least = HWY_MIN(least, indices[distance]), most = HWY_MAX(most, indices[distance]);
    }
    return {static_cast<size_t>(least), static_cast<size_t>(most) + 1};
  }

  const Attention& a_;
  const Range queries_;
  const size_t first_key_;
  const Range key_rows_, query_rows_;
  const Keys key_table_;
  float *const transposed_, *const of_queries_;  // the latter holds a block of queries times the table of keys
  const Rows of_keys_;                           // for each block of keys, that times the table of queries
};

}  // namespace
}  // namespace model_modifier
