#include "encoder/pass.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <unordered_map>
#include <utility>

#include "encoder/counters.h"
#include "encoder/layout.h"
#include "encoder/tiling.h"
#include "encoder/workspace.h"

namespace model_modifier {
namespace {

// Rows whose stride is an odd number of cache lines fall into different cache sets.
constexpr size_t Stride(size_t width) { return Padded(width) + 16; }

class Pass {
 public:
  Pass(const Encoder& encoder, const Batch& batch, const std::vector<SequencePlan>& plans, Team& team, bool calibrating)
      : layers_(encoder.layers),
        a_(encoder.architecture),
        kernels_(*encoder.kernels),
        batch_(batch),
        plans_(plans),
        team_(team),
        seen_(calibrating ? team.size() : 0) {
    // Keys come first, so that their projections need no other rows.
    all_.Append(plans, &SequencePlan::keys, batch.length);
    key_rows_ = all_.rows();
    all_.Append(plans, &SequencePlan::others, batch.length);
    read_.Append(plans, &SequencePlan::read, batch.length);
    for (auto& statistics : seen_) statistics.resize(layers_.size() * a_.FirstChannel(kPartCount));
    Allocate();
    counters.rows_computed += all_.rows();
  }

  bool Run() {
    const size_t inner = Padded(a_.inner());
    ReadInput();
    for (index_ = 0; index_ < layers_.size(); ++index_) {
      EncodeResidual(kQkv);
      Project(kQkv, key_rows_, inner, 2 * inner, qkv_);
      if (index_ + 1 == layers_.size() && read_.rows() < all_.rows()) KeepReadRows();
      Project(kQkv, rows(), 0, inner, qkv_);
      if (!Attend()) return false;
      EncodeContext();
      Project(kAttentionOut, rows(), 0, Padded(a_.hidden), x_);
      EncodeResidual(kUp);
      Expand();
      Project(kDown, rows(), 0, Padded(a_.hidden), x_);
    }
    WriteOutput();
    return true;
  }

  void AddStatisticsTo(ChannelStatistics* total) const {
    for (const auto& statistics : seen_) {
      for (size_t i = 0; i < statistics.size(); ++i) total[i].Merge(statistics[i]);
    }
  }

 private:
  size_t rows() const { return queries_->rows(); }
  const Layer& layer() const { return *layers_[index_]; }

  void Allocate() {
    const size_t rows = all_.rows();
    size_t narrow = 0, wide = 0, keys = 0;
    for (const auto& layer : layers_) {
      narrow =
          std::max({narrow, layer->dense(kQkv).OperandBytes(rows), layer->dense(kAttentionOut).OperandBytes(rows)});
      wide = std::max(wide, layer->dense(kDown).OperandBytes(rows));
    }
    for (const SequencePlan& plan : plans_) keys = std::max(keys, plan.keys.size());
    scratch_.stride = Padded(std::max({AttentionScratch(keys, a_.head_size), a_.hidden,
                                       std::min(rows, Tiling::kMostRows + kOperandSlack) * Stride(kBlock)}));
    x_.stride = Stride(a_.hidden);
    context_.stride = Stride(std::max(a_.inner(), a_.hidden));
    qkv_.stride = Stride(a_.PaddedColumns(kQkv));

    const std::pair<Rows*, size_t> matrices[] = {
        {&x_, rows}, {&qkv_, rows}, {&context_, rows}, {&scratch_, team_.size()}};
    size_t floats = 0;
    for (const auto& [matrix, count] : matrices) floats += matrix->stride * count;
    workspace_.emplace(wide + narrow + sizeof(float) * floats);
    wide_ = workspace_->data();
    narrow_ = wide_ + wide;
    float* next = reinterpret_cast<float*>(narrow_ + narrow);
    for (const auto& [matrix, count] : matrices) matrix->data = std::exchange(next, next + matrix->stride * count);
  }

  template <class Body>
  void ForEachRow(size_t rows, const Body& body) {
    const size_t tasks = std::min(DivideUp(rows, 4), RoundUp(DivideUp(rows, 32), 2 * team_.share()));
    team_.ForEach(tasks, [&](size_t task, size_t worker) {
      for (size_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) body(row, worker);
    });
  }

