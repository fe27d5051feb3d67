// BertOp and CompactBertWeights: they hand their tensors to encoder/. docs/op.md is their contract.
#include <cstring>
#include <optional>

#include "encoder/cpu_quota.h"
#include "op/calibration_file.h"
#include "op/model_cache.h"
#include "op/node.h"
#include "op/status.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"

namespace model_modifier {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::shape_inference::DimensionHandle;
using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

template <class Body>
absl::Status StatusOf(const Body& body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const StatusError& error) {
    return error.status;
  } catch (const std::invalid_argument& error) {
    return absl::InvalidArgumentError(absl::StrCat("BertOp: ", error.what()));
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("BertOp: out of memory");
  } catch (const std::exception& error) {
    return absl::InternalError(absl::StrCat("BertOp: ", error.what()));
  }
}

void CheckCounts(const Description& description, size_t inputs, size_t outputs) {
  description.CheckInputCount(inputs);
  Require(outputs == description.outputs.size(), "the node has ", outputs, " outputs, but its description has ",
          description.outputs.size());
}

void InferShapes(InferenceContext* c) {
  const Description description =
      ParseDescription(DescriptionOfAttributes([&](const char* name) { return c->GetAttr(name); }));
  CheckCounts(description, c->num_inputs() - c->GetAttr("weight_types")->list().type_size(), c->num_outputs());
  const Formula& sizing = description.sizing_input;
  ShapeHandle input = c->input(sizing.input);
  if (description.lookups.empty()) {
    Check(c->Merge(input, c->MakeShape({c->UnknownDim(), c->UnknownDim(), int64_t(description.hidden)}), &input));
  }
  const auto size_along = [&](Axis axis) {
    if (!c->RankKnown(input)) return c->UnknownDim();
    const int64_t from_end = sizing.axes.end() - std::ranges::find(sizing.axes, axis);
    return from_end <= c->Rank(input) ? c->Dim(input, -from_end) : c->MakeDim(1);
  };
  const DimensionHandle batch = size_along(kBatch), length = size_along(kToken);
  for (int i = 0; i < c->num_outputs(); ++i) {
    const auto [width, pooled] = description.ShapeOf(description.outputs[i]);
    c->set_output(i, pooled ? c->MakeShape({batch, int64_t(width)}) : c->MakeShape({batch, length, int64_t(width)}));
  }
}

// All attributes after the version are of format 1, which op/node.cc reads. The lists of inputs end with `weights`.
#define WEIGHTS_AND_FORMAT_1                                \
  Input("weights: weight_types")                            \
      .Attr("weight_types: list({float, uint8, resource})") \
      .Attr("format_version: int")                          \
      .Attr("num_layers: int >= 1 = 1")                     \
      .Attr("hidden_size: int = 0")                         \
      .Attr("num_heads: int = 0")                           \
      .Attr("head_size: int = 0")                           \
      .Attr("intermediate_size: int = 0")                   \
      .Attr("activation: string = ''")                      \
      .Attr("scale: float = 0")                             \
      .Attr("attention_epsilon: float = 0")                 \
      .Attr("output_epsilon: float = 0")                    \
      .Attr("weight_shapes: list(shape) = []")              \
      .Attr("weight_views: list(int) = []")                 \
      .Attr("norm_first: bool = false")                     \
      .Attr("mask_kinds: list(string) = []")                \
      .Attr("mask_values: list(float) = []")                \
      .Attr("first_row_only: bool = false")                 \
      .Attr("skip_padding: bool = false")                   \
      .Attr("max_seq_len: int = 0")                         \
      .Attr("quantization: bool = false")                   \
      .Attr("use_bfloat16: bool = false")                   \
      .Attr("float_layers: list(int) = []")                 \
      .Attr("channel_means: list(float) = []")              \
      .Attr("channel_deviations: list(float) = []")         \
      .Attr("calibrate: bool = false")                      \
      .Attr("quant_factors_path: string = ''")              \
      .Attr("calibration_key: string = ''")                 \
      .Attr("compact_layers: list(int) = []")

REGISTER_OP("BertOp")
    .Input("input: input_types")
    .Input("masks: num_masks * float")
    .Input("row_masks: num_row_masks * float")
    .WEIGHTS_AND_FORMAT_1.Attr("num_masks: int >= 0 = 0")
    .Attr("num_row_masks: int >= 0 = 0")
    .Attr("input_types: list({float, int32, int64, bool}) = [DT_FLOAT]")
    .Attr("description: string = ''")
    // Not one list: Python's reader of functions takes a count that was left at its default for 0.
    .Attr("num_more_outputs: int >= 0 = 0")
    .Output("output: float")
    .Output("more_outputs: num_more_outputs * float")
    .SetShapeFn([](InferenceContext* c) { return StatusOf([&] { InferShapes(c); }); });

REGISTER_OP("CompactBertWeights")
    .WEIGHTS_AND_FORMAT_1.Output("layers: num_layers * uint8")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(c->UnknownDim()));
      return absl::OkStatus();
    });

