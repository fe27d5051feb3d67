// What layers and steps have in common: reading views, and norms.
#pragma once

#include <vector>

#include "description/description.h"

namespace model_modifier {

// out[i·s₀ + j·s₁ + k·s₂] = view(i, j, k), or `absent` if the parameter is.
void CopyView(const View& view, Tensors weights, float* out, Extents out_strides, float absent = 0);

float L2Norm(const float* values, size_t count);

// A layer norm's parameters. They are stored as float [2, padded size]: the scale, then the shift.
class NormWeights {
 public:
  static size_t StoredFloats(size_t size) { return 2 * Padded(size); }
  static void Store(const NormDescription& norm, size_t size, Tensors weights, float* stored);

  NormWeights(const float* stored, size_t size);

  // The rows are padded with zeros, and may be the same.
  void Apply(const Kernels& kernels, float epsilon, const float* in, float* out) const {
    kernels.normalize(
        {.scale = values_.data(), .shift = values_.data() + Padded(size_), .size = size_, .epsilon = epsilon}, in, out);
  }
  // Upper bound on the L2 norm of an output row.
  float output_bound() const { return output_bound_; }

 private:
  size_t size_;
  std::vector<float> values_;
  float output_bound_;
};

}  // namespace model_modifier
