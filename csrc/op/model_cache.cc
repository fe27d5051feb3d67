#include "op/model_cache.h"

#include <map>
#include <set>

#include "encoder/hash.h"
#include "kernels/dispatch.h"
#include "op/status.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/device.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace model_modifier {
namespace {

using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::TensorBuffer;

// What all caches share.
struct Process {
  std::mutex mutex;
  std::set<ModelCache*> caches;
  // Between them the caches have one reference to a buffer, so that its count tells whether anyone else has any.
  std::map<TensorBuffer*, std::weak_ptr<TensorBuffer>> held;
  std::atomic<size_t> packings{0};
};

Process& ThisProcess() {
  static Process& process = *new Process;  // never destroyed: other threads may be in a call while the process exits
  return process;
}

std::shared_ptr<TensorBuffer> Hold(TensorBuffer* buffer) {
  const std::lock_guard lock(ThisProcess().mutex);
  std::weak_ptr<TensorBuffer>& entry = ThisProcess().held[buffer];
  std::shared_ptr<TensorBuffer> held = entry.lock();
  if (held) return held;
  buffer->Ref();
  held.reset(buffer, [](TensorBuffer* released) { released->Unref(); });
  entry = held;
  return held;
}

// The allocation or the lent array that a tensor is all or part of. Null if the tensor is empty.
TensorBuffer* RootOf(const Tensor& tensor) {
  auto* buffer = const_cast<TensorBuffer*>(tensorflow::DMAHelper::buffer(&tensor));
  return buffer ? buffer->root_buffer() : nullptr;
}

bool IsOnAccelerator(OpKernelContext* context) { return context->device()->tensorflow_accelerator_device_info(); }

Tensor CopyToHost(OpKernelContext* context, const Tensor& tensor) {
  Tensor copy(tensor.dtype(), tensor.shape());
  Check(context->op_device_context()->CopyDeviceTensorToCPUSync(
      &tensor, "weights", static_cast<tensorflow::Device*>(context->device()), &copy));
  return copy;
}

Tensor ReadVariable(OpKernelContext* context, const Tensor& input, char& on_device) {
  Require(input.NumElements() == 1, "a weight's handle must be a scalar");
  const auto& handle = input.flat<tensorflow::ResourceHandle>()(0);
  tensorflow::core::RefCountPtr<tensorflow::Var> variable;
  const auto uninitialized = [&] {
    return StatusError{absl::FailedPreconditionError(absl::StrCat("variable ", handle.name(), " is not initialized"))};
  };
  const absl::Status found = tensorflow::LookupResource(context, handle, &variable);
  if (absl::IsNotFound(found)) throw uninitialized();
  Check(found);
  const tensorflow::tf_shared_lock lock(*variable->mu());
  if (!variable->is_initialized) throw uninitialized();
  const Tensor& value = *variable->tensor();
  if (!variable->copy_on_read_mode) return value;
  // Once a sparse op has touched a variable, sparse updates happen in place.
  return std::exchange(on_device, false) ? CopyToHost(context, value) : tensorflow::tensor::DeepCopy(value);
}

DataType TypeOf(const Tensor& tensor) {
  switch (tensor.dtype()) {
    case tensorflow::DT_FLOAT:
      return DataType::kFloat32;
    case tensorflow::DT_UINT8:
      return DataType::kUint8;
    case tensorflow::DT_INT32:
      return DataType::kInt32;
    case tensorflow::DT_INT64:
      return DataType::kInt64;
    case tensorflow::DT_BOOL:
      return DataType::kBool;
    default:
      Refuse("a weight is ", tensorflow::DataTypeString(tensor.dtype()), ", but must be float32 or uint8");
  }
}

}  // namespace

TensorView ViewOf(const Tensor& tensor) {
  TensorView view{.type = TypeOf(tensor), .shape = {}, .data = tensor.data()};
  for (int axis = 0; axis < tensor.dims(); ++axis) view.shape.Append(tensor.dim_size(axis));
  return view;
}