std::string DescriptionOf(const tensorflow::NodeDef& node) {
  return DescriptionOfAttributes([&](const char* name) { return tensorflow::AttrSlice(node).Find(name); });
}

// What both ops share: their threads, and the turning of exceptions into statuses.
class TeamKernel : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) final {
    const auto& pool = *context->device()->tensorflow_cpu_worker_threads();
    // In a container the pool has a thread for each CPU of the host, and their spinning would use up the quota.
    static const size_t quota = CpuQuota();
    const size_t threads = std::min<size_t>(pool.num_threads, quota);
    OP_REQUIRES_OK(context, StatusOf([&] {
                     Team team(threads, [&](auto task) { pool.workers->Schedule(std::move(task)); });
                     Run(context, team);
                   }));
  }

 private:
  virtual void Run(OpKernelContext* context, Team& team) = 0;
};

class BertOp : public TeamKernel {
 public:
  explicit BertOp(OpKernelConstruction* context) : TeamKernel(context) {
    OP_REQUIRES_OK(context, StatusOf([&] {
                     description_ = std::make_shared<const Description>(ParseDescription(DescriptionOf(def())));
                     CheckCounts(*description_, num_inputs(), num_outputs());
                     cache_.emplace(description_);
                   }));
  }

 private:
  void Run(OpKernelContext* context, Team& team) override {
    Weights weights(context, *description_);
    std::vector<TensorView> inputs;
    for (size_t i = 0; i < num_inputs() - weights.views.size(); ++i) inputs.push_back(ViewOf(context->input(i)));
    const std::shared_ptr<const Model> model = cache_->Get(context, weights, team);
    const Model::Allocate allocate = [&](size_t index, const Shape& shape) {
      tensorflow::TensorShape sizes;
      for (size_t axis = 0; axis < shape.rank; ++axis) Check(sizes.AddDimWithStatus(shape.sizes[axis]));
      Tensor* output;
      Check(context->allocate_output(index, sizes, &output));
      return static_cast<float*>(output->data());
    };
    const Calibration& calibration = description_->calibration;
    if (calibration.record_into.empty()) return model->Run(inputs, weights.views, allocate, team);

    std::vector<ChannelStatistics> statistics(description_->channels());
    model->Run(inputs, weights.views, allocate, team, statistics.data());
    const std::string& key = calibration.key.empty() ? model->fingerprint() : calibration.key;
    if (!RecordCalibration(calibration.record_into, key, std::move(statistics)) && !has_warned_.exchange(true)) {
      LOG(WARNING)
          << "BertOp: this model records calibration into " << calibration.record_into
          << ", whose folder does not exist. It runs in fp32 and records nothing. End that with configure_bert_op -C.";
    }
  }

  std::shared_ptr<const Description> description_;
  std::optional<ModelCache> cache_;
  std::atomic<bool> has_warned_ = false;
};

class CompactBertWeights : public TeamKernel {
 public:
  using TeamKernel::TeamKernel;

 private:
  void Run(OpKernelContext* context, Team& team) override {
    const std::string plain = DescriptionOf(def());
    const CompactModel compact = Compact(plain, Weights(context, ParseDescription(plain)).views, team);
    for (int index = 0; const LayerDescription& layer : ParseDescription(compact.description).layers) {
      const Memory& bytes = compact.weights[*layer.source.stored];
      Tensor* output;
      Check(context->allocate_output(index++, {static_cast<int64_t>(bytes.size())}, &output));
      std::memcpy(output->data(), bytes.data(), bytes.size());
    }
  }
};

REGISTER_KERNEL_BUILDER(Name("BertOp").Device(tensorflow::DEVICE_CPU), BertOp);
// This one computes on the host too. Placed beside a GPU's variables, it copies a weight only when that has changed,
// where TensorFlow would copy all of them to the CPU in each call.
REGISTER_KERNEL_BUILDER(Name("BertOp")
                            .Device(tensorflow::DEVICE_GPU)
                            .HostMemory("input")
                            .HostMemory("masks")
                            .HostMemory("row_masks")
                            .HostMemory("output"),
                        BertOp);
REGISTER_KERNEL_BUILDER(Name("CompactBertWeights").Device(tensorflow::DEVICE_CPU), CompactBertWeights);

// XLA cannot compile the op, and its error has no hook. But the search for a kernel quotes the name of any constraint
// that a node lacks. These kernels therefore never match, which also keeps automatic clustering away.
constexpr char kXlaRemedy[] =
    "XLA cannot compile a fused model: pass jit_compile=False to Keras's compile() or to tf.function";
REGISTER_KERNEL_BUILDER(Name("BertOp").Device("XLA_CPU_JIT").TypeConstraint<float>(kXlaRemedy), BertOp);
REGISTER_KERNEL_BUILDER(Name("BertOp").Device("XLA_GPU_JIT").TypeConstraint<float>(kXlaRemedy), BertOp);

}  // namespace
}  // namespace model_modifier
