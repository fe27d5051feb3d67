// A layer's parameters, packed for one kernel path.
#pragma once

#include <vector>

#include "encoder/parameters.h"
#include "kernels/dense.h"
#include "kernels/memory.h"

namespace model_modifier {

class Layer {
 public:
  // `stored` are the bytes of a StoredLayer, which are checked, and not needed afterwards.
  Layer(const Kernels& kernels, const LayerDescription& layer, std::span<const std::byte> stored);

  const Dense& dense(Part part) const { return dense_[part]; }
  const NormWeights& norm(size_t index) const { return norms_[index]; }
  // Upper bound on the L2 norm of a key head's key, given that of the row that it is projected from.
  float KeyBound(size_t head, float input_bound) const {
    return key_kernel_norms_[head] * input_bound + key_bias_norms_[head];
  }
  Rows RelativeTableOf(RelativeTable table, size_t head) const {
    const Relative& own = relative_[table];
    return {const_cast<float*>(own.values.data()) + head * own.rows * own.size, own.size};
  }
  // Upper bound on the L2 norm of a row of that, in any head.
  float RelativeBound(RelativeTable table) const { return relative_[table].bound; }

 private:
  struct Relative {
    std::vector<float> values;
    size_t rows, size;
    float bound;
  };

  std::optional<Memory> memory_;
  std::vector<Dense> dense_;
  std::vector<NormWeights> norms_;
  std::vector<float> key_kernel_norms_, key_bias_norms_;
  Relative relative_[kRelativeTableCount];
};

}  // namespace model_modifier
