#include "description/description.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "description/field.h"
#include "kernels/dispatch.h"

namespace model_modifier {
namespace {

// With these limits no product of sizes overflows, and no recursion exhausts the stack.
constexpr size_t kLargestSize = 1 << 20, kLargestCount = INT32_MAX, kLargestWeight = size_t{1} << 48;
constexpr size_t kMostInputs = 1 << 16, kDeepestFormula = 100;

// With int8, a table of this many rows is rounded. A head's product with this many units has the precision of the
// last layer. Both hold a vocabulary; smaller ones are too cheap to be worth any error.
constexpr size_t kLargeTable = 4096, kWideProduct = 8192;

// What a formula may run along.
enum class Scope { kSequence, kTokens, kScores };

template <class Key>
size_t IndexAmongDistinct(const Key& key, std::map<Key, size_t>& seen) {
  return seen.emplace(key, seen.size()).first->second;
}

const Formula* FirstInputWithBatchAndTokens(const Formula& formula) {
  if (formula.kind == Formula::kInput && formula.Mentions(kBatch) && formula.Mentions(kToken)) return &formula;
  for (const Formula& operand : formula.operands) {
    if (const Formula* found = FirstInputWithBatchAndTokens(operand)) return found;
  }
  return nullptr;
}

class Parser {
 public:
  Description Parse(const Field& root) && {
    CheckFormatVersion(root["format_version"].Count(0, kLargestCount));
    root["format_version"].Count(kFormatVersion, kFormatVersion);
    model_.compact = root.Get("compact", &Field::Flag);
    model_.hidden = Size(root["hidden_size"]);
    for (const Field& weight : root["weights"].Items()) ReadWeight(weight);
    for (const Field& check : root.ItemsOf("checks")) {
      model_.checks.push_back(
          {.holds = ReadFormula(check["holds"], Scope::kTokens), .message = check["message"].Text()});
    }
    mask_heads_.resize(root.ItemsOf("masks").size());
    for (const Field& layer : root["layers"].Items()) ReadLayer(layer);
    root["layers"].Require(!model_.layers.empty(), "must not be empty");
    for (const Field& mask : root.ItemsOf("masks")) ReadMask(mask);
    if (const auto calibration = root.Find("calibration")) ReadCalibration(*calibration);
    if (const auto settings = root.Find("settings")) ReadSettings(*settings);
    if (model_.compact) CheckStoredPrecisions(root);
    ReadInput(root);
    ReadHead(root);
    if (const auto rows = root.Find("rows")) ReadRows(*rows);
    root.RefuseUnreadKeys();
    return std::move(model_);
  }

 private:
  static size_t Size(const Field& field) { return field.Count(1, kLargestSize); }

  void ReadWeight(const Field& field) {
    WeightDescription weight{.type = DataType(field["dtype"].Choice({"float32", "uint8"})), .shape = {}};
    double elements = 1;
    for (const Field& size : field["shape"].Items()) {
      weight.shape.Append(size.Count(0, kLargestWeight));
      elements *= std::max<size_t>(size.Count(0, kLargestWeight), 1);
    }
    field.Require(elements <= kLargestWeight, "is too large");
    model_.weights.push_back(weight);
  }

  size_t UseWeight(const Field& field, DataType type, bool WeightDescription::* use) {
    const size_t index = field.Index(model_.weights.size(), "weights");
    field.Require(model_.weights[index].type == type, "names a weight of the wrong dtype");
    model_.weights[index].*use = true;
    return index;
  }

  Source ReadSource(const Field& field, bool WeightDescription::* use = &WeightDescription::packed) {
    Source source{.pointer = field.pointer()};
    if (model_.compact) source.stored = UseWeight(field["stored"], DataType::kUint8, use);
    return source;
  }

