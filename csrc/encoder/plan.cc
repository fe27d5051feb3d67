#include "encoder/plan.h"

#include <algorithm>
#include <numeric>

namespace model_modifier {
namespace {

// A graph may broadcast one sequence, or one position, against several row masks. Then all of it counts as read.
bool IsWiderThanTheCall(const Inputs& inputs, const Formula& mask) {
  if (mask.kind == Formula::kInput) {
    return (inputs.batch == 1 && inputs.SizeAlong(mask, kBatch) != 1) ||
           (inputs.length == 1 && inputs.SizeAlong(mask, kToken) != 1);
  }
  return std::ranges::any_of(mask.operands,
                             [&](const Formula& operand) { return IsWiderThanTheCall(inputs, operand); });
}

}  // namespace

void SequencePlan::KeepAllKeys(size_t length) {
  if (read.empty()) return;
  keys.resize(length);
  std::iota(keys.begin(), keys.end(), 0);
  others.clear();
  dropped = {};
}

size_t PooledPosition(const StepDescription& step, size_t sequence, size_t length, Evaluator& evaluator) {
  const double position = step.pooling == StepDescription::kFirst ? 0
                          : step.position                         ? evaluator.Value(*step.position, sequence)
                                                                  : static_cast<double>(length) - 1;
  Require(position > -1 && position < length, "the pooled position ", position, " of sequence ", sequence,
          " is not in [0, ", length, ")");
  return static_cast<size_t>(position);
}

Planner::Planner(const Call& call)
    : call_(call),
      masks_(call),
      masked_gap_(MaskedGap(call.description)),
      all_rows_are_read_(!call.description.rows_are_known && !call.description.skip_padding) {
  for (const Formula& factor : call.description.row_factors) call.inputs.Check(factor);
  for (const Formula& mask : call.description.row_masks) {
    if (IsWiderThanTheCall(call.inputs, mask)) {
      all_rows_are_read_ = true;
    } else {
      call.inputs.Check(mask);
    }
  }
}

Flags Planner::ReadRows(const SequencePlan& plan, Evaluator& evaluator) const {
  const Description& description = call_.description;
  const size_t length = call_.inputs.length, sequence = plan.sequence;
  if (all_rows_are_read_) return Flags(length, true);
  Flags read = description.rows_are_known ? Flags(length) : UnmaskedKeys(plan.outlines, length);
  read[0] |= description.first_row_is_read;
  for (const Formula& mask : description.row_masks) {
    const std::span<const double> values = evaluator.Row(mask, sequence);
    for (size_t i = 0; i < length; ++i) read[i] |= values[i] != 0;
  }
  for (const StepDescription& step : description.head) {
    if (step.pools_last()) read[PooledPosition(step, sequence, length, evaluator)] = true;
  }
  return read;
}

SequencePlan Planner::Plan(size_t sequence) const {
  const size_t length = call_.inputs.length;
  SequencePlan plan{};
  plan.sequence = sequence;
  if (length == 0) return plan;
  Evaluator evaluator(call_.inputs);
  plan.masks = masks_.Of(sequence, evaluator);
  for (const MaskSet& set : plan.masks.sets) plan.outlines.push_back(OutlineOf(set, length));
  for (const Formula& factor : call_.description.row_factors) {
    const std::span<const double> values = evaluator.Row(factor, sequence);
    plan.row_factors.emplace_back(values.begin(), values.end());
  }
  const Flags read = ReadRows(plan, evaluator);
  if (std::ranges::count(read, 0) == std::ssize(read)) return plan;

  plan.dropped = DropMaskedKeys(plan.outlines, masked_gap_, read);
  plan.read.reserve(length), plan.keys.reserve(length);
  auto dropped = plan.dropped.positions.begin();
  for (int32_t position = 0; position < std::ssize(read); ++position) {
    const bool is_key = dropped == plan.dropped.positions.end() || *dropped != position;
    if (!is_key) ++dropped;
    if (read[position]) plan.read.push_back(position);
    if (is_key || read[position]) (is_key ? plan.keys : plan.others).push_back(position);
  }
  return plan;
}

}  // namespace model_modifier
