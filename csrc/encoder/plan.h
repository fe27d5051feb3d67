// Which rows of a sequence have to be computed: those that are read, and those that they attend to.
#pragma once

#include "encoder/masked_keys.h"

namespace model_modifier {

struct SequencePlan {
  size_t sequence;
  SequenceMasks masks;
  std::vector<MaskOutline> outlines;            // by mask set
  std::vector<std::vector<float>> row_factors;  // as in Description::row_factors, by position
  // Ascending positions. Keys are attended to; others are only read.
  std::vector<int32_t> keys, others, read;
  DroppedKeys dropped;

  size_t rows() const { return keys.size() + others.size(); }
  void KeepAllKeys(size_t length);
};

class Planner {
 public:
  explicit Planner(const Call& call);

  // Any thread may call this. The plan lasts no longer than the planner.
  SequencePlan Plan(size_t sequence) const;
  // How much a plan holds of masks, at most.
  size_t mask_floats() const { return masks_.floats_per_sequence(); }

 private:
  Flags ReadRows(const SequencePlan& plan, Evaluator& evaluator) const;

  const Call& call_;
  Masks masks_;
  float masked_gap_;
  bool all_rows_are_read_;
};

// The position that a `first` or `last` pooling takes. Throws if the sequence has none such.
size_t PooledPosition(const StepDescription& step, size_t sequence, size_t length, Evaluator& evaluator);

}  // namespace model_modifier