  Operand InputOf(Part part) const { return layer().dense(part).OperandIn(part == kDown ? wide_ : narrow_, rows()); }

  void Encode(Part part, const float* values, size_t first_channel, size_t count, size_t row, size_t worker) {
    layer().dense(part).Encode(values, first_channel, count, InputOf(part), row);
    if (seen_.empty()) return;
    ChannelStatistics* channels = &seen_[worker][index_ * a_.FirstChannel(kPartCount) + a_.FirstChannel(part)];
    for (size_t c = first_channel; c < std::min(first_channel + count, a_.Depth(part)); ++c) {
      channels[c].Add(values[c - first_channel]);
    }
  }

  void Normalize(const Layer& layer, size_t norm, const float* in, float* out) const {
    const NormWeights& weights = layer.norm(norm);
    kernels_.normalize({weights.scale.data(), weights.shift.data(), a_.hidden, a_.epsilons[norm]}, in, out);
  }

  void ReadInput() {
    ForEachRow(rows(), [&](size_t row, size_t) {
      float* end = std::copy_n(batch_.input + all_.tokens[row] * a_.hidden, a_.hidden, x_[row]);
      std::fill(end, x_[row] + Padded(a_.hidden), 0.0f);
    });
  }

  // Makes a row of x the input of `part`, through the norm that precedes it, if that is where norms stand.
  void EncodeResidualRow(Part part, size_t row, size_t worker) {
    if (a_.norm_first) Normalize(layer(), part == kUp, x_[row], scratch_[worker]);
    Encode(part, a_.norm_first ? scratch_[worker] : x_[row], 0, Padded(a_.hidden), row, worker);
  }

  // A norm that follows the previous sublayer is applied here, while the row is in cache.
  void EncodeResidual(Part part) {
    ForEachRow(rows(), [&](size_t row, size_t worker) {
      if (!a_.norm_first && part == kUp) Normalize(layer(), 0, x_[row], x_[row]);
      if (!a_.norm_first && part == kQkv && index_ > 0) Normalize(*layers_[index_ - 1], 1, x_[row], x_[row]);
      EncodeResidualRow(part, row, worker);
    });
  }

  // Past its keys and values, the last layer needs only the rows that are read.
  void KeepReadRows() {
    std::unordered_map<size_t, size_t> row_of(read_.rows());
    for (size_t row = 0; row < read_.rows(); ++row) row_of[read_.tokens[row]] = row;
    ForEachRow(rows(), [&](size_t row, size_t) {
      const auto kept = row_of.find(all_.tokens[row]);
      if (kept != row_of.end()) std::copy_n(x_[row], Padded(a_.hidden), context_[kept->second]);
    });
    queries_ = &read_;
    ForEachRow(rows(), [&](size_t row, size_t worker) {
      std::copy_n(context_[row], Padded(a_.hidden), x_[row]);
      EncodeResidualRow(kQkv, row, worker);
    });
  }

  // Some columns of a product. The two that end a sublayer add to `out`, which is the residual.
  void Project(Part part, size_t rows, size_t first_column, size_t columns, Rows out) {
    const Dense& dense = layer().dense(part);
    const Tiling tiling(rows, columns, dense.row_step(), team_.share(), /*whole_blocks=*/false);
    team_.ForEach(tiling.count(), [&](size_t task, size_t) {
      const Tiling::Task t = tiling[task];
      const size_t column = first_column + t.first_column;
      dense.Multiply(InputOf(part), t.first_row, t.rows, column, t.columns, out.From(t.first_row, column),
                     part != kQkv);
    });
  }

