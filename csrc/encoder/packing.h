// From a description and its weights to packed parameters, or to a compact model.
#pragma once

#include <memory>

#include "encoder/folded_heads.h"
#include "encoder/layer.h"
#include "encoder/step.h"

namespace model_modifier {

// By weight: the hash of one that a layer or a step is made from, and 0 for the others.
using Hashes = std::vector<uint64_t>;
Hashes HashWeights(const Description& description, Tensors weights, Team& team);

// Sixteen hex digits that stand for the sizes and values of the layers' weights.
std::string Fingerprint(const Description& description, const Hashes& hashes);

// Models in one process share the layers and steps whose parameters are equal.
struct PackedWeights {
  PackedWeights(const Kernels& kernels, const Description& description, Tensors weights, const Hashes& hashes,
                Team& team);

  std::vector<std::shared_ptr<const Layer>> layers;
  std::shared_ptr<const FoldedHeads> folded_heads;                        // of the last layer, if it folds them
  std::vector<std::shared_ptr<const StepWeights>> embedding_steps, head;  // null where a step has no parameters
};

struct CompactModel {
  std::string description;
  std::vector<Memory> weights;
};
CompactModel Compact(std::string_view json, Tensors weights, Team& team);

}  // namespace model_modifier
