// BertOp's attributes, checked. docs/op.md describes them.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "encoder/stored_layer.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/tensor_shape.h"

namespace model_modifier {

// Below the op's entry points, errors are exceptions: a StatusError, or std::invalid_argument for InvalidArgument.
struct StatusError {
  absl::Status status;
};

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw StatusError{status};
}

template <class... Words>
void Require(bool condition, const Words&... words) {
  if (!condition) throw std::invalid_argument(absl::StrCat(words...));
}

struct WeightView {
  int64_t input;  // -1 if absent
  size_t offset;
  Extents strides;
};

struct Settings {
  explicit Settings(tensorflow::AttrSlice attributes);

  bool compact() const { return !compact_layers.empty(); }
  size_t channels() const { return architecture.FirstChannel(kPartCount); }

  Architecture architecture;
  std::vector<Precision> precisions;  // by layer
  std::vector<tensorflow::TensorShape> weight_shapes;
  std::vector<WeightView> views;  // [layers, kParameterCount]
  std::vector<int64_t> compact_layers;
  std::vector<float> channel_means, channel_deviations;  // [layers, channels], or empty

  std::vector<MaskKind> mask_kinds;
  std::vector<float> mask_values;
  bool first_row_only, skip_padding;
  int64_t max_seq_len;

  bool calibrate;
  std::string quant_factors_path, calibration_key;
};

}  // namespace model_modifier
