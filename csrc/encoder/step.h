// The steps of the embeddings and of the head that take each row by itself.
#pragma once

#include "encoder/parameters.h"
#include "encoder/team.h"
#include "kernels/dense.h"
#include "kernels/memory.h"

namespace model_modifier {

// A norm is stored as NormWeights and a dense step as a StoredDense. No other step has parameters.
size_t StoredStepBytes(const StepDescription& step);
void StoreStep(const StepDescription& step, Tensors weights, std::byte* zeroed);

// A step's parameters, packed for one kernel path.
struct StepWeights {
  StepWeights(const Kernels& kernels, const StepDescription& step, std::span<const std::byte> stored);

  std::optional<NormWeights> norm;
  std::optional<Dense> dense;
};

// Rows are padded with zeros, before and after. `in` and `out` may be the same. `weights` is null if the step has none.
void ApplyStep(const Kernels& kernels, const StepDescription& step, const StepWeights* weights, Rows in, size_t rows,
               Rows out, Team& team);

}  // namespace model_modifier