  View ReadView(const std::optional<Field>& field, const std::vector<size_t>& shape, Source& source,
                bool WeightDescription::* use = &WeightDescription::packed) {
    View view{.weight = {}, .shape = {1, 1, 1}};
    std::ranges::copy(shape, view.shape.begin());
    if (field) {
      view.weight = UseWeight((*field)["weight"], DataType::kFloat32, use);
      view.offset = (*field)["offset"].Count(0, kLargestWeight);
      const std::vector<Field> strides = (*field)["strides"].Items();
      field->Require(strides.size() == shape.size(), "needs " + std::to_string(shape.size()) + " strides");
      unsigned __int128 last = view.offset;
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        view.strides[axis] = strides[axis].Count(0, kLargestWeight);
        last += static_cast<unsigned __int128>(shape[axis] - 1) * view.strides[axis];
      }
      field->Require(last < model_.weights[*view.weight].shape.elements(), "reaches outside its weight");
    }
    source.views.push_back(view);
    return view;
  }

  DenseDescription ReadDense(const Field& field, std::vector<size_t> in, const std::vector<size_t>& out,
                             Source& source) {
    in.insert(in.end(), out.begin(), out.end());
    return {.kernel = ReadView(field["kernel"], in, source), .bias = ReadView(field.Find("bias"), out, source)};
  }

  // The shape is [size], or [heads, size].
  NormDescription ReadNorm(const Field& field, const std::vector<size_t>& shape, Source& source) {
    const auto parameter = [&](const char* key) {
      return model_.compact ? View{} : ReadView(field.Find(key), shape, source);
    };
    const std::optional<Field> kind = field.Find("kind");
    field.Require(model_.compact || field.Find("scale") || !field.Find("scale_offset"),
                  "has a scale_offset but no scale");
    return {.groups = shape.size() > 1 ? shape.front() : 1,
            .size = shape.back(),
            .centred = !kind || kind->Choice({"layer", "rms"}) == 0,
            .epsilon = field["epsilon"].NotNegative(),
            .scale_offset = field.Get("scale_offset", &Field::Finite),
            .scale = parameter("scale"),
            .shift = parameter("shift")};
  }

  // `field` holds the view under `key`, or is the view. A shape of one axis is a table of one row.
  size_t ReadTable(const Field& field, const char* key, const std::vector<size_t>& shape) {
    constexpr auto kUse = &WeightDescription::looked_up;
    Source source = ReadSource(field, kUse);
    View view = model_.compact ? View{} : ReadView(key ? field[key] : field, shape, source, kUse);
    if (shape.size() == 1) std::swap(view.strides[0], view.strides[1]);
    const size_t rows = shape.size() > 1 ? shape.front() : 1;
    model_.tables.push_back({.view = view, .rows = rows, .size = shape.back(), .rounded = false, .source = source});
    return model_.tables.size() - 1;
  }

  size_t ReadTable(const Field& field, size_t size) {
    return ReadTable(field, "table", {field["rows"].Count(1, kLargestCount), size});
  }

  static Axis ReadAxis(const Field& field, Scope scope) {
    const Axis axis = std::min(Axis(field.Choice({"batch", "head", "query", "token", "key"})), kToken);
    field.Require(scope == Scope::kScores || axis == kBatch || axis == kToken, "is an axis that only masks have");
    return axis;
  }

  size_t UseInput(const Field& field) {
    const size_t index = field.Count(0, kMostInputs);
    model_.input_count = std::max(model_.input_count, index + 1);
    return index;
  }

  Formula ReadTerm(const Field& field, Scope scope, size_t depth) {
    field.Require(depth < kDeepestFormula, "is nested too deeply");
    if (!field.is_object()) return {.number = field.Number()};
    if (const auto input = field.Find("input")) {
      Formula leaf{.kind = Formula::kInput, .input = UseInput(*input)};
      for (const Field& name : field["axes"].Items()) {
        const std::optional<Axis> axis = name.is_null() ? std::nullopt : std::optional(ReadAxis(name, scope));
        name.Require(!axis || std::ranges::count(leaf.axes, axis) == 0, "repeats an axis");
        name.Require(leaf.axes.size() < Shape::kMostAxes, "is one axis too many");
        leaf.axes.push_back(axis);
      }
      return leaf;
    }
    if (const auto axis = field.Find("position")) {
      if (scope == Scope::kScores && axis->Text() == "distance") return {.kind = Formula::kDistance};
      return {.kind = Formula::kPosition, .axis = ReadAxis(*axis, scope)};
    }
    if (const auto axis = field.Find("size")) {
      return {.kind = Formula::kSize, .axis = axis->Choice({"batch", "token", "query", "key"}) ? kToken : kBatch};
    }
    Formula formula = ReadOperator(field);
    for (const Field& operand : field["of"].Items()) formula.operands.push_back(ReadTerm(operand, scope, depth + 1));
    const size_t count = formula.operands.size(), wanted = formula.operation ? formula.operation->operands : 1;
    field.Require(wanted == Operation::kAnyCount ? count > 0 : count == wanted, "has the wrong number of operands");
    field.Require(
        !formula.operation || formula.operation->kind == Operation::kElementwise || !formula.MentionsDistance(),
        "runs along the tokens, and cannot take a distance");
    return formula;
  }

