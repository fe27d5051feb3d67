// What layers and steps have in common: reading views, and norms.
#pragma once

#include <vector>

#include "description/description.h"

namespace model_modifier {

// out[i·s₀ + j·s₁ + k·s₂] = view(i, j, k), or `absent` if the parameter is.
void CopyView(const View& view, Tensors weights, float* out, Extents out_strides, float absent = 0);

float L2Norm(const float* values, size_t count);

// A norm's parameters. They are stored as float [groups, 2, padded size]: the scale with its offset, then the shift.
class NormWeights {
 public:
  static size_t StoredFloats(const NormDescription& norm) { return norm.groups * 2 * Padded(norm.size); }
  static void Store(const NormDescription& norm, Tensors weights, float* stored);

  NormWeights(const NormDescription& norm, const float* stored);

  // The rows hold one group. They are padded with zeros, and may be the same.
  void Apply(const Kernels& kernels, const NormDescription& norm, const float* in, float* out, size_t group = 0) const {
    const float* scale = &values_[group * 2 * Padded(norm.size)];
    kernels.normalize({.scale = scale,
                       .shift = scale + Padded(norm.size),
                       .size = norm.size,
                       .epsilon = norm.epsilon,
                       .centred = norm.centred},
                      in, out);
  }
  // Upper bound on the L2 norm of a group's output.
  float output_bound() const { return output_bound_; }

 private:
  std::vector<float> values_;
  float output_bound_ = 0;
};

}  // namespace model_modifier
