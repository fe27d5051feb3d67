// The arguments of one call, and which of its rows have to be computed.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace model_modifier {

struct BatchMask {
  Mask first;  // of sequence 0
  size_t sequence_stride;
};

struct RowMask {
  const float* data;
  size_t sequence_stride, position_stride;
};

struct Batch {
  const float* input;  // [sequences, length, hidden], like the output
  float* output;
  size_t sequences, length;
  std::vector<BatchMask> masks;
  // Which rows are read: see "Rows" in docs/op.md.
  std::vector<RowMask> row_masks;
  bool first_row_only, skip_padding;
};

struct SequencePlan {
  size_t sequence;
  std::vector<Mask> masks;
  // Ascending positions. Keys are attended to; others are only read.
  std::vector<int32_t> keys, others, read;
  // By position, the most that the masks add to the score of a key that this query ignores. Empty if all are keys.
  std::vector<float> dropped_offsets;
  float longest_dropped_input = 0;

  size_t rows() const { return keys.size() + others.size(); }
};

// Finds the rows that are read, those that they attend to, and so on. A key is left out when the masks put it so far
// below another that no plausible score makes up for it; the attention kernel then verifies that none could have.
SequencePlan PlanSequence(const Batch& batch, size_t sequence, size_t heads, size_t hidden, bool may_drop_keys);

}  // namespace model_modifier