  Formula ReadOperator(const Field& field) {
    std::vector<std::string_view> names;
    for (const Operation& operation : Operations()) names.push_back(operation.name);
    names.insert(names.end(), {"steps", "lookup"});
    const size_t index = field["op"].Choice(names);
    if (index < Operations().size()) return {.kind = Formula::kOperation, .operation = &Operations()[index]};
    if (names[index] == "lookup") return {.kind = Formula::kLookup, .table = ReadTable(field, formula_heads_)};
    Formula steps{.kind = Formula::kSteps};
    for (const Field& threshold : field["thresholds"].Items()) steps.thresholds.push_back(threshold.Number());
    for (const Field& value : field["values"].Items()) steps.values.push_back(value.Number());
    field.Require(std::ranges::is_sorted(steps.thresholds) && steps.values.size() == steps.thresholds.size() + 1,
                  "needs ascending thresholds and one more value");
    return steps;
  }

  Formula ReadFormula(const Field& field, Scope scope, size_t heads = 1) {
    formula_heads_ = heads;
    Formula formula = ReadTerm(field, scope, 0);
    field.Require(scope != Scope::kSequence || !formula.Mentions(kToken), "must have one value for each sequence");
    field.Require(!formula.MentionsDistance() ||
                      !(formula.Mentions(kBatch) || formula.Mentions(kQuery) || formula.Mentions(kToken)),
                  "mentions the distance, and so may mention no axis but head");
    return formula;
  }

  std::optional<Formula> FindFormula(const Field& parent, const char* key, Scope scope) {
    const std::optional<Field> field = parent.Find(key);
    return field ? std::optional(ReadFormula(*field, scope)) : std::nullopt;
  }

  void ReadMask(const Field& field) {
    const std::set<size_t>& counts = mask_heads_[model_.masks.size()];
    const size_t heads = counts.empty() ? 1 : *counts.begin();
    model_.masks.push_back({.kind = MaskKind(field["kind"].Choice({"add", "multiply", "select", "gate"})),
                            .value = static_cast<float>(field["value"].Number()),
                            .formula = ReadFormula(field["formula"], Scope::kScores, heads),
                            .heads = heads});
    field.Require(counts.size() <= 1 || !model_.masks.back().formula.Mentions(kHead),
                  "differs by head, but its layers differ in their number of heads");
    if (const auto window = field.Find("window")) ReadWindow(*window, model_.masks.back());
  }

  static void ReadWindow(const Field& field, MaskDescription& mask) {
    const auto side = [&](const char* key) {
      const std::optional<Field> size = field.Find(key);
      return static_cast<int32_t>(std::min<size_t>(size ? size->Count(0, INT64_MAX) : SIZE_MAX, Window::kOpen));
    };
    mask.window = {.before = side("before"), .after = side("after")};
    mask.outside = static_cast<float>(field["outside"].Number());
  }

  size_t ReadMaskSet(const Field& attention, size_t heads) {
    std::vector<size_t> indices;
    for (const Field& index : attention.ItemsOf("masks")) {
      mask_heads_[indices.emplace_back(index.Index(mask_heads_.size(), "masks"))].insert(heads);
    }
    const size_t set = IndexAmongDistinct(indices, mask_sets_);
    if (set == model_.mask_sets.size()) model_.mask_sets.push_back(indices);
    return set;
  }

