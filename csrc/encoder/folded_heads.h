// The key and value projections of a last layer whose first row alone is read, moved from the tokens to that one query.
//
// With x a token's input and a 1 after it, a head's score is q·(x·K) = (q·Kᵀ)·x, and its context is
// Σ p·(x·V) = (Σ p·x)·V. So the heads become the queries of one wide attention, whose keys and values are the inputs.
#pragma once

#include "description/description.h"
#include "encoder/team.h"
#include "kernels/dense.h"

namespace model_modifier {

class FoldedHeads {
 public:
  static size_t Width(const LayerSizes& sizes) { return sizes.hidden + 1; }

  // `bytes` are a StoredLayer.
  FoldedHeads(const Kernels& kernels, const LayerDescription& layer, std::span<const std::byte> bytes);

  // In both, `wide` has a row for each head of each sequence, and the other matrix a row for each sequence.
  void ApplyKeys(Rows queries, size_t sequences, Rows wide, Team& team) const;
  void ApplyValues(Rows wide, size_t sequences, Rows context, Team& team) const;

 private:
  LayerSizes sizes_;
  std::vector<Dense> keys_, values_;  // Kᵀ and V, by key and value head
};

}  // namespace model_modifier
