// Elementwise expressions over the inputs of a call: masks, indices into tables, and the weights of a pooling.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "description/tensor.h"

namespace model_modifier {

// Keys run along kToken.
enum Axis { kBatch, kHead, kQuery, kToken, kAxisCount };
using ByAxis = std::array<size_t, kAxisCount>;

struct Operation {
  enum Kind { kElementwise, kScan, kReduction };  // the last two run along the tokens
  static constexpr size_t kAnyCount = 0;

  std::string_view name;
  size_t operands;
  Kind kind;
  // The operands are rows of `length` values, one after another. The result replaces the first, or its first value.
  void (*apply)(double* rows, size_t length);
};
std::span<const Operation> Operations();

struct Formula {
  enum Kind { kNumber, kInput, kPosition, kDistance, kSize, kOperation, kSteps, kLookup };

  Kind kind = kNumber;
  double number = 0;
  size_t input = 0;
  std::vector<std::optional<Axis>> axes = {};  // for each dimension of the input
  Axis axis = kToken;                          // of a position or a size
  const Operation* operation = nullptr;
  std::vector<double> thresholds = {}, values = {};  // of steps
  size_t table = 0;                                  // of a lookup
  std::vector<Formula> operands = {};

  // Whether the value may differ along `along`, for some inputs.
  bool Mentions(Axis along) const;
  // Such a formula runs along the distances from query to key, and along no axis but the heads.
  bool MentionsDistance() const;
};

// A float32 table, read in place.
struct TableView {
  const float* data;
  size_t rows, row_stride, column_stride;

  float At(size_t row, size_t column) const { return data[row * row_stride + column * column_stride]; }
  bool operator==(const TableView&) const = default;
};

// The inputs of one call.
struct Inputs {
  Tensors tensors;
  std::span<const TableView> tables;
  size_t batch, length;

  // The size of the input along an axis that `leaf`, of kind kInput, may run along.
  size_t SizeAlong(const Formula& leaf, Axis axis) const;
  // In elements, and 0 along the axes that are broadcast.
  ByAxis StridesOf(const Formula& leaf) const;
  // Throws unless each input that the formula reads broadcasts to this call. All else here relies on that.
  void Check(const Formula& formula, size_t heads = 1) const;
  bool Varies(const Formula& formula, Axis along) const;
};

// Evaluates formulas a row of tokens at a time. It serves one thread.
class Evaluator {
 public:
  explicit Evaluator(const Inputs& inputs) : inputs_(inputs) {}

  // A value for each token, or for each distance from 1 - length up. They last until the next call.
  std::span<const double> Row(const Formula& formula, size_t sequence, size_t head = 0, size_t query = 0);
  // For a formula that does not mention the tokens.
  double Value(const Formula& formula, size_t sequence) { return *Row(formula, sequence).data(); }

 private:
  void Evaluate(const Formula& formula, size_t slot);
  void Load(const Formula& leaf, double* row) const;

  const Inputs& inputs_;
  ByAxis place_{};
  size_t count_ = 0;  // of values in a row
  std::vector<double> stack_;
};

}  // namespace model_modifier
