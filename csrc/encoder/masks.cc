#include "encoder/masks.h"

#include <algorithm>
#include <cstring>

namespace model_modifier {
namespace {

// Exporters often repeat one row for all queries, and a mask that varies by query costs a gather for each score.
bool IsSameForAllQueries(const Mask& mask, size_t heads, size_t length) {
  for (size_t head = 0; head < (mask.head_stride ? heads : 1); ++head) {
    const float* rows = mask.data + head * mask.head_stride;
    if (std::memcmp(rows, rows + mask.query_stride, (length - 1) * mask.query_stride * sizeof(float))) return false;
  }
  return true;
}

}  // namespace

Masks::Masks(const Call& call) : call_(call), shared_(call.description.masks.size()), storage_(shared_.size()) {
  Evaluator evaluator(call.inputs);
  for (size_t i = 0; i < shared_.size(); ++i) {
    const MaskDescription& mask = call.description.masks[i];
    call.inputs.Check(mask.formula, mask.heads);
    if (call.inputs.batch == 0 || call.inputs.length == 0) continue;
    if (!call.inputs.Varies(mask.formula, kBatch)) {
      shared_[i] = Evaluate(mask, 0, evaluator, storage_[i]);
    } else if (!IsReadInPlace(mask.formula)) {
      const auto [heads, queries, keys] = ShapeOf(mask);
      floats_per_sequence_ += heads * queries * keys;
    }
  }
}

// Its axes must lie in the kernels' order.
bool Masks::IsReadInPlace(const Formula& formula) const {
  if (formula.kind != Formula::kInput || call_.inputs.tensors[formula.input].type != DataType::kFloat32) return false;
  const ByAxis strides = call_.inputs.StridesOf(formula);
  return strides[kToken] <= 1 &&
         (strides[kQuery] == 0 || strides[kQuery] == (strides[kToken] ? call_.inputs.length : 1));
}

Extents Masks::ShapeOf(const MaskDescription& mask) const {
  const Inputs& inputs = call_.inputs;
  const auto size = [&](Axis axis, size_t full) { return inputs.Varies(mask.formula, axis) ? full : 1; };
  return {size(kHead, mask.heads), size(kQuery, inputs.length),
          mask.formula.MentionsDistance() ? 2 * inputs.length - 1 : size(kToken, inputs.length)};
}

Mask Masks::Evaluate(const MaskDescription& described, size_t sequence, Evaluator& evaluator,
                     std::vector<float>& storage) const {
  const Inputs& inputs = call_.inputs;
  const Formula& formula = described.formula;
  const float* data;
  ByAxis strides;
  if (IsReadInPlace(formula)) {
    strides = inputs.StridesOf(formula);
    data = inputs.tensors[formula.input].floats() + sequence * strides[kBatch];
  } else {
    const auto [heads, queries, keys] = ShapeOf(described);
    storage.resize(heads * queries * keys);
    for (size_t row = 0; row < heads * queries; ++row) {
      std::copy_n(evaluator.Row(formula, sequence, row / queries, row % queries).begin(), keys, &storage[row * keys]);
    }
    strides = {0, heads > 1 ? queries * keys : 0, queries > 1 ? keys : 0, keys > 1};
    data = storage.data();
  }
  Mask mask{.kind = described.kind,
            .value = described.value,
            .data = data,
            .head_stride = strides[kHead],
            .query_stride = static_cast<ptrdiff_t>(strides[kQuery]),
            .key_stride = strides[kToken],
            .window = described.window,
            .outside = described.outside};
  for (int32_t* side : {&mask.window.before, &mask.window.after}) {
    if (static_cast<size_t>(*side) + 1 >= inputs.length) *side = Window::kOpen;
  }
  if (formula.MentionsDistance()) {
    mask.data += inputs.length - 1;
    mask.query_stride = -1;
  } else if (IsSameForAllQueries(mask, described.heads, inputs.length)) {
    mask.query_stride = 0;
  }
  return mask;
}

SequenceMasks Masks::Of(size_t sequence, Evaluator& evaluator) const {
  const Description& description = call_.description;
  SequenceMasks own{.sets = {}, .storage = std::vector<std::vector<float>>(shared_.size())};
  std::vector<std::optional<Mask>> masks = shared_;
  for (const std::vector<size_t>& indices : description.mask_sets) {
    MaskSet& set = own.sets.emplace_back();
    for (const size_t i : indices) {
      if (!masks[i]) masks[i] = Evaluate(description.masks[i], sequence, evaluator, own.storage[i]);
      set.masks.push_back(*masks[i]);
      if (masks[i]->head_stride && masks[i]->kind != MaskKind::kGate) set.heads = description.masks[i].heads;
    }
  }
  return own;
}

}  // namespace model_modifier
