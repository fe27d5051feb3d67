#include "encoder/pass.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "encoder/counters.h"
#include "encoder/tiling.h"

namespace model_modifier {

Pass::Pass(const Call& call, const Embeddings& embeddings, const std::vector<SequencePlan>& plans,
           ChannelStatistics* statistics)
    : call_(call),
      kernels_(call.model.kernels()),
      team_(call.team),
      embeddings_(embeddings),
      plans_(plans),
      padded_hidden_(Padded(call.description.hidden)),
      statistics_(statistics) {
  // Keys come first, so that their projections need no other rows.
  all_.Append(plans, &SequencePlan::keys, call.inputs.length);
  key_rows_ = all_.rows();
  all_.Append(plans, &SequencePlan::others, call.inputs.length);
  read_.Append(plans, &SequencePlan::read, call.inputs.length);
  if (statistics) seen_.assign(team_.size(), std::vector<ChannelStatistics>(call.description.channels()));
  Allocate();
  counters.rows_computed += all_.rows();
}

bool Pass::Run() {
  if (rows() == 0) return true;
  std::vector<size_t> dropped_tokens;
  for (const SequencePlan& plan : plans_) {
    for (const int32_t position : plan.dropped.positions)
      dropped_tokens.push_back(plan.sequence * call_.inputs.length + position);
  }
  const DroppedKeyProof proof(call_, embeddings_, dropped_tokens);

  embeddings_.Read(all_.tokens, x_);
  for (index_ = 0; index_ < call_.description.layers.size(); ++index_) {
    if (!SelfAttention(proof)) return false;
    FeedForward();
  }
  if (pending_norm_.weights) ForEachRow(team_, rows(), [&](size_t row, size_t) { ApplyPendingNorm(row); });

  for (const auto& seen : seen_) {
    for (size_t i = 0; i < seen.size(); ++i) statistics_[i].Merge(seen[i]);
  }
  return true;
}

bool Pass::SelfAttention(const DroppedKeyProof& proof) {
  const BoundNorm norm_before = NormOf(layer().attention_norms.before);
  NormalizeAndEncode(kQkv, norm_before);
  ProjectQueriesKeysAndValues(norm_before);
  if (!Attend(proof)) return false;
  ProjectContextOntoResidual();
  pending_norm_ = NormOf(layer().attention_norms.after);
  return true;
}

void Pass::FeedForward() {
  NormalizeAndEncode(kUp, NormOf(layer().feed_forward_norms.before));
  ProjectUpAndActivate();
  Project(kDown, rows(), 0, padded_hidden_, x_, /*accumulate=*/true);
  pending_norm_ = NormOf(layer().feed_forward_norms.after);
}

Pass::BoundNorm Pass::NormOf(std::optional<size_t> index) const {
  if (!index) return {};
  return {.weights = &weights().norm(*index), .epsilon = layer().norms[*index].epsilon};
}

void Pass::ApplyPendingNorm(size_t row) const {
  if (pending_norm_.weights) pending_norm_.weights->Apply(kernels_, pending_norm_.epsilon, x_[row], x_[row]);
}

// Makes the residual stream, through `norm` if there is one, the input of `part`.
void Pass::NormalizeAndEncode(Part part, BoundNorm norm) {
  ForEachRow(team_, rows(), [&](size_t row, size_t worker) {
    ApplyPendingNorm(row);
    EncodeRow(part, norm, row, worker);
  });
}

void Pass::EncodeRow(Part part, BoundNorm norm, size_t row, size_t worker) {
  if (norm.weights) norm.weights->Apply(kernels_, norm.epsilon, x_[row], scratch_[worker]);
  Encode(part, norm.weights ? scratch_[worker] : x_[row], 0, padded_hidden_, row, worker);
}

Operand Pass::InputOf(Part part) const {
  return weights().dense(part).OperandIn(part == kDown ? wide_ : narrow_, rows());
}

void Pass::Encode(Part part, const float* values, size_t first_channel, size_t count, size_t row, size_t worker) {
  weights().dense(part).Encode(values, first_channel, count, InputOf(part), row);
  if (seen_.empty()) return;
  ChannelStatistics* channels = &seen_[worker][layer().first_channel + layer().sizes.FirstChannel(part)];
  for (size_t c = first_channel; c < std::min(first_channel + count, layer().sizes.Depth(part)); ++c) {
    channels[c].Add(values[c - first_channel]);
  }
}

void Pass::Project(Part part, size_t rows, size_t first_column, size_t columns, Rows out, bool accumulate) {
  Multiply(team_, weights().dense(part), InputOf(part), rows, first_column, columns, out, accumulate);
}

void Pass::ProjectQueriesKeysAndValues(BoundNorm norm) {
  const size_t inner = Padded(layer().sizes.inner());
  const bool trims = index_ + 1 == call_.description.layers.size() && read_.tokens != all_.tokens;
  if (!trims && key_rows_ == rows()) return Project(kQkv, rows(), 0, 3 * inner, qkv_, /*accumulate=*/false);
  Project(kQkv, key_rows_, inner, 2 * inner, qkv_, /*accumulate=*/false);
  if (trims) KeepReadRows(norm);
  Project(kQkv, rows(), 0, inner, qkv_, /*accumulate=*/false);
}

// Past its keys and values, the last layer needs only the rows that are read. This also puts them in order.
void Pass::KeepReadRows(BoundNorm norm) {
  ForEachRow(team_, rows(), [&](size_t row, size_t) {
    const auto kept = std::ranges::lower_bound(read_.tokens, all_.tokens[row]);
    if (kept == read_.tokens.end() || *kept != all_.tokens[row]) return;
    std::copy_n(x_[row], padded_hidden_, context_[kept - read_.tokens.begin()]);
  });
  queries_ = &read_;
  // These rows have been counted.
  auto seen = std::exchange(seen_, {});
  ForEachRow(team_, rows(), [&](size_t row, size_t worker) {
    std::copy_n(context_[row], padded_hidden_, x_[row]);
    EncodeRow(kQkv, norm, row, worker);
  });
  seen_ = std::move(seen);
}

bool Pass::Attend(const DroppedKeyProof& proof) {
  const size_t heads = layer().sizes.heads, head_size = layer().sizes.head_size, inner = Padded(layer().sizes.inner());
  // Each task copies its keys and values, so sequences are cut only as far as the threads need.
  const size_t most = RoundUp(DivideUp(rows() * heads, 6 * team_.share()), kQueryBlock);
  std::vector<Segment> pieces;
  for (const auto [plan, first, count] : queries_->segments) {
    for (size_t i = 0; i < count; i += most) pieces.push_back({plan, first + i, std::min(most, count - i)});
  }
  std::atomic<bool> exact = true;
  team_.ForEach(pieces.size() * heads, [&](size_t task, size_t worker) {
    const Segment &queries = pieces[task / heads], &keys = all_.segments[queries.plan];
    const SequencePlan& plan = plans_[queries.plan];
    const std::vector<Mask>& masks = plan.masks.sets[layer().mask_set].masks;
    const size_t head = task % heads, column = head * head_size;
    const bool drops_keys = !plan.dropped.positions.empty();
    float* reports = scratch_[worker] + AttentionScratch(keys.count, head_size);
    const Attention attention{.queries = qkv_.From(queries.first, column),
                              .keys = qkv_.From(keys.first, inner + column),
                              .values = qkv_.From(keys.first, 2 * inner + column),
                              .out = context_.From(queries.first, column),
                              .query_count = queries.count,
                              .key_count = keys.count,
                              .head_size = head_size,
                              .head = head,
                              .query_positions = &queries_->positions[queries.first],
                              .key_positions = &all_.positions[keys.first],
                              .scale = layer().scale,
                              .masks = masks.data(),
                              .mask_count = masks.size(),
                              .best_scores = drops_keys ? reports : nullptr,
                              .query_norms = drops_keys ? reports + queries.count : nullptr,
                              .scratch = scratch_[worker]};
    kernels_.attend(attention);
    if (drops_keys && !proof.Holds(index_, plan.dropped, attention)) exact = false;
  });
  return exact;
}

void Pass::ProjectContextOntoResidual() {
  const size_t inner = layer().sizes.inner();
  ForEachRow(team_, rows(), [&](size_t row, size_t worker) {
    std::fill(context_[row] + inner, context_[row] + Padded(inner), 0.0f);
    Encode(kAttentionOut, context_[row], 0, Padded(inner), row, worker);
  });
  if (!layer().row_factor) return Project(kAttentionOut, rows(), 0, padded_hidden_, x_, /*accumulate=*/true);
  Project(kAttentionOut, rows(), 0, padded_hidden_, context_, /*accumulate=*/false);
  ForEachRow(team_, rows(), [&](size_t row, size_t) {
    const float factor = plans_[queries_->plans[row]].row_factors[*layer().row_factor][queries_->positions[row]];
    std::transform(x_[row], x_[row] + call_.description.hidden, context_[row], x_[row],
                   [=](float residual, float projected) { return residual + factor * projected; });
  });
}

// The result is activated and encoded for the next product while it is in cache, and never stored.
void Pass::ProjectUpAndActivate() {
  const Dense& dense = weights().dense(kUp);
  const Activation& activation = kernels_.activations[layer().activation];
  const Tiling tiling(rows(), dense.columns(), dense.row_step(), team_.share(), /*whole_blocks=*/true);
  team_.ForEach(tiling.count(), [&](size_t index, size_t worker) {
    const Tiling::Task task = tiling[index];
    const Rows sums{scratch_[worker], Stride(kBlock)};
    dense.Multiply(InputOf(kUp), task.first_row, task.rows, task.first_column, task.columns, sums,
                   /*accumulate=*/false);
    for (size_t row = 0; row < task.rows; ++row) {
      activation.apply(sums[row], task.columns);
      Encode(kDown, sums[row], task.first_column, task.columns, task.first_row + row, worker);
    }
  });
}

void Pass::Allocate() {
  const size_t rows = all_.rows();
  size_t keys = 0, queries = 0, narrow = 0, wide = 0, inner = 0, attention_scratch = 0;
  for (const SequencePlan& plan : plans_)
    keys = std::max(keys, plan.keys.size()), queries = std::max(queries, plan.rows());
  for (const auto& layer : call_.model.packed().layers) {
    narrow = std::max({narrow, layer->dense(kQkv).OperandBytes(rows), layer->dense(kAttentionOut).OperandBytes(rows)});
    wide = std::max(wide, layer->dense(kDown).OperandBytes(rows));
  }
  for (const LayerDescription& layer : call_.description.layers) {
    inner = std::max(inner, Padded(layer.sizes.inner()));
    attention_scratch = std::max(attention_scratch, AttentionScratch(keys, layer.sizes.head_size) + 2 * queries);
  }
  scratch_.stride = Padded(std::max(
      {attention_scratch, padded_hidden_, std::min(rows, Tiling::kMostRows + kOperandSlack) * Stride(kBlock)}));
  x_.stride = Stride(embeddings_.width());
  context_.stride = Stride(std::max(inner, padded_hidden_));
  qkv_.stride = Stride(3 * inner);

  const std::pair<Rows*, size_t> matrices[] = {
      {&x_, rows + 1}, {&qkv_, rows}, {&context_, rows}, {&scratch_, team_.size()}};
  size_t floats = 0;
  for (const auto& [matrix, count] : matrices) floats += matrix->stride * count;
  workspace_.emplace(wide + narrow + sizeof(float) * floats);
  wide_ = workspace_->data();
  narrow_ = wide_ + wide;
  float* next = reinterpret_cast<float*>(narrow_ + narrow);
  for (const auto& [matrix, count] : matrices) matrix->data = std::exchange(next, next + matrix->stride * count);
}

}  // namespace model_modifier
