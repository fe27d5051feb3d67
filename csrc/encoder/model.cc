#include "encoder/model.h"

#include <algorithm>

#include "encoder/head.h"
#include "encoder/pass.h"
#include "encoder/table.h"

namespace model_modifier {
namespace {

// The kernels index a head's part of a mask with 32 bits.
constexpr size_t kLongestSequence = 32768;

// A large batch is computed in chunks of about this many rows, which bounds working memory and keeps it in cache.
size_t ChunkRows(const Team& team) { return std::max<size_t>(1024, 128 * team.share()); }
// A chunk also ends once its sequences have this many floats of masks between them.
constexpr size_t kChunkMaskFloats = size_t{8} << 20;
constexpr size_t kPlannedAtOnce = 256;

Inputs SizeInputs(const Description& description, Tensors tensors, std::span<const TableView> tables) {
  description.CheckInputCount(tensors.size());
  if (description.lookups.empty()) {
    const TensorView& hidden = tensors[description.sizing_input.input];
    Require(hidden.type == DataType::kFloat32, "the input is ", hidden.type, ", but must be float32");
    Require(hidden.shape.rank == 3 && hidden.shape.sizes[2] == description.hidden, "the input has shape ", hidden.shape,
            ", but must be [batch,length,", description.hidden, "]");
  }
  Inputs inputs{.tensors = tensors, .tables = tables, .batch = 0, .length = 0};
  inputs.batch = inputs.SizeAlong(description.sizing_input, kBatch);
  inputs.length = inputs.SizeAlong(description.sizing_input, kToken);
  Require(inputs.length <= kLongestSequence, "the input has length ", inputs.length, ", past the limit of ",
          kLongestSequence);
  Require(description.max_seq_len == 0 || inputs.length <= description.max_seq_len, "the input has length ",
          inputs.length, ", but max_seq_len is ", description.max_seq_len,
          "; truncate it, or raise that with configure_bert_op");
  return inputs;
}

void RunChecks(const Description& description, const Inputs& inputs) {
  Evaluator evaluator(inputs);
  for (const CheckDescription& check : description.checks) {
    inputs.Check(check.holds);
    const size_t sequences = inputs.Varies(check.holds, kBatch) ? inputs.batch : std::min<size_t>(inputs.batch, 1);
    for (size_t sequence = 0; inputs.length > 0 && sequence < sequences; ++sequence) {
      Require(std::ranges::count(evaluator.Row(check.holds, sequence), 0) == 0, check.message);
    }
  }
}

}  // namespace

void Model::Run(Tensors tensors, Tensors weights, const Allocate& allocate, Team& team,
                ChannelStatistics* statistics) const {
  std::vector<TableView> tables;
  for (const TableDescription& table : description().tables) tables.push_back(ViewOfTable(table, weights));
  const Inputs inputs = SizeInputs(description(), tensors, tables);
  RunChecks(description(), inputs);
  const Call call{.model = *this, .description = description(), .inputs = inputs, .weights = weights, .team = team};
  const Embeddings embeddings(call);
  const Positions positions(call);
  const Planner planner(call);
  const Head head(call, allocate);
  if (!head.has_output()) return;

  std::vector<SequencePlan> chunk;
  const auto try_chunk = [&] {
    Pass pass(call, embeddings, positions, chunk, statistics);
    if (!pass.Run()) return false;
    head.Run(chunk, pass.layout(), pass.output());
    return true;
  };
  size_t rows = 0;
  const auto run_chunk = [&] {
    if (!try_chunk()) {
      for (SequencePlan& plan : chunk) plan.KeepAllKeys(inputs.length);
      try_chunk();
    }
    chunk.clear();
    rows = 0;
  };
  const size_t most_sequences = std::max<size_t>(kChunkMaskFloats / (planner.mask_floats() + 1), 1);
  const size_t planned_at_once = std::min(kPlannedAtOnce, most_sequences);
  for (size_t first = 0; first < inputs.batch; first += planned_at_once) {
    std::vector<SequencePlan> plans(std::min(planned_at_once, inputs.batch - first));
    team.ForEach(plans.size(), [&](size_t i, size_t) { plans[i] = planner.Plan(first + i); });
    for (SequencePlan& plan : plans) {
      if (!chunk.empty() && (rows + plan.rows() > ChunkRows(team) || chunk.size() == most_sequences)) run_chunk();
      rows += std::max<size_t>(plan.rows(), 1);
      chunk.push_back(std::move(plan));
    }
  }
  if (!chunk.empty()) run_chunk();
}

}  // namespace model_modifier