  std::optional<size_t> FindNorm(const Field& parent, const char* key, const std::vector<size_t>& shape,
                                 LayerDescription& layer) {
    const std::optional<Field> norm = parent.Find(key);
    if (!norm) return std::nullopt;
    layer.norms.push_back(ReadNorm(*norm, shape, layer.source));
    return layer.norms.size() - 1;
  }

  Residual ReadResidual(const Field& sublayer, LayerDescription& layer) {
    const auto norm = [&](const char* key) { return FindNorm(sublayer, key, {model_.hidden}, layer); };
    const std::optional<Field> scale = model_.compact ? std::nullopt : sublayer.Find("layer_scale");
    return {.norm_before = norm("norm_before"),
            .output_norm = norm("output_norm"),
            .norm_after = norm("norm_after"),
            .layer_scale = scale ? ReadView(scale, {model_.hidden}, layer.source) : View{},
            .row_factor = {}};
  }

  RotaryDescription ReadRotary(const Field& field, size_t head_size) {
    RotaryDescription rotary{};
    rotary.interleaved = field["layout"].Choice({"halves", "interleaved"}) == 1;
    rotary.size = field["size"].Count(2, head_size);
    field["size"].Require(rotary.size % 2 == 0, "must be even");
    rotary.factor = field.Get("factor", &Field::Finite, 1);
    const std::optional<Field> frequencies = field.Find("frequencies");
    field.Require(!frequencies != !field.Find("cos"), "needs either frequencies, or cos and sin");
    if (frequencies) {
      rotary.frequencies = ReadTable(*frequencies, nullptr, {rotary.size / 2});
    } else {
      const std::vector<size_t> shape = {field["rows"].Count(1, kLargestCount), rotary.size / 2};
      rotary.cos = ReadTable(field["cos"], nullptr, shape);
      rotary.sin = ReadTable(field["sin"], nullptr, shape);
    }
    return rotary;
  }

  void ReadRelative(const Field& field, LayerDescription& layer) {
    const size_t rows = layer.relative_rows = Size(field["rows"]);
    for (const auto& [table, key] : {std::pair{kRelativeKeys, "keys"}, {kRelativeQueries, "queries"}}) {
      const std::optional<Field> term = field.Find(key);
      if (!term) continue;
      const Field index = (*term)["index"];
      const Formula formula = ReadFormula(index, Scope::kScores);
      index.Require(formula.MentionsDistance(), "must be a formula of the distance");
      const std::vector<size_t> shape = {rows, layer.sizes.heads, layer.sizes.head_size};
      layer.relative[table] = {.table = model_.compact ? View{} : ReadView((*term)["table"], shape, layer.source),
                               .index = IndexAmongDistinct({index.Dump(), rows}, relative_indices_),
                               .scale = (*term)["scale"].Finite()};
      if (layer.relative[table]->index == model_.relative_indices.size())
        model_.relative_indices.push_back({formula, rows});
    }
  }

  LayerSizes ReadSizes(const Field& attention, const Field& feed_forward) const {
    const std::optional<Field> key_value_heads = attention.Find("key_value_heads");
    const LayerSizes sizes = {.hidden = model_.hidden,
                              .heads = Size(attention["heads"]),
                              .key_value_heads = Size(key_value_heads.value_or(attention["heads"])),
                              .head_size = Size(attention["head_size"]),
                              .intermediate = Size(feed_forward["size"]),
                              .gated = feed_forward.Find("gate").has_value()};
    attention.Require(sizes.inner() <= kLargestSize, "must have at most 2^20 channels in all its heads");
    attention.Require(sizes.heads % sizes.key_value_heads == 0, "needs key_value_heads that divide its heads");
    return sizes;
  }

