// How the rows of several sequences are packed into one matrix.
#pragma once

#include <vector>

#include "encoder/plan.h"

namespace model_modifier {

// Successive rows of one sequence.
struct Segment {
  size_t plan, first, count;
};

struct Layout {
  std::vector<Segment> segments;
  // By row:
  std::vector<int32_t> positions, plans;
  std::vector<size_t> tokens;  // sequence · length + position

  size_t rows() const { return positions.size(); }

  // Adds one segment for each plan, with the positions in its member `which`.
  void Append(const std::vector<SequencePlan>& chunk, std::vector<int32_t> SequencePlan::* which, size_t length) {
    for (size_t index = 0; index < chunk.size(); ++index) {
      const std::vector<int32_t>& own = chunk[index].*which;
      segments.push_back({.plan = index, .first = rows(), .count = own.size()});
      positions.insert(positions.end(), own.begin(), own.end());
      plans.resize(rows(), static_cast<int32_t>(index));
      for (const int32_t position : own) tokens.push_back(chunk[index].sequence * length + position);
    }
  }
};

}  // namespace model_modifier
