// A layer's parameters, packed for one kernel path.
#pragma once

#include <vector>

#include "encoder/stored_layer.h"
#include "kernels/memory.h"

namespace model_modifier {

struct NormWeights {
  std::vector<float> scale, shift;
  float longest_output;  // no row that comes out of the norm is longer
};

class Layer {
 public:
  Layer(const Kernels& kernels, const StoredLayer& stored);
  static Layer From(const Kernels& kernels, const Architecture& architecture, Precision precision,
                    const LayerSource& source);

  const Dense& dense(Part part) const { return dense_[part]; }
  const NormWeights& norm(size_t index) const { return norms_[index]; }
  // No input of that length gives this head a longer key.
  float LongestKey(size_t head, float input_length) const {
    return key_kernel_norms_[head] * input_length + key_bias_norms_[head];
  }

 private:
  Memory memory_;
  std::vector<Dense> dense_;
  NormWeights norms_[2];
  std::vector<float> key_kernel_norms_, key_bias_norms_;
};

// The Euclidean norm.
float Length(const float* values, size_t count);

}  // namespace model_modifier