  // The order of the views is part of the fingerprint, and that of the norms is part of the compact form.
  void ReadLayer(const Field& field) {
    const Field attention = field["attention"], feed_forward = field["feed_forward"];
    LayerDescription layer{};
    layer.sizes = ReadSizes(attention, feed_forward);
    const auto [hidden, heads, key_value_heads, head_size, intermediate, gated] = layer.sizes;
    layer.first_channel = model_.layers.empty() ? 0 : model_.channels();
    layer.source = ReadSource(field);
    if (!model_.compact) {
      layer.query = ReadDense(attention["query"], {hidden}, {heads, head_size}, layer.source);
      layer.key = ReadDense(attention["key"], {hidden}, {key_value_heads, head_size}, layer.source);
      layer.value = ReadDense(attention["value"], {hidden}, {key_value_heads, head_size}, layer.source);
      layer.attention_out = ReadDense(attention["output"], {heads, head_size}, {hidden}, layer.source);
      if (gated) layer.gate = ReadDense(feed_forward["gate"], {hidden}, {intermediate}, layer.source);
      layer.up = ReadDense(feed_forward["up"], {hidden}, {intermediate}, layer.source);
      layer.down = ReadDense(feed_forward["down"], {intermediate}, {hidden}, layer.source);
    }
    layer.attention = ReadResidual(attention, layer);
    layer.feed_forward = ReadResidual(feed_forward, layer);
    layer.query_norm = FindNorm(attention, "query_norm", {heads, head_size}, layer);
    layer.key_norm = FindNorm(attention, "key_norm", {key_value_heads, head_size}, layer);
    if (const auto rotary = attention.Find("rotary")) layer.rotary = ReadRotary(*rotary, head_size);
    if (const auto relative = attention.Find("relative")) ReadRelative(*relative, layer);
    layer.scale = attention["scale"].Finite();
    layer.mask_set = ReadMaskSet(attention, heads);
    if (const auto factor = FindFormula(attention, "row_factor", Scope::kTokens)) {
      layer.attention.row_factor = IndexAmongDistinct(attention["row_factor"].Dump(), row_factors_);
      if (layer.attention.row_factor == model_.row_factors.size()) model_.row_factors.push_back(*factor);
    }
    layer.activation = feed_forward["activation"].Choice(ActivationNames());
    model_.layers.push_back(std::move(layer));
  }

  void ReadCalibration(const Field& field) {
    Calibration& calibration = model_.calibration = {.record_into = field.Get("record_into", &Field::Text),
                                                     .key = field.Get("key", &Field::Text),
                                                     .means = field.Get("means", &Field::Floats),
                                                     .deviations = field.Get("deviations", &Field::Floats),
                                                     .fingerprint = field.Get("fingerprint", &Field::Text)};
    const size_t count = calibration.means.size();
    field.Require(count == calibration.deviations.size() && (count == 0 || count == model_.channels()),
                  Join("needs ", model_.channels(), " means and as many deviations, or none"));
    if (const auto path = field.Find("record_into")) {
      path->Require(!calibration.record_into.empty() && calibration.record_into.find('\0') == std::string::npos,
                    "must be the path of a file");
      Require(!model_.compact, "a compact model no longer holds the fp32 weights that calibration needs");
    }
  }

  void ReadSettings(const Field& field) {
    model_.skip_padding = field.Get("skip_padding", &Field::Flag);
    if (const auto limit = field.Find("max_seq_len")) model_.max_seq_len = limit->Count(0, INT64_MAX);
    const bool recording = !model_.calibration.record_into.empty();
    const Precision floating =
        field.Get("bfloat16", &Field::Flag) && !recording ? Precision::kBfloat16 : Precision::kFloat32;
    const Precision usual = field.Get("quantization", &Field::Flag) && !recording ? Precision::kInt8 : floating;
    for (LayerDescription& layer : model_.layers) layer.precision = usual;
    for (const Field& index : field.ItemsOf("float_layers")) {
      model_.layers[index.Index(model_.layers.size(), "layers")].precision = floating;
    }
  }

  void CheckStoredPrecisions(const Field& root) const {
    const std::vector<Field> layers = root["layers"].Items();
    for (size_t i = 0; i < layers.size(); ++i) {
      if (const auto stored = layers[i].Find("stored_precision")) {
        CheckStoredPrecision(Precision(stored->Choice(PrecisionNames())), model_.layers[i].precision);
      }
    }
  }

