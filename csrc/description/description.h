// What a model computes and where its parameters lie. docs/op.md gives the JSON that these structs are read from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "description/formula.h"
#include "kernels/kernels.h"

namespace model_modifier {

inline constexpr int kFormatVersion = 2;

using Extents = std::array<size_t, 3>;

// A parameter as a strided part of a float32 weight. Its shape is filled up with trailing ones.
struct View {
  std::optional<size_t> weight;  // none if the parameter is absent
  size_t offset = 0;
  Extents shape{}, strides{};
};

// Where the parameters of a table, a layer or a step come from: views or, in a compact model, one weight of bytes.
struct Source {
  std::string pointer;  // to its object in the JSON
  std::vector<View> views = {};
  std::optional<size_t> stored = {};
};

struct DenseDescription {
  View kernel, bias;
};

struct NormDescription {
  size_t groups, size;  // each group of channels is normalised by itself: the heads, or else the whole row
  bool centred;
  float epsilon, scale_offset;
  View scale, shift;
};

// The four products of a layer. Query, key and value are one, with columns [query | key | value], each padded.
// So are gate and up, which take turns: kBlock columns of the gate, then the same ones of up.
enum Part { kQkv, kAttentionOut, kUp, kDown, kPartCount };

struct LayerSizes {
  size_t hidden, heads, key_value_heads, head_size, intermediate;
  bool gated;

  size_t inner() const { return heads * head_size; }
  size_t KeyValueHead(size_t head) const { return head / (heads / key_value_heads); }
  size_t first_key_column() const { return Padded(inner()); }
  size_t first_value_column() const { return first_key_column() + Padded(key_value_heads * head_size); }
  size_t Depth(Part part) const { return part == kAttentionOut ? inner() : part == kDown ? intermediate : hidden; }
  size_t PaddedColumns(Part part) const {
    if (part == kQkv) return first_value_column() + Padded(key_value_heads * head_size);
    return part == kUp ? (1 + gated) * Padded(intermediate) : Padded(hidden);
  }
  // Calibration numbers a layer's channels through the inputs of its parts.
  size_t FirstChannel(Part part) const {
    return part == kQkv ? 0 : FirstChannel(Part(part - 1)) + Depth(Part(part - 1));
  }
  size_t channels() const { return FirstChannel(kPartCount); }
};

// x = norm_after(x + row_factor · layer_scale · output_norm(sublayer(norm_before(x))))
struct Residual {
  std::optional<size_t> norm_before, output_norm, norm_after;  // among the layer's norms
  View layer_scale;
  std::optional<size_t> row_factor;
};

struct RotaryDescription {
  bool interleaved;
  size_t size;
  float factor;
  // Tables: one row of frequencies, or else a row for each position in both of the others.
  std::optional<size_t> frequencies;
  size_t cos, sin;
};

struct RelativeDescription {
  View table;
  size_t index;  // among Description::relative_indices
  float scale;
};

struct LayerDescription {
  LayerSizes sizes;
  Precision precision;
  size_t first_channel;  // among those of all layers

  DenseDescription query, key, value, attention_out;
  float scale;
  std::optional<size_t> query_norm, key_norm;
  std::optional<RotaryDescription> rotary;
  size_t relative_rows;
  std::optional<RelativeDescription> relative[kRelativeTableCount];
  size_t mask_set;
  bool folds_heads;  // whether it has one query, and nothing but projections between its input and its keys

  DenseDescription gate, up, down;
  size_t activation;

  std::vector<NormDescription> norms;
  Residual attention, feed_forward;
  Source source;
};

// The width of a row, and whether there is one for each sequence rather than for each token.
struct ValueShape {
  size_t width;
  bool pooled;
};

// A step of the embeddings or of the head. Only the fields of its own kind are set.
struct StepDescription {
  enum Kind { kNorm, kDense, kActivation, kScale, kSoftmax, kLogSoftmax, kL2Normalize, kPool };
  enum Pooling { kFirst, kLast, kSum, kMax };

  Kind kind;
  size_t from;  // in the head, the value that it reads
  ValueShape in, out;
  Source source;

  NormDescription norm;
  DenseDescription dense;
  Precision precision;
  size_t activation;
  float factor;
  float epsilon, least_square, least_norm, added;

  Pooling pooling;
  std::optional<Formula> position, token_weight, divisor;  // a maximum keeps the tokens whose weight is not 0
  float fill;

  bool has_parameters() const { return kind == kNorm || kind == kDense; }
  bool pools_last() const { return kind == kPool && pooling == kLast; }
};

struct TableDescription {
  View view;
  size_t rows, size;
  bool rounded;  // to 12 bits a value
  Source source;
};

struct LookupDescription {
  size_t table;
  Formula index;
  float factor;
  bool zero_if_out_of_range;
};

struct MaskDescription {
  MaskKind kind;
  float value;
  Formula formula;
  size_t heads;  // of the layers that use it
  Window window = {};
  float outside = 0;
};

struct RelativeIndex {
  Formula formula;
  size_t rows;
};

struct CheckDescription {
  Formula holds;
  std::string message;
};

struct WeightDescription {
  DataType type;
  Shape shape;
  bool packed = false, looked_up = false;  // whether a layer or a step is made from it, and whether a table is
};

struct Calibration {
  std::string record_into, key;
  std::vector<float> means, deviations;  // for the channels of all layers, or empty
  std::string fingerprint;
};

struct Description {
  bool compact;
  std::vector<WeightDescription> weights;
  size_t hidden, input_count;
  std::vector<TableDescription> tables;  // of the embeddings, of formulas and of rotary positions

  Formula sizing_input;  // the input that gives the batch size and the length. Without lookups, the hidden states.
  std::vector<LookupDescription> lookups;
  std::vector<StepDescription> embedding_steps;
  std::optional<Formula> embedding_factor;  // multiplies each row after those steps
  std::vector<CheckDescription> checks;

  std::vector<MaskDescription> masks;
  std::vector<std::vector<size_t>> mask_sets;   // the distinct lists of masks that layers have
  std::vector<Formula> row_factors;             // likewise
  std::vector<RelativeIndex> relative_indices;  // likewise
  std::vector<LayerDescription> layers;

  std::vector<StepDescription> head;
  std::vector<size_t> outputs;

  // Which rows are read: see "Rows" in docs/op.md.
  bool rows_are_known, first_row_is_read, skip_padding;
  std::vector<Formula> row_masks;

  size_t max_seq_len;
  Calibration calibration;

  size_t channels() const { return layers.back().first_channel + layers.back().sizes.channels(); }
  ValueShape ShapeOf(size_t value) const { return value ? head[value - 1].out : ValueShape{hidden, false}; }
  // Throws unless these are the weights that it describes.
  void CheckWeights(Tensors given) const;
  void CheckInputCount(size_t given) const {
    Require(given >= input_count, "the model reads ", input_count, " inputs, but got ", given);
  }
};

// Throws unless this release reads that version.
void CheckFormatVersion(int64_t version);

// Throws std::invalid_argument, with the path of what is wrong.
Description ParseDescription(std::string_view json);

// Throws unless a compact layer that is stored in one precision can run in the other.
void CheckStoredPrecision(Precision stored, Precision wanted);

// The JSON of the compact model whose weights have `sizes` bytes. `stored` pairs each source with its weight.
std::string CompactDescription(std::string_view json, const std::vector<std::pair<const Source*, size_t>>& stored,
                               const std::vector<size_t>& sizes, bool calibrated);

}  // namespace model_modifier
