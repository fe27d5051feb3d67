// Attention masks, from their formulas to what the kernels read.
#pragma once

#include "encoder/call.h"

namespace model_modifier {

struct MaskSet {
  std::vector<Mask> masks;
  size_t heads = 1;  // 1 if the scores of all heads are masked alike
};

// One sequence's masks.
struct SequenceMasks {
  std::vector<MaskSet> sets;                // as in Description::mask_sets
  std::vector<std::vector<float>> storage;  // of those that were evaluated for this sequence alone
};

class Masks {
 public:
  // Evaluates the masks that all sequences share.
  explicit Masks(const Call& call);

  // It lasts no longer than this object.
  SequenceMasks Of(size_t sequence, Evaluator& evaluator) const;
  // How many floats that allocates, at most.
  size_t floats_per_sequence() const { return floats_per_sequence_; }

 private:
  Mask Evaluate(const MaskDescription& mask, size_t sequence, Evaluator& evaluator, std::vector<float>& storage) const;
  // How many heads, queries and keys or distances a mask is evaluated for.
  Extents ShapeOf(const MaskDescription& mask) const;
  bool IsReadInPlace(const Formula& formula) const;

  const Call& call_;
  std::vector<std::optional<Mask>> shared_;
  std::vector<std::vector<float>> storage_;
  size_t floats_per_sequence_ = 0;
};

}  // namespace model_modifier
