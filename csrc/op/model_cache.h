// From the op's weight inputs to a packed model.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "encoder/model.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace model_modifier {

TensorView ViewOf(const tensorflow::Tensor& tensor);

// The weights of one call.
struct Weights {
  // Reads the op's last list of inputs, and checks it against the description.
  Weights(tensorflow::OpKernelContext* context, const Description& description);

  std::vector<TensorView> views;
  std::vector<const tensorflow::Tensor*> tensors;
  std::vector<char> on_device;            // the op computes on the host wherever it is placed
  std::vector<tensorflow::Tensor> owned;  // values of handles, and copies on the host
};

// Keeps one node's model in step with its weights.
//
// It holds on to the buffers that it packed. TensorFlow never changes a buffer that someone else holds, but gives an
// assigned variable a new one, so equal buffers mean equal values. Where a buffer differs, the contents are hashed.
//
// A node that is no longer called, as in an old trace, must not keep old weights alive. So a node that meets new
// buffers makes all others let go of the buffers that only caches still hold. Their packed model goes too, but only
// after some more packings in which it was not used: weights that are computed anew in each call look just as
// abandoned.
class ModelCache {
 public:
  explicit ModelCache(std::shared_ptr<const Description> description);
  ~ModelCache();

  // Also points the views of `weights` to the host.
  std::shared_ptr<const Model> Get(tensorflow::OpKernelContext* context, Weights& weights, Team& team);

 private:
  struct Seen {
    std::shared_ptr<tensorflow::TensorBuffer> buffer;  // null if it cannot be trusted to stay the same
    const void* data = nullptr;
    std::optional<tensorflow::Tensor> host_copy;
  };

  void Update(tensorflow::OpKernelContext* context, const std::vector<size_t>& changed, Weights& weights, Team& team);
  void ReleaseOthers();
  void ReleaseAbandoned();

  const std::shared_ptr<const Description> description_;
  std::mutex mutex_;
  std::vector<Seen> seen_;
  Hashes hashes_;
  std::shared_ptr<const Model> model_;
  // In packings by any node: when this one was last called, and how many it may sit out with abandoned weights.
  size_t last_called_ = 0, patience_ = 1;
};

}  // namespace model_modifier
