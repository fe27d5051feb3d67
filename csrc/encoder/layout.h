// How the rows of several sequences are packed into one matrix.
#pragma once

#include <vector>

#include "encoder/batch.h"

namespace model_modifier {

// Successive rows of one sequence.
struct Segment {
  size_t plan, first, count;
};

struct Layout {
  std::vector<Segment> segments;
  // By row:
  std::vector<int32_t> positions;
  std::vector<size_t> tokens;  // the row's index in the batch's input and output
  std::vector<float> dropped_offsets;

  size_t rows() const { return positions.size(); }

  // Adds one segment for each plan, with the positions in its member `which`.
  void Append(const std::vector<SequencePlan>& plans, std::vector<int32_t> SequencePlan::* which, size_t length) {
    for (size_t p = 0; p < plans.size(); ++p) {
      const SequencePlan& plan = plans[p];
      segments.push_back({p, rows(), (plan.*which).size()});
      for (const int32_t position : plan.*which) {
        positions.push_back(position);
        tokens.push_back(plan.sequence * length + position);
        dropped_offsets.push_back(plan.dropped_offsets.empty() ? 0 : plan.dropped_offsets[position]);
      }
    }
  }
};

}  // namespace model_modifier