  StepDescription ReadStep(const Field& field, ValueShape in) {
    using Step = StepDescription;
    Step step{};
    step.kind = Step::Kind(
        field["op"].Choice({"norm", "dense", "activation", "scale", "softmax", "log_softmax", "l2_normalize", "pool"}));
    step.in = step.out = in;
    if (step.has_parameters()) step.source = ReadSource(field);
    if (step.kind == Step::kNorm) {
      step.norm = ReadNorm(field, {in.width}, step.source);
    } else if (step.kind == Step::kDense) {
      step.out.width = Size(field["units"]);
      if (!model_.compact) step.dense = ReadDense(field, {in.width}, {step.out.width}, step.source);
    } else if (step.kind == Step::kActivation) {
      step.activation = field["name"].Choice(ActivationNames());
    } else if (step.kind == Step::kScale) {
      step.factor = field["factor"].Finite();
    } else if (step.kind == Step::kL2Normalize) {
      step.epsilon = field.Get("epsilon", &Field::NotNegative);
      step.least_square = field.Get("least_square", &Field::NotNegative);
      step.least_norm = field.Get("least_norm", &Field::NotNegative);
      step.added = field.Get("added", &Field::NotNegative);
    } else if (step.kind == Step::kPool) {
      ReadPooling(field, step);
    }
    return step;
  }

  void ReadPooling(const Field& field, StepDescription& step) {
    field.Require(!step.in.pooled, "pools a value that is pooled already");
    step.out.pooled = true;
    step.pooling = StepDescription::Pooling(field["kind"].Choice({"first", "last", "sum", "max"}));
    if (step.pooling == StepDescription::kLast) {
      step.position = FindFormula(field, "position", Scope::kSequence);
    } else if (step.pooling == StepDescription::kSum) {
      step.token_weight = FindFormula(field, "weight", Scope::kTokens);
      step.divisor = FindFormula(field, "divisor", Scope::kSequence);
    } else if (step.pooling == StepDescription::kMax) {
      step.token_weight = FindFormula(field, "keep", Scope::kTokens);
      step.fill = static_cast<float>(field.Get("fill", &Field::Number, -INFINITY));
    }
  }

  void ReadLookup(const Field& field, size_t size) {
    const size_t table = ReadTable(field, size);
    model_.tables[table].rounded =
        model_.tables[table].rows >= kLargeTable &&
        std::ranges::any_of(model_.layers, [](auto& layer) { return layer.precision == Precision::kInt8; });
    const std::optional<Field> out_of_range = field.Find("out_of_range");
    model_.lookups.push_back({.table = table,
                              .index = ReadFormula(field["index"], Scope::kTokens),
                              .factor = field.Get("factor", &Field::Finite, 1),
                              .zero_if_out_of_range = out_of_range && out_of_range->Choice({"error", "zero"}) == 1});
  }

  void ReadInput(const Field& root) {
    const std::optional<Field> input = root.Find("input"), embeddings = root.Find("embeddings");
    root.Require(!input != !embeddings, "needs either an input or embeddings");
    if (input) {
      model_.sizing_input = {
          .kind = Formula::kInput, .input = UseInput(*input), .axes = {kBatch, kToken, std::nullopt}};
      return;
    }
    ValueShape shape{.width = Size((*embeddings)["size"]), .pooled = false};
    for (const Field& lookup : (*embeddings)["lookups"].Items()) ReadLookup(lookup, shape.width);
    const Formula* sizing = nullptr;
    for (const LookupDescription& lookup : model_.lookups) {
      if (!sizing) sizing = FirstInputWithBatchAndTokens(lookup.index);
    }
    embeddings->Require(sizing, "needs a lookup by an input that runs along the batch and the tokens");
    model_.sizing_input = *sizing;
    for (const Field& step : embeddings->ItemsOf("steps")) {
      shape = model_.embedding_steps.emplace_back(ReadStep(step, shape)).out;
      step.Require(!shape.pooled, "cannot pool");
    }
    embeddings->Require(shape.width == model_.hidden, "must end in hidden_size channels");
    model_.embedding_factor = FindFormula(*embeddings, "row_factor", Scope::kTokens);
  }

