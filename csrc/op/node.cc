#include "op/node.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "description/description.h"
#include "tensorflow/core/framework/node_def.pb.h"

namespace model_modifier {
namespace {

using nlohmann::json;

// The defaults of format 1 are all zero, false or empty, so an absent attribute reads as an empty one.
const tensorflow::AttrValue& Get(const Attributes& attributes, const char* name) {
  const tensorflow::AttrValue* value = attributes(name);
  return value ? *value : tensorflow::AttrValue::default_instance();
}

json NumberOf(float value) { return std::isinf(value) ? json(value > 0 ? "inf" : "-inf") : json(value); }

class Format1 {
 public:
  explicit Format1(const Attributes& attributes)
      : attributes_(attributes), compact_(List("compact_layers").i_size() > 0) {}

  json Description() const {
    json root = {{"format_version", kFormatVersion},
                 {"hidden_size", At("hidden_size").i()},
                 {"input", 0},
                 {"weights", Weights()},
                 {"masks", Masks()},
                 {"layers", Layers()},
                 {"outputs", {0}},
                 {"settings", Settings()}};
    if (compact_) root["compact"] = true;
    if (At("first_row_only").b()) root["rows"]["first"] = true;
    for (int64_t i = 0; i < std::min<int64_t>(At("num_row_masks").i(), kMostOfAnything); ++i) {
      root["rows"]["masks"].push_back({{"input", 1 + List("mask_kinds").s_size() + i}, {"axes", {"batch", "token"}}});
    }
    if (At("calibrate").b()) {
      Require(!At("quant_factors_path").s().empty(), "calibrate needs a quant_factors_path");
      root["calibration"] = {{"record_into", At("quant_factors_path").s()}, {"key", At("calibration_key").s()}};
    }
    for (const auto& [key, name] : {std::pair{"means", "channel_means"}, {"deviations", "channel_deviations"}}) {
      const auto& values = List(name).f();
      if (values.empty()) continue;
      root["calibration"][key] =
          absl::Base64Escape({reinterpret_cast<const char*>(values.data()), sizeof(float) * values.size()});
    }
    return root;
  }

 private:
  static constexpr int64_t kMostOfAnything = 1 << 16, kViewsPerLayer = 16, kNumbersPerView = 5;

  const tensorflow::AttrValue& At(const char* name) const { return Get(attributes_, name); }
  const tensorflow::AttrValue::ListValue& List(const char* name) const { return At(name).list(); }

  json Weights() const {
    json weights = json::array();
    for (const auto& shape : List("weight_shapes").shape()) {
      json sizes = json::array();
      for (const auto& dimension : shape.dim()) sizes.push_back(dimension.size());
      weights.push_back({{"dtype", compact_ ? "uint8" : "float32"}, {"shape", sizes}});
    }
    return weights;
  }

  json Masks() const {
    const auto& kinds = List("mask_kinds").s();
    const auto& values = List("mask_values").f();
    Require(kinds.size() == values.size(), "mask_kinds and mask_values must be equally long");
    Require(!attributes_("num_masks") || At("num_masks").i() == kinds.size(), "each mask needs an entry in mask_kinds");
    json masks = json::array();
    for (int i = 0; i < kinds.size(); ++i) {
      masks.push_back({{"kind", kinds[i]},
                       {"value", NumberOf(values[i])},
                       {"formula", {{"input", 1 + i}, {"axes", {"batch", "head", "query", "key"}}}}});
    }
    return masks;
  }

  json Layers() const {
    const int64_t count = At("num_layers").i();
    Require(count >= 1 && count <= kMostOfAnything, "num_layers is ", count, ", but must be from 1 to ",
            kMostOfAnything);
    Require(!compact_ || List("compact_layers").i_size() == count, "compact_layers needs an index for each layer");
    const int64_t given = List("weight_views").i_size(),
                  needed = compact_ ? 0 : count * kViewsPerLayer * kNumbersPerView;
    Require(given == needed, "weight_views has ", given, " numbers, but needs ", needed);
    json layers = json::array();
    for (int index = 0; index < count; ++index) layers.push_back(Layer(index));
    return layers;
  }

  json Layer(int index) const {
    json attention = {
        {"heads", At("num_heads").i()}, {"head_size", At("head_size").i()}, {"scale", NumberOf(At("scale").f())}};
    for (int mask = 0; mask < List("mask_kinds").s_size(); ++mask) attention["masks"].push_back(mask);
    json feed_forward = {{"size", At("intermediate_size").i()}, {"activation", At("activation").s()}};
    const char* norm = At("norm_first").b() ? "norm_before" : "norm_after";
    attention[norm]["epsilon"] = NumberOf(At("attention_epsilon").f());
    feed_forward[norm]["epsilon"] = NumberOf(At("output_epsilon").f());
    if (compact_) {
      return {{"attention", attention}, {"feed_forward", feed_forward}, {"stored", List("compact_layers").i(index)}};
    }

    // A view is "input, offset, stride, stride, stride", and absent if its input is -1.
    const int64_t* numbers = List("weight_views").i().data() + index * kViewsPerLayer * kNumbersPerView;
    const auto take = [&](json& parent, const char* key, int rank) {
      const int64_t* view = std::exchange(numbers, numbers + kNumbersPerView);
      if (view[0] == -1) return;
      parent[key] = {{"weight", view[0]}, {"offset", view[1]}, {"strides", std::vector(view + 2, view + 2 + rank)}};
    };
    const auto take_dense = [&](json& dense, int kernel_rank, int bias_rank) {
      dense = json::object();
      take(dense, "kernel", kernel_rank), take(dense, "bias", bias_rank);
    };
    const auto take_norm = [&](json& sublayer) { take(sublayer[norm], "scale", 1), take(sublayer[norm], "shift", 1); };
    for (const char* name : {"query", "key", "value"}) take_dense(attention[name], 3, 2);
    take_dense(attention["output"], 3, 1);
    take_norm(attention);
    for (const char* name : {"up", "down"}) take_dense(feed_forward[name], 2, 1);
    take_norm(feed_forward);
    return {{"attention", attention}, {"feed_forward", feed_forward}};
  }

  json Settings() const {
    const auto& float_layers = List("float_layers").i();
    return {{"quantization", At("quantization").b()},
            {"bfloat16", At("use_bfloat16").b()},
            {"skip_padding", At("skip_padding").b()},
            {"max_seq_len", At("max_seq_len").i()},
            {"float_layers", std::vector(float_layers.begin(), float_layers.end())}};
  }

  const Attributes& attributes_;
  const bool compact_;
};

}  // namespace

std::string DescriptionOfAttributes(const Attributes& attributes) {
  const int64_t version = Get(attributes, "format_version").i();
  CheckFormatVersion(version);
  if (version > 1) return Get(attributes, "description").s();
  try {
    return Format1(attributes).Description().dump();
  } catch (const json::type_error&) {
    Refuse("the node's strings must be UTF-8");
  }
}

std::string DescriptionOfNode(const std::string& serialised_node_def) {
  tensorflow::NodeDef node;
  Require(node.ParseFromString(serialised_node_def), "these are not the bytes of a NodeDef");
  return DescriptionOfAttributes([&](const char* name) {
    const auto found = node.attr().find(name);
    return found == node.attr().end() ? nullptr : &found->second;
  });
}

}  // namespace model_modifier
