// BertOp and CompactBertWeights: they check their inputs and hand them to encoder/. docs/op.md is their contract.
#include <cstring>
#include <optional>

#include "absl/strings/str_join.h"
#include "kernels/cpu.h"
#include "op/calibration_file.h"
#include "op/weights.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"

namespace model_modifier {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

// The op's lists of inputs end with `weights`.
#define WEIGHTS_AND_SETTINGS                                \
  Input("weights: weight_types")                            \
      .Attr("weight_types: list({float, uint8, resource})") \
      .Attr("format_version: int")                          \
      .Attr("num_layers: int >= 1")                         \
      .Attr("hidden_size: int")                             \
      .Attr("num_heads: int")                               \
      .Attr("head_size: int")                               \
      .Attr("intermediate_size: int")                       \
      .Attr("activation: string")                           \
      .Attr("scale: float")                                 \
      .Attr("attention_epsilon: float")                     \
      .Attr("output_epsilon: float")                        \
      .Attr("weight_shapes: list(shape)")                   \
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
    .Input("input: float")
    .Input("masks: num_masks * float")
    .Input("row_masks: num_row_masks * float")
    .WEIGHTS_AND_SETTINGS.Attr("num_masks: int >= 0 = 0")
    .Attr("num_row_masks: int >= 0 = 0")
    .Output("output: float")
    .SetShapeFn([](InferenceContext* c) {
      int64_t hidden;
      ShapeHandle shape;
      TF_RETURN_IF_ERROR(c->GetAttr("hidden_size", &hidden));
      if (hidden < 1) return absl::InvalidArgumentError("hidden_size must be positive");
      TF_RETURN_IF_ERROR(c->Merge(c->input(0), c->MakeShape({c->UnknownDim(), c->UnknownDim(), hidden}), &shape));
      c->set_output(0, shape);
      return absl::OkStatus();
    });

REGISTER_OP("CompactBertWeights")
    .WEIGHTS_AND_SETTINGS.Output("layers: num_layers * uint8")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(c->UnknownDim()));
      return absl::OkStatus();
    });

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

// The strides of `tensor` when it is broadcast to `shape`.
template <size_t kRank>
std::array<size_t, kRank> Broadcast(const char* what, const Tensor& tensor, const int64_t (&shape)[kRank]) {
  std::array<size_t, kRank> strides{};
  bool fits = tensor.dims() <= static_cast<int>(kRank);
  size_t stride = 1;
  for (int from_end = 1; fits && from_end <= tensor.dims(); ++from_end) {
    const int64_t size = tensor.dim_size(tensor.dims() - from_end);
    fits = size == 1 || size == shape[kRank - from_end];
    strides[kRank - from_end] = size == 1 ? 0 : stride;
    stride *= size;
  }
  if (fits) return strides;
  throw std::invalid_argument(absl::StrCat(what, " of shape ", tensor.shape().DebugString(),
                                           " cannot be broadcast to [", absl::StrJoin(shape, ","), "]"));
}

// What both ops share: their settings, their threads, and the turning of exceptions into statuses.
class EncoderKernel : public tensorflow::OpKernel {
 public:
  explicit EncoderKernel(OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, StatusOf([&] { settings_.emplace(def()); }));
  }

  void Compute(OpKernelContext* context) final {
    // TensorFlow's pools flush denormals, and a result must not depend on which thread computed it.
    const tensorflow::port::ScopedFlushDenormal flush;
    const auto& pool = *context->device()->tensorflow_cpu_worker_threads();
    // In a container the pool has a thread for each CPU of the host, and their spinning would use up the quota.
    static const size_t quota = CpuQuota();
    const size_t threads = std::min<size_t>(pool.num_threads, quota);
    OP_REQUIRES_OK(context, StatusOf([&] {
                     Team team(threads, [&](auto task) { pool.workers->Schedule(std::move(task)); });
                     Run(context, *settings_, team);
                   }));
  }

 private:
  virtual void Run(OpKernelContext* context, const Settings& settings, Team& team) = 0;

  std::optional<Settings> settings_;
};

class BertOp : public EncoderKernel {
 public:
  using EncoderKernel::EncoderKernel;

 private:
  // The kernels index a head's part of a mask with 32 bits.
  static constexpr int64_t kLongestSequence = 32768;