  void ReadHead(const Field& root) {
    for (const Field& field : root.ItemsOf("head")) {
      const size_t from = field["from"].Index(model_.head.size() + 1, "values before it");
      StepDescription& step = model_.head.emplace_back(ReadStep(field, model_.ShapeOf(from)));
      step.from = from;
      if (step.out.width >= kWideProduct) step.precision = model_.layers.back().precision;
    }
    for (const Field& value : root["outputs"].Items()) {
      model_.outputs.push_back(value.Index(model_.head.size() + 1, "values"));
    }
    root["outputs"].Require(!model_.outputs.empty(), "must not be empty");
  }

  void ReadRows(const Field& field) {
    model_.first_row_is_read = field.Get("first", &Field::Flag);
    for (const Field& mask : field.ItemsOf("masks")) model_.row_masks.push_back(ReadFormula(mask, Scope::kTokens));
    const bool pools_last = std::ranges::any_of(model_.head, &StepDescription::pools_last);
    model_.rows_are_known = model_.first_row_is_read || !model_.row_masks.empty() || pools_last;
    LayerDescription& last = model_.layers.back();
    last.folds_heads = model_.first_row_is_read && model_.row_masks.empty() && !pools_last && !last.key_norm &&
                       !last.rotary && !last.relative[kRelativeKeys] && !last.relative[kRelativeQueries];
  }

  Description model_{};
  std::vector<std::set<size_t>> mask_heads_;  // by mask, the numbers of heads of the layers that use it
  size_t formula_heads_ = 1;                  // of the formula that is being read
  std::map<std::vector<size_t>, size_t> mask_sets_;
  std::map<std::string, size_t> row_factors_;
  std::map<std::pair<std::string, size_t>, size_t> relative_indices_;
};

// Removes each View, and each Dense that is made of nothing else.
void RemoveParameters(nlohmann::json& value) {
  for (auto child = value.begin(); child != value.end();) {
    if (value.is_object() && (child->contains("strides") || child->contains("kernel"))) {
      child = value.erase(child);
    } else {
      if (child->is_structured()) RemoveParameters(*child);
      ++child;
    }
  }
}

}  // namespace

void CheckFormatVersion(int64_t version) {
  Require(version >= 1 && version <= kFormatVersion, "this model has format version ", version,
          ", and this release reads versions 1 to ", kFormatVersion, "; upgrade model-modifier");
}

void CheckStoredPrecision(Precision stored, Precision wanted) {
  Require(stored == wanted, "this compact model holds its weights only in ", NameOf(stored), ", not in ",
          NameOf(wanted), "; run replace on the original model again");
}

void Description::CheckWeights(Tensors given) const {
  Require(given.size() == weights.size(), "the description has ", weights.size(), " shapes for ", given.size(),
          " weights");
  for (size_t i = 0; i < weights.size(); ++i) {
    Require(given[i].type == weights[i].type && given[i].shape == weights[i].shape, "weight ", i, " is ", given[i].type,
            " ", given[i].shape, ", but must be ", weights[i].type, " ", weights[i].shape);
  }
}

Description ParseDescription(std::string_view json) { return Parser().Parse(Field::Parse(json)); }

std::string CompactDescription(std::string_view json, const std::vector<std::pair<const Source*, size_t>>& stored,
                               const std::vector<size_t>& sizes, bool calibrated) {
  const Description plain = ParseDescription(json);
  nlohmann::json root = nlohmann::json::parse(json);
  RemoveParameters(root);
  root["compact"] = true;
  root["weights"].clear();
  for (const size_t size : sizes) root["weights"].push_back({{"dtype", "uint8"}, {"shape", {size}}});
  for (const auto& [source, weight] : stored) root[nlohmann::json::json_pointer(source->pointer)]["stored"] = weight;
  for (size_t i = 0; i < plain.layers.size(); ++i) {
    root["layers"][i]["stored_precision"] = NameOf(plain.layers[i].precision);
    if (plain.layers[i].sizes.gated) root["layers"][i]["feed_forward"]["gate"] = nlohmann::json::object();
  }
  if (!calibrated) root.erase("calibration");
  return root.dump();
}

}  // namespace model_modifier
