#include "encoder/pass.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "encoder/counters.h"

namespace model_modifier {
namespace {

// Fewer rows than this are better not divided among the threads.
constexpr size_t kFewRows = 96;

}  // namespace

Pass::Pass(const Call& call, const Embeddings& embeddings, const Positions& positions,
           const std::vector<SequencePlan>& plans, ChannelStatistics* statistics)
    : call_(call),
      kernels_(call.model.kernels()),
      team_(call.team),
      embeddings_(embeddings),
      positions_(positions),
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
  const MaskedKeyProof proof(call_, embeddings_, positions_, TokensLeftOutAsKeys());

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

bool Pass::SelfAttention(const MaskedKeyProof& proof) {
  const BoundNorm norm_before = NormOf(layer().attention.norm_before);
  if (FoldsHeads()) {
    if (!AttendFolded(proof, norm_before)) return false;
  } else {
    NormalizeAndEncode(kQkv, norm_before);
    ProjectQueriesKeysAndValues(norm_before);
    NormalizeAndTurnHeads();
    if (!Attend(proof)) return false;
  }
  EncodeContext();
  ProjectOntoResidual(kAttentionOut, layer().attention);
  return true;
}

void Pass::FeedForward() {
  NormalizeAndEncode(kUp, NormOf(layer().feed_forward.norm_before));
  ProjectUpAndActivate();
  ProjectOntoResidual(kDown, layer().feed_forward);
}

Pass::BoundNorm Pass::NormOf(std::optional<size_t> index) const {
  if (!index) return {};
  return {.weights = &weights().norm(*index), .described = &layer().norms[*index]};
}

void Pass::ApplyPendingNorm(size_t row) const {
  if (pending_norm_.weights) pending_norm_.weights->Apply(kernels_, *pending_norm_.described, x_[row], x_[row]);
}

// Makes the residual stream, through `norm` if there is one, the input of `part`.
void Pass::NormalizeAndEncode(Part part, BoundNorm norm) {
  ForEachRowGroup(team_, rows(), [&](RowGroup group, size_t worker) {
    for (const size_t row : group.rows()) ApplyPendingNorm(row);
    EncodeResidual(part, norm, group, worker);
  });
}

void Pass::EncodeResidual(Part part, BoundNorm norm, RowGroup group, size_t worker) {
  const Rows values = norm.weights ? Rows{scratch_[worker], padded_hidden_} : x_.From(group.first, 0);
  for (size_t i = 0; norm.weights && i < group.count; ++i) {
    norm.weights->Apply(kernels_, *norm.described, x_[group.first + i], values[i]);
  }
  Encode(part, values, group, 0, padded_hidden_, worker);
}

Operand Pass::InputOf(Part part) const {
  return weights().dense(part).OperandIn(part == kDown ? wide_ : narrow_, rows());
}

void Pass::Encode(Part part, Rows values, RowGroup group, size_t first_channel, size_t count, size_t worker) {
  weights().dense(part).Encode(values, group.first, group.count, first_channel, count, InputOf(part));
  Record(part, values, group.count, first_channel, count, worker);
}

// While calibrating.
void Pass::Record(Part part, Rows values, size_t rows, size_t first_channel, size_t count, size_t worker) {
  if (seen_.empty()) return;
  ChannelStatistics* channels = &seen_[worker][layer().first_channel + layer().sizes.FirstChannel(part)];
  for (size_t c = first_channel; c < std::min(first_channel + count, layer().sizes.Depth(part)); ++c) {
    for (size_t i = 0; i < rows; ++i) channels[c].Add(values[i][c - first_channel]);
  }
}

void Pass::Project(Part part, size_t rows, size_t first_column, size_t columns, Rows out, bool accumulate) {
  Multiply(team_, weights().dense(part), InputOf(part), rows, first_column, columns, out, accumulate);
}

void Pass::ProjectQueriesKeysAndValues(BoundNorm norm) {
  const size_t inner = layer().sizes.first_key_column(), all = layer().sizes.PaddedColumns(kQkv);
  const bool trims = index_ + 1 == call_.description.layers.size() && read_.tokens != all_.tokens;
  if (!trims && key_rows_ == rows()) return Project(kQkv, rows(), 0, all, qkv_, /*accumulate=*/false);
  Project(kQkv, key_rows_, inner, all - inner, qkv_, /*accumulate=*/false);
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
  ForEachRowGroup(team_, rows(), [&](RowGroup group, size_t worker) {
    for (const size_t row : group.rows()) std::copy_n(context_[row], padded_hidden_, x_[row]);
    EncodeResidual(kQkv, norm, group, worker);
  });
  seen_ = std::move(seen);
}

// Queries and keys go through their norms, and then get their rotary positions.
void Pass::NormalizeAndTurnHeads() {
  if (!layer().query_norm && !layer().key_norm && !layer().rotary) return;
  const LayerSizes& sizes = layer().sizes;
  ForEachRow(team_, std::max(rows(), key_rows_), [&](size_t row, size_t worker) {
    const auto finish = [&](float* values, size_t heads, std::optional<size_t> norm, const Layout& layout) {
      if (norm) NormalizeHeads(NormOf(norm), values, worker);
      if (layer().rotary)
        kernels_.turn(positions_.RotaryAt(index_, layout.positions[row]), heads, sizes.head_size, values);
    };
    if (row < rows()) finish(qkv_[row], sizes.heads, layer().query_norm, *queries_);
    if (row < key_rows_) finish(qkv_[row] + sizes.first_key_column(), sizes.key_value_heads, layer().key_norm, all_);
  });
}

void Pass::NormalizeHeads(BoundNorm norm, float* heads, size_t worker) const {
  const size_t size = norm.described->size;
  for (size_t head = 0; head < norm.described->groups; ++head, heads += size) {
    float* padded = size == Padded(size) ? heads : scratch_[worker];
    if (padded != heads) std::fill(std::copy_n(heads, size, padded), padded + Padded(size), 0.0f);
    norm.weights->Apply(kernels_, *norm.described, padded, padded, head);
    if (padded != heads) std::copy_n(padded, size, heads);
  }
}

bool Pass::Attend(const MaskedKeyProof& proof) {
  const size_t heads = layer().sizes.heads;
  const size_t most = MostQueriesInATask(rows(), heads, team_.share());
  std::vector<Segment> pieces;
  for (const auto [plan, first, count] : queries_->segments) {
    for (size_t i = 0; i < count; i += most) pieces.push_back({plan, first + i, std::min(most, count - i)});
  }
  std::atomic<bool> exact = true;
  team_.ForEach(pieces.size() * heads, [&](size_t task, size_t worker) {
    if (!AttendWithHead(proof, pieces[task / heads], task % heads, worker)) exact = false;
  });
  return exact;
}

bool Pass::AttendWithHead(const MaskedKeyProof& proof, const Segment& queries, size_t head, size_t worker) const {
  const SequencePlan& plan = plans_[queries.plan];
  const MaskOutline& outline = plan.outlines[layer().mask_set];
  const bool drops_keys = !plan.dropped.positions.empty(), skips_keys = !outline.reach.is_open();
  float *best_scores = scratch_[worker], *query_norms = best_scores + Padded(queries.count);
  const auto attend = [&](size_t first, size_t count, Window window) {
    Attention attention =
        AttentionOf({queries.plan, queries.first + first, count}, head, query_norms + Padded(queries.count));
    attention.reach = window;
    if (drops_keys || skips_keys)
      attention.best_scores = best_scores + first, attention.query_norms = query_norms + first;
    kernels_.attend[static_cast<size_t>(layer().precision)](attention);
    return attention;
  };
  const Attention attention = attend(0, queries.count, outline.reach);
  if (skips_keys) {
    if (const auto [first, count] = proof.QueriesInDoubt(index_, outline, attention); count)
      attend(first, count, Window{});
  }
  return !drops_keys || proof.Holds(index_, plan.dropped, attention);
}

Attention Pass::AttentionOf(const Segment& queries, size_t head, float* scratch) const {
  const LayerSizes& sizes = layer().sizes;
  const Segment& keys = all_.segments[queries.plan];
  const std::vector<Mask>& masks = plans_[queries.plan].masks.sets[layer().mask_set].masks;
  const size_t column = head * sizes.head_size, shared_column = sizes.KeyValueHead(head) * sizes.head_size;
  const auto relative = [&](RelativeTable table) -> RelativeTerm {
    const std::optional<RelativeDescription>& term = layer().relative[table];
    if (!term) return {};
    return {
        .table = weights().RelativeTableOf(table, head), .indices = positions_.IndicesOf(*term), .scale = term->scale};
  };
  return {.queries = qkv_.From(queries.first, column),
          .keys = qkv_.From(keys.first, sizes.first_key_column() + shared_column),
          .values = qkv_.From(keys.first, sizes.first_value_column() + shared_column),
          .out = context_.From(queries.first, column),
          .query_count = queries.count,
          .key_count = keys.count,
          .head_size = sizes.head_size,
          .head = head,
          .query_positions = &queries_->positions[queries.first],
          .key_positions = &all_.positions[keys.first],
          .scale = layer().scale,
          .masks = masks.data(),
          .mask_count = masks.size(),
          .relative = {relative(kRelativeKeys), relative(kRelativeQueries)},
          .best_scores = nullptr,
          .query_norms = nullptr,
          .scratch = scratch};
}

// Folded heads share their masks.
bool Pass::FoldsHeads() const {
  return layer().folds_heads && std::ranges::none_of(plans_[0].masks.sets[layer().mask_set].masks, &Mask::head_stride);
}

bool Pass::AttendFolded(const MaskedKeyProof& proof, BoundNorm norm) {
  const size_t heads = layer().sizes.heads, size = layer().sizes.head_size, sequences = plans_.size();
  const FoldedHeads& folded = *call_.model.packed().folded_heads;
  const size_t width = FoldedHeads::Width(layer().sizes), stride = Stride(width);
  const Workspace workspace(sizeof(float) * stride * (rows() + 2 * sequences * heads));
  const Rows inputs{reinterpret_cast<float*>(workspace.data()), stride};
  const Rows queries = inputs.From(rows(), 0), mixed = queries.From(sequences * heads, 0);
  ForEachRow(team_, rows(), [&](size_t row, size_t worker) {
    ApplyPendingNorm(row);
    norm.weights ? norm.weights->Apply(kernels_, *norm.described, x_[row], inputs[row])
                 : void(std::copy_n(x_[row], padded_hidden_, inputs[row]));
    Record(kQkv, inputs.From(row, 0), 1, 0, padded_hidden_, worker);
    inputs[row][width - 1] = 1;
  });
  KeepReadRows(norm);
  Project(kQkv, rows(), 0, layer().sizes.first_key_column(), qkv_, /*accumulate=*/false);
  NormalizeAndTurnHeads();
  folded.ApplyKeys(qkv_, sequences, queries, team_);

  const std::vector<int32_t> first_positions(heads);
  std::atomic<bool> exact = true;
  team_.ForEach(sequences, [&](size_t sequence, size_t) {
    std::vector<float> best_scores(heads), query_norms(heads);
    const Workspace scratch(sizeof(float) * AttentionScratch(all_.segments[sequence].count, width));
    Attention wide = AttentionOf(read_.segments[sequence], 0, reinterpret_cast<float*>(scratch.data()));
    wide.queries = queries.From(sequence * heads, 0), wide.out = mixed.From(sequence * heads, 0);
    wide.keys = wide.values = inputs.From(all_.segments[sequence].first, 0);
    wide.query_count = heads, wide.head_size = width, wide.query_positions = first_positions.data();
    wide.best_scores = best_scores.data(), wide.query_norms = query_norms.data();
    kernels_.attend[static_cast<size_t>(Precision::kFloat32)](wide);

    const DroppedKeys& dropped = plans_[sequence].dropped;
    for (size_t head = 0; !dropped.positions.empty() && head < heads; ++head) {
      Attention narrow = AttentionOf(read_.segments[sequence], head, nullptr);
      query_norms[head] = std::abs(narrow.scale) * L2Norm(narrow.queries.data, size);
      narrow.best_scores = &best_scores[head], narrow.query_norms = &query_norms[head];
      if (!proof.Holds(index_, dropped, narrow)) exact = false;
    }
  });
  folded.ApplyValues(mixed, sequences, context_, team_);
  return exact;
}

void Pass::EncodeContext() {
  const size_t inner = layer().sizes.inner();
  ForEachRowGroup(team_, rows(), [&](RowGroup group, size_t worker) {
    for (const size_t row : group.rows()) std::fill(context_[row] + inner, context_[row] + Padded(inner), 0.0f);
    Encode(kAttentionOut, context_.From(group.first, 0), group, 0, Padded(inner), worker);
  });
}

// The result is activated, gated and encoded for the next product while it is in cache, and never stored.
void Pass::ProjectUpAndActivate() {
  const Dense& dense = weights().dense(kUp);
  const size_t size = Padded(layer().sizes.intermediate), matrices = 1 + layer().sizes.gated;
  if (rows() < kFewRows && size % (kBlock * team_.share())) return ProjectUpThenActivate();
  const Tiling tiling(rows(), size, dense.kernels(), team_.share(), /*whole_blocks=*/true);
  team_.ForEach(tiling.count(), [&](size_t index, size_t worker) {
    const Tiling::Task task = tiling[index];
    const Rows sums{scratch_[worker], Stride(matrices * kBlock)};
    for (size_t column = 0; column < matrices * task.columns; column += task.columns) {
      dense.Multiply(InputOf(kUp), task.first_row, task.rows, matrices * task.first_column + column, task.columns,
                     sums.From(0, column), /*accumulate=*/false);
    }
    ForEachGroupIn(task.first_row, task.first_row + task.rows, [&](RowGroup group) {
      ActivateBlock(sums.From(group.first - task.first_row, 0), group, task.first_column, worker);
    });
  });
}

// For few rows, where whole blocks of columns would not divide evenly among the threads.
void Pass::ProjectUpThenActivate() {
  const size_t size = Padded(layer().sizes.intermediate), matrices = 1 + layer().sizes.gated;
  Project(kUp, rows(), 0, matrices * size, up_, /*accumulate=*/false);
  const size_t groups = DivideUp(rows(), RowGroup::kMost);
  team_.ForEach(DivideUp(size, kBlock) * groups, [&](size_t task, size_t worker) {
    const size_t channel = task / groups * kBlock, first = task % groups * RowGroup::kMost;
    ActivateBlock(up_.From(first, matrices * channel), {first, std::min(RowGroup::kMost, rows() - first)}, channel,
                  worker);
  });
}

// `sums` are a block of each row of up, or of the gate and then of up.
void Pass::ActivateBlock(Rows sums, RowGroup group, size_t first_channel, size_t worker) {
  const size_t count = BlockSize(Padded(layer().sizes.intermediate), first_channel);
  const auto apply = kernels_.activations[layer().activation].Before(layer().precision);
  for (size_t i = 0; i < group.count; ++i) apply(sums[i], layer().sizes.gated ? sums[i] + count : nullptr, count);
  Encode(kDown, sums, group, first_channel, count, worker);
}

// Ends a sublayer. Its layer scale is part of its weights.
void Pass::ProjectOntoResidual(Part part, const Residual& residual) {
  pending_norm_ = NormOf(residual.norm_after);
  if (!residual.output_norm && !residual.row_factor)
    return Project(part, rows(), 0, padded_hidden_, x_, /*accumulate=*/true);
  Project(part, rows(), 0, padded_hidden_, context_, /*accumulate=*/false);
  const BoundNorm norm = NormOf(residual.output_norm);
  ForEachRow(team_, rows(), [&](size_t row, size_t) {
    if (norm.weights) norm.weights->Apply(kernels_, *norm.described, context_[row], context_[row]);
    const SequencePlan& plan = plans_[queries_->plans[row]];
    const float factor = residual.row_factor ? plan.row_factors[*residual.row_factor][queries_->positions[row]] : 1;
    std::transform(x_[row], x_[row] + call_.description.hidden, context_[row], x_[row],
                   [=](float before, float projected) { return before + factor * projected; });
  });
}

// By the first layer.
std::vector<size_t> Pass::TokensLeftOutAsKeys() const {
  std::vector<size_t> tokens;
  for (const SequencePlan& plan : plans_) {
    const auto add = [&](const std::vector<int32_t>& positions) {
      for (const int32_t position : positions) tokens.push_back(plan.sequence * call_.inputs.length + position);
    };
    add(plan.dropped.positions);
    if (!plan.outlines[call_.description.layers[0].mask_set].reach.is_open()) add(plan.keys);
  }
  return tokens;
}

void Pass::Allocate() {
  const size_t rows = all_.rows();
  size_t keys = 0, queries = 0, narrow = 0, wide = 0, inner = 0, qkv = 0, up = 0, attention_scratch = 0, sums = 0;
  for (const SequencePlan& plan : plans_)
    keys = std::max(keys, plan.keys.size()), queries = std::max(queries, plan.rows());
  for (const auto& layer : call_.model.packed().layers) {
    for (const Part part : {kQkv, kAttentionOut, kUp}) narrow = std::max(narrow, layer->dense(part).OperandBytes(rows));
    wide = std::max(wide, layer->dense(kDown).OperandBytes(rows));
  }
  for (const LayerDescription& layer : call_.description.layers) {
    inner = std::max(inner, Padded(layer.sizes.inner()));
    up = std::max(up, layer.sizes.PaddedColumns(kUp));
    qkv = std::max(qkv, layer.sizes.PaddedColumns(kQkv));
    attention_scratch = std::max(
        attention_scratch, 2 * Padded(queries) + AttentionScratch(keys, layer.sizes.head_size, layer.relative_rows));
    const size_t task_rows = std::min(rows, Tiling::MostRows(kernels_[layer.precision]) + kOperandSlack);
    sums = std::max(sums, (1 + layer.sizes.gated) * task_rows * Stride(kBlock));
  }
  scratch_.stride = Padded(std::max({attention_scratch, RowGroup::kMost * padded_hidden_, sums}));
  x_.stride = Stride(embeddings_.width());
  context_.stride = Stride(std::max(inner, padded_hidden_));
  qkv_.stride = Stride(qkv);
  up_.stride = Stride(up);

  const std::pair<Rows*, size_t> matrices[] = {
      {&x_, rows + 1}, {&qkv_, rows}, {&context_, rows}, {&up_, std::min(rows, kFewRows)}, {&scratch_, team_.size()}};
  size_t floats = 0;
  for (const auto& [matrix, count] : matrices) floats += matrix->stride * count;
  workspace_.emplace(wide + narrow + sizeof(float) * floats);
  wide_ = workspace_->data();
  narrow_ = wide_ + wide;
  float* next = reinterpret_cast<float*>(narrow_ + narrow);
  for (const auto& [matrix, count] : matrices) matrix->data = std::exchange(next, next + matrix->stride * count);
}

}  // namespace model_modifier
