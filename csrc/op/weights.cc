#include "op/weights.h"

#include <map>

#include "absl/hash/hash.h"
#include "kernels/dispatch.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/device.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace model_modifier {
namespace {

using tensorflow::OpKernelContext;
using tensorflow::Tensor;

struct Weight {
  Tensor tensor;   // nothing writes to its buffer while it is held
  bool on_device;  // the op is placed beside a GPU's variables, but still computes on the host
};

// The allocation or the lent array that a tensor is all or part of. Null if the tensor is empty.
const tensorflow::TensorBuffer* RootOf(const Tensor& tensor) {
  auto* buffer = const_cast<tensorflow::TensorBuffer*>(tensorflow::DMAHelper::buffer(&tensor));
  return buffer ? buffer->root_buffer() : nullptr;
}

// A variable keeps the array that it was assigned from. Fed again, that has the same address but another buffer.
bool AreSame(const Tensor& a, const Tensor& b) { return a.data() == b.data() && RootOf(a) == RootOf(b); }

Tensor CopyToHost(OpKernelContext* context, const Tensor& tensor) {
  Tensor copy(tensor.dtype(), tensor.shape());
  Check(context->op_device_context()->CopyDeviceTensorToCPUSync(
      &tensor, "weights", static_cast<tensorflow::Device*>(context->device()), &copy));
  return copy;
}

Weight ReadWeight(OpKernelContext* context, const Tensor& input) {
  if (input.dtype() != tensorflow::DT_RESOURCE) {
    // A fed array is only lent to TensorFlow, and its owner may change it in place.
    const tensorflow::TensorBuffer* buffer = RootOf(input);
    return {buffer && !buffer->OwnsMemory() ? tensorflow::tensor::DeepCopy(input) : input, false};
  }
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
  const bool on_device = context->device()->tensorflow_accelerator_device_info() != nullptr;
  if (!variable->copy_on_read_mode) return {value, on_device};
  // Once a sparse op has touched a variable, sparse updates happen in place.
  return {on_device ? CopyToHost(context, value) : tensorflow::tensor::DeepCopy(value), false};
}

std::vector<Weight> ReadWeights(OpKernelContext* context, const Settings& settings) {
  const tensorflow::DataType type = settings.compact() ? tensorflow::DT_UINT8 : tensorflow::DT_FLOAT;
  const size_t count = settings.weight_shapes.size();
  std::vector<Weight> weights;
  weights.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const Tensor& weight =
        weights.emplace_back(ReadWeight(context, context->input(context->num_inputs() - count + i))).tensor;
    if (weight.dtype() == type && weight.shape() == settings.weight_shapes[i]) continue;
    Require(false, "weight ", i, " is ", DataTypeString(weight.dtype()), " ", weight.shape().DebugString(),
            ", but must be ", DataTypeString(type), " ", settings.weight_shapes[i].DebugString());
  }
  return weights;
}

// Everything that a packed layer depends on, with each weight as its hash.
using LayerKey = std::vector<uint64_t>;

// The views that layer `index` is made from.
std::vector<WeightView> ViewsOf(const Settings& settings, size_t index) {
  if (settings.compact()) return {{settings.compact_layers[index], 0, {}}};
  const WeightView* first = &settings.views[index * kParameterCount];
  return {first, first + kParameterCount};
}

ChannelHints CalibrationOf(const Settings& settings, size_t index) {
  if (settings.channel_means.empty() || settings.precisions[index] != Precision::kInt8) return {};
  const size_t first = index * settings.channels();
  return {settings.channel_means.data() + first, settings.channel_deviations.data() + first, settings.channels()};
}

LayerKey KeyOf(const Settings& settings, const std::vector<uint64_t>& hashes, size_t index) {
  const Architecture& a = settings.architecture;
  LayerKey key = {a.hidden, a.heads, a.head_size, a.intermediate, uint64_t(settings.precisions[index])};
  for (const WeightView& view : ViewsOf(settings, index)) {
    key.insert(key.end(), {view.input < 0 ? 0 : hashes[view.input], view.offset});
    key.insert(key.end(), view.strides.begin(), view.strides.end());
  }
  const ChannelHints calibration = CalibrationOf(settings, index);
  for (const float* values : {calibration.means, calibration.deviations}) {
    if (values) key.push_back(absl::HashOf(absl::MakeConstSpan(values, settings.channels())));
  }
  return key;
}