  // The first feed-forward product. Its result is activated and encoded while it is in cache, and never stored.
  void Expand() {
    const Dense& dense = layer().dense(kUp);
    const Tiling tiling(rows(), dense.columns(), dense.row_step(), team_.share(), /*whole_blocks=*/true);
    team_.ForEach(tiling.count(), [&](size_t task, size_t worker) {
      const Tiling::Task t = tiling[task];
      const Rows sums{scratch_[worker], Stride(kBlock)};
      dense.Multiply(InputOf(kUp), t.first_row, t.rows, t.first_column, t.columns, sums, false);
      for (size_t r = 0; r < t.rows; ++r) {
        kernels_.activate(a_.activation, sums[r], t.columns);
        Encode(kDown, sums[r], t.first_column, t.columns, t.first_row + r, worker);
      }
    });
  }

  // No row that the plan leaves out would enter this layer's key projection longer than this.
  float LongestDroppedRow(const SequencePlan& plan) const {
    if (a_.norm_first) return layer().norm(0).longest_output;
    return index_ == 0 ? plan.longest_dropped_input : layers_[index_ - 1]->norm(1).longest_output;
  }

  bool Attend() {
    // Each task copies its keys and values, so sequences are cut only as far as the threads need.
    const size_t most = RoundUp(DivideUp(rows() * a_.heads, 6 * team_.share()), kQueryBlock);
    std::vector<Segment> pieces;
    for (const Segment& s : queries_->segments) {
      for (size_t i = 0; i < s.count; i += most) pieces.push_back({s.plan, s.first + i, std::min(most, s.count - i)});
    }
    std::atomic<bool> exact = true;
    team_.ForEach(pieces.size() * a_.heads, [&](size_t task, size_t worker) {
      const Segment &queries = pieces[task / a_.heads], &keys = all_.segments[queries.plan];
      const SequencePlan& plan = plans_[queries.plan];
      const size_t head = task % a_.heads, column = head * a_.head_size, inner = Padded(a_.inner());
      const bool verified =
          kernels_.attend({qkv_.From(queries.first, column), qkv_.From(keys.first, inner + column),
                           qkv_.From(keys.first, 2 * inner + column), context_.From(queries.first, column),
                           queries.count, keys.count, a_.head_size, head, &queries_->positions[queries.first],
                           &all_.positions[keys.first], a_.scale, plan.masks.data(), plan.masks.size(),
                           plan.dropped_offsets.empty() ? nullptr : &queries_->dropped_offsets[queries.first],
                           layer().LongestKey(head, LongestDroppedRow(plan)), scratch_[worker]});
      if (!verified) exact = false;
    });
    return exact;
  }

  void EncodeContext() {
    ForEachRow(rows(), [&](size_t row, size_t worker) {
      std::fill(context_[row] + a_.inner(), context_[row] + Padded(a_.inner()), 0.0f);
      Encode(kAttentionOut, context_[row], 0, Padded(a_.inner()), row, worker);
    });
  }

  void WriteOutput() {
    ForEachRow(rows(), [&](size_t row, size_t) {
      if (!a_.norm_first) Normalize(*layers_.back(), 1, x_[row], x_[row]);
      std::copy_n(x_[row], a_.hidden, batch_.output + queries_->tokens[row] * a_.hidden);
    });
  }

  const std::vector<std::shared_ptr<const Layer>>& layers_;
  const Architecture& a_;
  const Kernels& kernels_;
  const Batch& batch_;
  const std::vector<SequencePlan>& plans_;
  Team& team_;
  std::vector<std::vector<ChannelStatistics>> seen_;  // by worker, while calibrating

  Layout all_, read_;
  const Layout* queries_ = &all_;  // the rows that x holds
  size_t key_rows_, index_ = 0;

  std::optional<Workspace> workspace_;
  Rows x_{}, qkv_{}, context_{}, scratch_{};  // scratch_ has a row for each worker
  std::byte *narrow_, *wide_;                 // encoded inputs: of kDown in wide_, of the other parts in narrow_
};

}  // namespace

bool RunPass(const Encoder& encoder, const Batch& batch, const std::vector<SequencePlan>& plans, Team& team,
             ChannelStatistics* statistics) {
  Pass pass(encoder, batch, plans, team, statistics != nullptr);
  if (!pass.Run()) return false;
  if (statistics) pass.AddStatisticsTo(statistics);
  return true;
}

}  // namespace model_modifier
