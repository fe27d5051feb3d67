#include "op/settings.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"

namespace model_modifier {
namespace {

using tensorflow::AttrSlice;

constexpr int64_t kFormatVersion = 1;
// With these limits no product of sizes overflows.
constexpr int64_t kLargestSize = 1 << 20, kMostLayers = 1 << 16;

template <class T>
T Get(AttrSlice attributes, const char* name) {
  T value{};
  Check(tensorflow::GetNodeAttr(attributes, name, &value));
  return value;
}

size_t GetSize(AttrSlice attributes, const char* name, int64_t most = kLargestSize) {
  const auto size = Get<int64_t>(attributes, name);
  Require(size >= 1 && size <= most, name, " is ", size, ", but must be from 1 to ", most);
  return size;
}

// `names` are in the order of the enumerators.
template <class Enum>
Enum Named(const char* what, const std::string& name, std::initializer_list<absl::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  Require(found != names.end(), what, " is '", name, "', but must be one of ", absl::StrJoin(names, ", "));
  return static_cast<Enum>(found - names.begin());
}

Architecture GetArchitecture(AttrSlice attributes) {
  const Architecture a{GetSize(attributes, "hidden_size"),
                       GetSize(attributes, "num_heads"),
                       GetSize(attributes, "head_size"),
                       GetSize(attributes, "intermediate_size"),
                       Named<Activation>("activation", Get<std::string>(attributes, "activation"),
                                         {"gelu", "gelu_tanh", "gelu_sigmoid", "silu", "relu"}),
                       Get<bool>(attributes, "norm_first"),
                       Get<float>(attributes, "scale"),
                       {Get<float>(attributes, "attention_epsilon"), Get<float>(attributes, "output_epsilon")}};
  Require(a.inner() <= kLargestSize, "num_heads × head_size is ", a.inner(), ", but must be at most ", kLargestSize);
  Require(std::isfinite(a.scale), "scale must be finite");
  for (const float epsilon : a.epsilons) {
    Require(std::isfinite(epsilon) && epsilon >= 0, "an epsilon is ", epsilon, ", but must be finite and not negative");
  }
  return a;
}

std::vector<Precision> GetPrecisions(AttrSlice attributes, bool calibrate) {
  const Precision floating =
      Get<bool>(attributes, "use_bfloat16") && !calibrate ? Precision::kBfloat16 : Precision::kFloat32;
  std::vector<Precision> precisions(GetSize(attributes, "num_layers", kMostLayers),
                                    Get<bool>(attributes, "quantization") && !calibrate ? Precision::kInt8 : floating);
  for (const int64_t layer : Get<std::vector<int64_t>>(attributes, "float_layers")) {
    Require(static_cast<size_t>(layer) < precisions.size(), "float_layers names layer ", layer, ", which is not there");
    precisions[layer] = floating;
  }
  return precisions;
}

std::vector<WeightView> GetViews(AttrSlice attributes, const Settings& settings) {
  const auto numbers = Get<std::vector<int64_t>>(attributes, "weight_views");
  const size_t count = settings.compact() ? 0 : settings.precisions.size() * kParameterCount;
  Require(numbers.size() == 5 * count, "weight_views has ", numbers.size(), " numbers, but needs ", 5 * count);
  std::vector<WeightView> views(count, {-1, 0, {}});
  for (size_t i = 0; i < count; ++i) {
    const int64_t* view = &numbers[5 * i];
    const auto parameter = Parameter(i % kParameterCount);
    const auto require = [&](bool condition, const char* fault) {
      Require(condition, "weight_views: parameter ", i % kParameterCount, " of layer ", i / kParameterCount, fault);
    };
    if (view[0] == -1) {
      require(parameter % 2 || parameter == kNorm1Scale || parameter == kNorm2Scale,
              " is a kernel, and cannot be absent");
      continue;
    }
    require(static_cast<size_t>(view[0]) < settings.weight_shapes.size(), " names a weight that is not there");
    const Extents extents = ExtentsOf(settings.architecture, parameter);
    __int128 last = view[1];
    for (size_t axis = 0; axis < 3; ++axis) last += static_cast<__int128>(extents[axis] - 1) * view[2 + axis];
    require(*std::min_element(view + 1, view + 5) >= 0 && last < settings.weight_shapes[view[0]].num_elements(),
            " reaches outside its weight");
    views[i].input = view[0];
    views[i].offset = view[1];
    std::copy_n(view + 2, 3, views[i].strides.begin());
  }
  return views;
}

std::vector<float> GetChannels(AttrSlice attributes, const char* name, const Settings& settings) {
  const auto values = Get<std::vector<float>>(attributes, name);
  const size_t size = settings.precisions.size() * settings.channels();
  Require(values.empty() || values.size() == size, name, " has ", values.size(), " numbers, but needs none or ", size);
  Require(std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); }), name,
          " must be finite");
  return values;
}

}  // namespace

Settings::Settings(AttrSlice attributes) {
  const auto version = Get<int64_t>(attributes, "format_version");
  Require(version == kFormatVersion, "this model has format version ", version, ", and this release reads version ",
          kFormatVersion, "; upgrade model-modifier");
  architecture = GetArchitecture(attributes);
  calibrate = Get<bool>(attributes, "calibrate");
  precisions = GetPrecisions(attributes, calibrate);

  weight_shapes = Get<std::vector<tensorflow::TensorShape>>(attributes, "weight_shapes");
  const size_t weights = Get<tensorflow::DataTypeVector>(attributes, "weight_types").size();
  Require(weight_shapes.size() == weights, "weight_shapes has ", weight_shapes.size(), " shapes for ", weights,
          " weights");
  compact_layers = Get<std::vector<int64_t>>(attributes, "compact_layers");
  Require(!compact() || compact_layers.size() == precisions.size(), "compact_layers needs an index for each layer");
  for (const int64_t index : compact_layers) {
    Require(static_cast<size_t>(index) < weights, "compact_layers names weight ", index, ", which is not there");
  }
  views = GetViews(attributes, *this);
  channel_means = GetChannels(attributes, "channel_means", *this);
  channel_deviations = GetChannels(attributes, "channel_deviations", *this);
  Require(channel_means.size() == channel_deviations.size(),
          "channel_means and channel_deviations must be set together");

  for (const std::string& kind : Get<std::vector<std::string>>(attributes, "mask_kinds")) {
    mask_kinds.push_back(Named<MaskKind>("a mask kind", kind, {"add", "multiply", "select", "gate"}));
  }
  mask_values = Get<std::vector<float>>(attributes, "mask_values");
  Require(mask_values.size() == mask_kinds.size(), "mask_kinds and mask_values must be equally long");
  first_row_only = Get<bool>(attributes, "first_row_only");
  skip_padding = Get<bool>(attributes, "skip_padding");
  max_seq_len = Get<int64_t>(attributes, "max_seq_len");
  Require(max_seq_len >= 0, "max_seq_len must not be negative");

  quant_factors_path = Get<std::string>(attributes, "quant_factors_path");
  calibration_key = Get<std::string>(attributes, "calibration_key");
  Require(!calibrate || !quant_factors_path.empty(), "calibrate needs a quant_factors_path");
  Require(!calibrate || !compact(), "a compact model no longer holds the fp32 weights that calibration needs");
}

}  // namespace model_modifier