Weights::Weights(OpKernelContext* context, const Description& description) {
  tensorflow::OpInputList inputs;
  Check(context->input_list("weights", &inputs));
  on_device.assign(inputs.size(), IsOnAccelerator(context));
  views.reserve(inputs.size()), tensors.reserve(inputs.size());
  owned.reserve(2 * inputs.size());  // so that pointers into it last
  for (int i = 0; i < inputs.size(); ++i) {
    const bool is_handle = inputs[i].dtype() == tensorflow::DT_RESOURCE;
    tensors.push_back(is_handle ? &owned.emplace_back(ReadVariable(context, inputs[i], on_device[i])) : &inputs[i]);
    views.push_back(ViewOf(*tensors.back()));
  }
  description.CheckWeights(views);
}

ModelCache::ModelCache(std::shared_ptr<const Description> description)
    : description_(std::move(description)), seen_(description_->weights.size()) {
  const std::lock_guard lock(ThisProcess().mutex);
  ThisProcess().caches.insert(this);
}

ModelCache::~ModelCache() {
  const std::lock_guard lock(ThisProcess().mutex);
  ThisProcess().caches.erase(this);
}

std::shared_ptr<const Model> ModelCache::Get(OpKernelContext* context, Weights& weights, Team& team) {
  const std::lock_guard lock(mutex_);
  std::vector<size_t> changed;
  for (size_t i = 0; i < seen_.size(); ++i) {
    const Seen& seen = seen_[i];
    const WeightDescription& use = description_->weights[i];
    if (!use.packed && !(use.looked_up && weights.on_device[i])) continue;  // a table on the host is read in place
    if (!seen.buffer || seen.buffer.get() != RootOf(*weights.tensors[i]) || seen.data != weights.tensors[i]->data()) {
      changed.push_back(i);
    } else if (seen.host_copy) {
      weights.views[i].data = weights.owned.emplace_back(*seen.host_copy).data();
    }
  }
  if (!changed.empty() || !model_) Update(context, changed, weights, team);
  last_called_ = ThisProcess().packings;
  return model_;
}

void ModelCache::Update(OpKernelContext* context, const std::vector<size_t>& changed, Weights& weights, Team& team) {
  // Nothing is kept until all has succeeded.
  std::vector<Seen> seen = seen_;
  bool has_new_buffers = !model_;
  for (const size_t i : changed) {
    const Tensor& tensor = *weights.tensors[i];
    // A fed array is only lent to TensorFlow, and a variable keeps the array that it was assigned from. Its owner may
    // write to it at any time, so it is hashed in each call.
    TensorBuffer* root = RootOf(tensor);
    const bool is_stable = root && (root->OwnsMemory() || weights.on_device[i]);
    has_new_buffers |= is_stable;
    seen[i] = {.buffer = is_stable ? Hold(root) : nullptr, .data = tensor.data(), .host_copy = {}};
    if (!weights.on_device[i]) continue;
    seen[i].host_copy = weights.owned.emplace_back(CopyToHost(context, tensor));
    weights.views[i].data = seen[i].host_copy->data();
  }
  Hashes hashes = hashes_;
  hashes.resize(seen.size());
  team.ForEach(changed.size(), [&](size_t task, size_t) {
    const size_t i = changed[task];
    if (description_->weights[i].packed) hashes[i] = Hash(weights.views[i].bytes());
  });
  if (has_new_buffers || hashes != hashes_) ReleaseOthers();
  if (!model_ || hashes != hashes_) {
    // The model was released too early if the same values are back.
    if (hashes == hashes_) patience_ = ThisProcess().packings - last_called_ + 1;
    model_ = std::make_shared<const Model>(ChosenPath().kernels, description_, weights.views, hashes, team);
    ++ThisProcess().packings;
  }
  seen_ = std::move(seen);
  hashes_ = std::move(hashes);
}

void ModelCache::ReleaseOthers() {
  const std::lock_guard lock(ThisProcess().mutex);
  for (ModelCache* cache : ThisProcess().caches) {
    if (cache == this) continue;
    if (const std::unique_lock idle(cache->mutex_, std::try_to_lock); idle) cache->ReleaseAbandoned();
  }
  std::erase_if(ThisProcess().held, [](const auto& entry) { return entry.second.expired(); });
}

void ModelCache::ReleaseAbandoned() {
  bool is_abandoned = false;
  for (size_t i = 0; i < seen_.size(); ++i) {
    if (seen_[i].buffer && seen_[i].buffer->RefCountIsOne()) seen_[i] = {};
    is_abandoned |= description_->weights[i].packed && !seen_[i].buffer;
  }
  if (is_abandoned && ThisProcess().packings - last_called_ >= patience_) model_.reset();
}

}  // namespace model_modifier