Layer PackLayer(const Settings& settings, const std::vector<Tensor>& weights, size_t index) {
  const Kernels& kernels = ChosenPath().kernels;
  const Precision precision = settings.precisions[index];
  if (!settings.compact())
    return Layer::From(kernels, settings.architecture, precision, SourceOf(settings, weights, index));
  const Tensor& bytes = weights[settings.compact_layers[index]];
  return Layer(kernels, StoredLayer::Read(settings.architecture, precision, static_cast<const std::byte*>(bytes.data()),
                                          bytes.TotalBytes()));
}

// Packs the layers that no live node has packed yet.
std::vector<std::shared_ptr<const Layer>> ShareLayers(const Settings& settings, const std::vector<Tensor>& weights,
                                                      const std::vector<uint64_t>& hashes, Team& team) {
  static std::mutex mutex;
  static auto& live = *new std::map<LayerKey, std::weak_ptr<const Layer>>;
  const std::lock_guard lock(mutex);
  for (auto entry = live.begin(); entry != live.end();) entry = entry->second.expired() ? live.erase(entry) : ++entry;

  std::vector<std::shared_ptr<const Layer>> layers(settings.precisions.size());
  std::vector<LayerKey> keys;
  std::map<LayerKey, size_t> first_with_key;
  std::vector<size_t> missing;
  for (size_t i = 0; i < layers.size(); ++i) {
    keys.push_back(KeyOf(settings, hashes, i));
    layers[i] = live[keys[i]].lock();
    if (first_with_key.emplace(keys[i], i).second && !layers[i]) missing.push_back(i);
  }
  team.ForEach(missing.size(), [&](size_t task, size_t) {
    layers[missing[task]] = std::make_shared<const Layer>(PackLayer(settings, weights, missing[task]));
  });
  for (size_t i = 0; i < layers.size(); ++i) live[keys[i]] = layers[i] = layers[first_with_key[keys[i]]];
  return layers;
}

}  // namespace

std::vector<Tensor> ReadHostWeights(OpKernelContext* context, const Settings& settings) {
  std::vector<Tensor> tensors;
  for (const Weight& weight : ReadWeights(context, settings)) tensors.push_back(weight.tensor);
  return tensors;
}

LayerSource SourceOf(const Settings& settings, const std::vector<Tensor>& weights, size_t layer) {
  LayerSource source{{}, CalibrationOf(settings, layer)};
  View* parameter = source.parameters;
  for (const WeightView& view : ViewsOf(settings, layer)) {
    const float* data = view.input < 0 ? nullptr : static_cast<const float*>(weights[view.input].data()) + view.offset;
    *parameter++ = {data, view.strides};
  }
  return source;
}

struct EncoderCache::Snapshot {
  std::vector<Weight> weights;
  std::vector<Tensor> on_host;
  std::vector<uint64_t> hashes;
  Encoder encoder;
};

std::shared_ptr<const Encoder> EncoderCache::Get(OpKernelContext* context, const Settings& settings, Team& team) {
  std::vector<Weight> weights = ReadWeights(context, settings);
  const std::lock_guard lock(mutex_);
  std::vector<size_t> changed;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!snapshot_ || !AreSame(snapshot_->weights[i].tensor, weights[i].tensor)) changed.push_back(i);
  }
  if (!changed.empty()) {
    auto next = snapshot_ ? std::make_shared<Snapshot>(*snapshot_) : std::make_shared<Snapshot>();
    next->on_host.resize(weights.size());
    next->hashes.resize(weights.size());
    for (const size_t i : changed) {
      next->on_host[i] = weights[i].on_device ? CopyToHost(context, weights[i].tensor) : weights[i].tensor;
    }
    team.ForEach(changed.size(), [&](size_t task, size_t) {
      next->hashes[changed[task]] = absl::HashOf(next->on_host[changed[task]].tensor_data());
    });
    next->weights = std::move(weights);
    next->encoder = {&ChosenPath().kernels, settings.architecture,
                     ShareLayers(settings, next->on_host, next->hashes, team)};
    snapshot_ = std::move(next);
  }
  return {snapshot_, &snapshot_->encoder};
}

}  // namespace model_modifier
