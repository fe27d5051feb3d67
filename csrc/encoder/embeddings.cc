#include "encoder/embeddings.h"

#include <algorithm>

#include "encoder/table.h"
#include "encoder/tiling.h"
#include "encoder/workspace.h"

namespace model_modifier {

Embeddings::Embeddings(const Call& call) : call_(call), width_(call.description.hidden) {
  Evaluator evaluator(call.inputs);
  for (const LookupDescription& lookup : call.description.lookups) indices_.push_back(IndicesOf(lookup, evaluator));
  for (const StepDescription& step : call.description.embedding_steps) width_ = std::max(width_, step.in.width);
  if (const std::optional<Formula>& factor = call.description.embedding_factor) {
    call.inputs.Check(*factor);
    for (size_t sequence = 0; sequence < call.inputs.batch; ++sequence) {
      const std::span<const double> values = evaluator.Row(*factor, sequence);
      factors_.insert(factors_.end(), values.begin(), values.end());
    }
  }
}

Embeddings::Indices Embeddings::IndicesOf(const LookupDescription& lookup, Evaluator& evaluator) const {
  const Inputs& inputs = call_.inputs;
  inputs.Check(lookup.index);
  const size_t limit = call_.description.tables[lookup.table].rows;
  const size_t sequences = inputs.Varies(lookup.index, kBatch) ? inputs.batch : std::min<size_t>(inputs.batch, 1);
  Indices indices{std::vector<int32_t>(sequences * inputs.length)};
  for (size_t token = 0; token < indices.rows.size();) {
    for (const double index : evaluator.Row(lookup.index, token / inputs.length)) {
      const bool in_range = index > -1 && index < limit;
      if (!in_range && !lookup.zero_if_out_of_range) {
        Refuse("indices[", lookup.index.Mentions(kBatch) ? Join(token / inputs.length, ",") : "", token % inputs.length,
               "] = ", index, " is not in [0, ", limit, ")");
      }
      indices.rows[token++] = in_range ? static_cast<int32_t>(index) : kNoRow;
    }
  }
  return indices;
}

void Embeddings::SumLookups(std::span<const size_t> tokens, Rows out) const {
  const Description& description = call_.description;
  const size_t size = description.tables[description.lookups[0].table].size, stride = Stride(size + RowScratch(size));
  const Workspace workspace(sizeof(float) * stride * call_.team.size());
  const Rows scratch{reinterpret_cast<float*>(workspace.data()), stride};
  ForEachRow(call_.team, tokens.size(), [&](size_t row, size_t worker) {
    float *sum = out[row], *values = scratch[worker];
    std::fill_n(sum, Padded(size), 0.0f);
    for (size_t i = 0; i < indices_.size(); ++i) {
      const LookupDescription& lookup = description.lookups[i];
      const int32_t index = indices_[i].At(tokens[row]);
      if (index == kNoRow) continue;
      ReadTableRow(description.tables[lookup.table], call_.weights, index, values + size, values);
      const float factor = lookup.factor;
      for (size_t c = 0; c < size; ++c) sum[c] += values[c] * factor;
    }
  });
}

void Embeddings::Read(std::span<const size_t> tokens, Rows out) const {
  const Description& description = call_.description;
  if (description.lookups.empty()) {
    const float* input = call_.inputs.tensors[description.sizing_input.input].floats();
    const size_t hidden = description.hidden;
    return ForEachRow(call_.team, tokens.size(), [&](size_t row, size_t) {
      std::fill(std::copy_n(input + tokens[row] * hidden, hidden, out[row]), out[row] + Padded(hidden), 0.0f);
    });
  }
  SumLookups(tokens, out);
  for (size_t i = 0; i < description.embedding_steps.size(); ++i) {
    ApplyStep(call_.model.kernels(), description.embedding_steps[i], call_.model.packed().embedding_steps[i].get(), out,
              tokens.size(), out, call_.team);
  }
  if (factors_.empty()) return;
  ForEachRow(call_.team, tokens.size(), [&](size_t row, size_t) {
    for (float& value : std::span(out[row], description.hidden)) value *= factors_[tokens[row]];
  });
}

const NormWeights* Embeddings::final_norm() const {
  const auto& steps = call_.model.packed().embedding_steps;
  return factors_.empty() && !steps.empty() && steps.back() && steps.back()->norm ? &*steps.back()->norm : nullptr;
}

}  // namespace model_modifier
