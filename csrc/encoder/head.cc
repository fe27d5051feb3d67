#include "encoder/head.h"

#include <algorithm>
#include <cmath>

#include "encoder/tiling.h"
#include "encoder/workspace.h"

namespace model_modifier {

Head::Head(const Call& call, const Model::Allocate& allocate) : call_(call) {
  for (const StepDescription& step : call.description.head) {
    pools_ |= step.kind == StepDescription::kPool;
    for (const std::optional<Formula>* formula : {&step.position, &step.token_weight, &step.divisor}) {
      if (*formula) call.inputs.Check(**formula);
    }
  }
  for (const size_t value : call.description.outputs) {
    const auto [width, pooled] = call.description.ShapeOf(value);
    Shape shape;
    shape.Append(call.inputs.batch);
    if (!pooled) shape.Append(call.inputs.length);
    shape.Append(width);
    outputs_.push_back(allocate(outputs_.size(), shape));
    has_output_ |= shape.elements() > 0;
  }
}

void Head::Run(const std::vector<SequencePlan>& plans, const Layout& layout, Rows hidden) const {
  const Description& description = call_.description;
  // One row of zeros, after the others, stands for all those that were not computed.
  const size_t unread = layout.rows();
  const size_t token_rows = unread + (pools_ && unread < plans.size() * call_.inputs.length);
  std::fill_n(hidden[unread], Padded(description.hidden), 0.0f);
  const auto rows_of = [&](ValueShape shape) { return shape.pooled ? plans.size() : token_rows; };

  size_t floats = 0;
  for (const StepDescription& step : description.head) floats += rows_of(step.out) * Stride(step.out.width);
  const Workspace workspace(sizeof(float) * floats);
  float* next = reinterpret_cast<float*>(workspace.data());
  std::vector<Rows> values = {hidden};
  for (size_t i = 0; i < description.head.size(); ++i) {
    const StepDescription& step = description.head[i];
    const Rows in = values[step.from], out{next, Stride(step.out.width)};
    if (step.kind == StepDescription::kPool) {
      call_.team.ForEach(plans.size(), [&](size_t plan, size_t) {
        Pool(step, plans[plan], in.From(layout.segments[plan].first, 0), in[unread], out[plan]);
      });
    } else {
      ApplyStep(call_.model.kernels(), step, call_.model.packed().head[i].get(), in, rows_of(step.in), out, call_.team);
    }
    values.push_back(out);
    next = out[rows_of(step.out)];
  }
  for (size_t i = 0; i < outputs_.size(); ++i) Write(i, plans, layout, values[description.outputs[i]]);
}

// Tokens are taken in order and those of weight 0 are passed over, so padding changes no bit.
void Head::Pool(const StepDescription& step, const SequencePlan& plan, Rows read, const float* unread,
                float* out) const {
  const size_t width = step.in.width, length = call_.inputs.length;
  const auto row_at = [&](size_t position) {
    const auto found = std::ranges::lower_bound(plan.read, static_cast<int32_t>(position));
    return found != plan.read.end() && *found == static_cast<int32_t>(position) ? read[found - plan.read.begin()]
                                                                                : unread;
  };
  Evaluator evaluator(call_.inputs);
  std::fill(out + width, out + Padded(width), 0.0f);
  if (step.pooling == StepDescription::kFirst || step.pooling == StepDescription::kLast) {
    std::copy_n(row_at(PooledPosition(step, plan.sequence, length, evaluator)), width, out);
    return;
  }
  const float divisor = step.divisor ? static_cast<float>(evaluator.Value(*step.divisor, plan.sequence)) : 1;
  const double* weights = step.token_weight ? evaluator.Row(*step.token_weight, plan.sequence).data() : nullptr;
  if (step.pooling == StepDescription::kSum) {
    std::vector<double> sums(width);
    for (size_t position = 0; position < length; ++position) {
      const double weight = weights ? static_cast<float>(weights[position]) : 1;
      const float* row = row_at(position);
      for (size_t c = 0; weight != 0 && c < width; ++c) sums[c] += weight * row[c];
    }
    std::ranges::transform(sums, out, [=](double sum) { return static_cast<float>(sum) / divisor; });
    return;
  }
  std::fill_n(out, width, weights && std::count(weights, weights + length, 0) ? step.fill : -INFINITY);
  for (size_t position = 0; position < length; ++position) {
    if (weights && weights[position] == 0) continue;
    std::transform(out, out + width, row_at(position), out,
                   [](float most, float value) { return value > most || value != value ? value : most; });
  }
}

void Head::Write(size_t output, const std::vector<SequencePlan>& plans, const Layout& layout, Rows value) const {
  const ValueShape shape = call_.description.ShapeOf(call_.description.outputs[output]);
  const Rows out{outputs_[output], shape.width};
  if (shape.pooled) {
    for (size_t plan = 0; plan < plans.size(); ++plan) std::copy_n(value[plan], shape.width, out[plans[plan].sequence]);
    return;
  }
  // The plans are of successive sequences.
  const size_t length = call_.inputs.length, first = plans.front().sequence * length;
  ForEachRow(call_.team, plans.size() * length, [&](size_t row, size_t) {
    const auto found = std::ranges::lower_bound(layout.tokens, first + row);
    if (found != layout.tokens.end() && *found == first + row) {
      std::copy_n(value[found - layout.tokens.begin()], shape.width, out[first + row]);
    } else {
      std::fill_n(out[first + row], shape.width, 0.0f);
    }
  });
}

}  // namespace model_modifier