  void Run(OpKernelContext* context, const Settings& settings, Team& team) override {
    Batch batch = BatchOf(context, settings);
    const std::shared_ptr<const Encoder> encoder = cache_.Get(context, settings, team);
    Tensor* output;
    Check(context->allocate_output(0, context->input(0).shape(), &output));
    batch.output = static_cast<float*>(output->data());
    if (!settings.calibrate) return encoder->Run(batch, team);
    std::vector<ChannelStatistics> statistics(settings.precisions.size() * settings.channels());
    encoder->Run(batch, team, statistics.data());
    RecordCalibration(settings.quant_factors_path, settings.calibration_key, std::move(statistics));
  }

  static Batch BatchOf(OpKernelContext* context, const Settings& settings) {
    const Tensor& input = context->input(0);
    const int64_t hidden = settings.architecture.hidden, heads = settings.architecture.heads;
    if (input.dims() != 3 || input.dim_size(2) != hidden) {
      Require(false, "the input has shape ", input.shape().DebugString(), ", but must be [batch,length,", hidden, "]");
    }
    const int64_t sequences = input.dim_size(0), length = input.dim_size(1);
    Require(length <= kLongestSequence, "the input has length ", length, ", past the limit of ", kLongestSequence);
    Require(settings.max_seq_len == 0 || length <= settings.max_seq_len, "the input has length ", length,
            ", but max_seq_len is ", settings.max_seq_len, "; truncate it, or raise that with configure_bert_op");
    const auto floats = [](const Tensor& tensor) { return static_cast<const float*>(tensor.data()); };
    Batch batch{floats(input),
                nullptr,
                static_cast<size_t>(sequences),
                static_cast<size_t>(length),
                {},
                {},
                settings.first_row_only,
                settings.skip_padding};

    tensorflow::OpInputList masks, row_masks;
    Check(context->input_list("masks", &masks));
    Check(context->input_list("row_masks", &row_masks));
    Require(masks.size() == static_cast<int>(settings.mask_kinds.size()), "each mask needs an entry in mask_kinds");
    for (int i = 0; i < masks.size(); ++i) {
      const auto s = Broadcast("a mask", masks[i], {sequences, heads, length, length});
      batch.masks.push_back(
          {{settings.mask_kinds[i], settings.mask_values[i], floats(masks[i]), s[1], s[2], s[3]}, s[0]});
    }
    for (const Tensor& mask : row_masks) {
      // A graph may broadcast one sequence, or one position, against several masks. Then all of it counts as read.
      const auto wider = [&](int64_t size, int from_end) {
        return size == 1 && mask.dims() >= from_end && mask.dim_size(mask.dims() - from_end) != 1;
      };
      static constexpr float kRead = 1;
      if (wider(sequences, 2) || wider(length, 1)) {
        batch.row_masks.push_back({&kRead, 0, 0});
        continue;
      }
      const auto s = Broadcast("a row mask", mask, {sequences, length});
      batch.row_masks.push_back({floats(mask), s[0], s[1]});
    }
    return batch;
  }

  EncoderCache cache_;
};

class CompactBertWeights : public EncoderKernel {
 public:
  using EncoderKernel::EncoderKernel;

 private:
  void Run(OpKernelContext* context, const Settings& settings, Team& team) override {
    Require(!settings.compact(), "these weights are compact already");
    const std::vector<Tensor> weights = ReadHostWeights(context, settings);
    std::vector<Tensor*> outputs(settings.precisions.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      const int64_t bytes = StoredLayer::Bytes(settings.architecture, settings.precisions[i]);
      Check(context->allocate_output(i, {bytes}, &outputs[i]));
    }
    team.ForEach(outputs.size(), [&](size_t i, size_t) {
      auto* bytes = static_cast<std::byte*>(std::memset(outputs[i]->data(), 0, outputs[i]->TotalBytes()));
      StoredLayer::Write(settings.architecture, settings.precisions[i], SourceOf(settings, weights, i), bytes);
    });
  }
};

REGISTER_KERNEL_BUILDER(Name("BertOp").Device(tensorflow::DEVICE_CPU).Priority(1), BertOp);
// The priority keeps the op and its constants off a GPU. But an op that takes a variable's handle must be placed where
// the variable is. There, too, it computes on the CPU.
REGISTER_KERNEL_BUILDER(Name("BertOp")
                            .Device(tensorflow::DEVICE_GPU)
                            .HostMemory("input")
                            .HostMemory("masks")
                            .HostMemory("row_masks")
                            .HostMemory("weights")
                            .HostMemory("output"),
                        BertOp);
REGISTER_KERNEL_BUILDER(Name("CompactBertWeights").Device(tensorflow::DEVICE_CPU), CompactBertWeights);

}  // namespace
}  // namespace model_modifier
