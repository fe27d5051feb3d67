// From the op's weight inputs to packed layers.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "encoder/encoder.h"
#include "op/settings.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace model_modifier {

// The current value of each weight, for an op that is placed on the CPU.
std::vector<tensorflow::Tensor> ReadHostWeights(tensorflow::OpKernelContext* context, const Settings& settings);

// Where a layer's parameters lie in `weights`.
LayerSource SourceOf(const Settings& settings, const std::vector<tensorflow::Tensor>& weights, size_t layer);

// Keeps one node's encoder in step with its weights.
//
// It holds on to the tensors that it packed. TensorFlow never changes a buffer that someone else holds, but gives an
// assigned variable a new one, so equal buffers mean equal values. Where a buffer differs, the contents are hashed,
// and all nodes in the process share the layers that have equal hashes.
class EncoderCache {
 public:
  std::shared_ptr<const Encoder> Get(tensorflow::OpKernelContext* context, const Settings& settings, Team& team);

 private:
  struct Snapshot;
  std::mutex mutex_;
  std::shared_ptr<const Snapshot> snapshot_;
};

}  // namespace model_modifier
