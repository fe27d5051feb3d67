#include "description/formula.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace model_modifier {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <auto kFunction>
constexpr Operation Unary(std::string_view name) {
  return {name, 1, Operation::kElementwise,
          [](double* x, size_t length) { std::transform(x, x + length, x, kFunction); }};
}

template <auto kFunction>
constexpr Operation Binary(std::string_view name, size_t operands = 2) {
  return {name, operands, Operation::kElementwise,
          [](double* x, size_t length) { std::transform(x, x + length, x + length, x, kFunction); }};
}

template <auto kFunction, int kSignOfStart>
constexpr Operation Reduction(std::string_view name) {
  return {name, 1, Operation::kReduction, [](double* x, size_t length) {
            *x = std::accumulate(x, x + length, kSignOfStart ? kSignOfStart * kInfinity : 0.0, kFunction);
          }};
}

// NaN wins.
constexpr auto kLesser = [](double a, double b) { return b < a || b != b ? b : a; };
constexpr auto kGreater = [](double a, double b) { return b > a || b != b ? b : a; };

void Where(double* x, size_t length) {
  for (size_t i = 0; i < length; ++i) x[i] = x[i] != 0 ? x[length + i] : x[2 * length + i];
}

constexpr Operation kOperations[] = {
    Binary<std::plus<double>{}>("add", Operation::kAnyCount),
    Binary<std::multiplies<double>{}>("multiply", Operation::kAnyCount),
    Binary<std::minus<double>{}>("subtract"),
    Binary<std::divides<double>{}>("divide"),
    Binary<[](double a, double b) { return std::pow(a, b); }>("power"),
    Binary<kLesser>("minimum"),
    Binary<kGreater>("maximum"),
    Binary<std::equal_to<double>{}>("equal"),
    Binary<std::not_equal_to<double>{}>("not_equal"),
    Binary<std::less<double>{}>("less"),
    Binary<std::less_equal<double>{}>("less_equal"),
    Binary<std::logical_and<double>{}>("and"),
    Binary<std::logical_or<double>{}>("or"),
    Unary<std::logical_not<double>{}>("not"),
    Unary<[](double a) { return std::abs(a); }>("abs"),
    Unary<[](double a) { return std::log(a); }>("log"),
    Unary<[](double a) { return std::exp(a); }>("exp"),
    Unary<[](double a) { return std::floor(a); }>("floor"),
    Unary<[](double a) { return std::trunc(a); }>("truncate"),
    {"where", 3, Operation::kElementwise, Where},
    {"cumsum", 1, Operation::kScan, [](double* x, size_t length) { std::partial_sum(x, x + length, x); }},
    Reduction<std::plus<double>{}, 0>("sum"),
    Reduction<kGreater, -1>("max"),
    Reduction<kLesser, 1>("min"),
    {"argmax", 1, Operation::kReduction, [](double* x, size_t length) { *x = std::max_element(x, x + length) - x; }},
};

// Whether the formula differs along an axis, given whether each of its inputs does.
template <class InputVaries>
bool VariesAlong(const Formula& formula, Axis along, const InputVaries& input_varies) {
  if (formula.kind == Formula::kInput) return input_varies(formula);
  if (formula.kind == Formula::kPosition) return formula.axis == along;
  if (formula.kind == Formula::kLookup && along == kHead) return true;
  if (along == kToken && formula.operation && formula.operation->kind != Operation::kElementwise) {
    return formula.operation->kind == Operation::kScan;
  }
  return std::ranges::any_of(formula.operands,
                             [&](const Formula& operand) { return VariesAlong(operand, along, input_varies); });
}

// Calls visit(size, axis) for each dimension of a leaf's input, from the last.
template <class Visit>
void ForEachDimension(const Formula& leaf, const Shape& shape, const Visit& visit) {
  for (size_t i = 1; i <= std::min(shape.rank, leaf.axes.size()); ++i) {
    visit(shape.sizes[shape.rank - i], leaf.axes[leaf.axes.size() - i]);
  }
}

}  // namespace

std::span<const Operation> Operations() { return kOperations; }

bool Formula::Mentions(Axis along) const {
  return VariesAlong(*this, along, [&](const Formula& leaf) { return std::ranges::count(leaf.axes, along) > 0; });
}

bool Formula::MentionsDistance() const {
  return kind == kDistance || std::ranges::any_of(operands, &Formula::MentionsDistance);
}

size_t Inputs::SizeAlong(const Formula& leaf, Axis along) const {
  size_t found = 1;
  ForEachDimension(leaf, tensors[leaf.input].shape, [&](size_t size, std::optional<Axis> axis) {
    if (axis == along) found = size;
  });
  return found;
}

ByAxis Inputs::StridesOf(const Formula& leaf) const {
  ByAxis strides{};
  size_t stride = 1;
  ForEachDimension(leaf, tensors[leaf.input].shape, [&](size_t size, std::optional<Axis> axis) {
    if (size != 1) strides[*axis] = stride;
    stride *= size;
  });
  return strides;
}

void Inputs::Check(const Formula& formula, size_t heads) const {
  for (const Formula& operand : formula.operands) Check(operand, heads);
  if (formula.kind != Formula::kInput) return;
  const ByAxis sizes = {batch, heads, length, length};
  const Shape& shape = tensors[formula.input].shape;
  bool fits = shape.rank <= formula.axes.size();
  ForEachDimension(formula, shape,
                   [&](size_t size, std::optional<Axis> axis) { fits &= size == 1 || (axis && size == sizes[*axis]); });
  if (fits) return;
  Shape full;
  for (const std::optional<Axis> axis : formula.axes) full.Append(axis ? sizes[*axis] : 1);
  Refuse("input ", formula.input, " of shape ", shape, " cannot be broadcast to ", full);
}

bool Inputs::Varies(const Formula& formula, Axis along) const {
  return VariesAlong(formula, along, [&](const Formula& leaf) { return SizeAlong(leaf, along) != 1; });
}

std::span<const double> Evaluator::Row(const Formula& formula, size_t sequence, size_t head, size_t query) {
  place_ = {sequence, head, query, 0};
  count_ = inputs_.length && formula.MentionsDistance() ? 2 * inputs_.length - 1 : inputs_.length;
  Evaluate(formula, 0);
  return {stack_.data(), count_};
}

// Leaves the result in row `slot` of the stack, and uses the rows above it. Without tokens, a row still has one value.
void Evaluator::Evaluate(const Formula& formula, size_t slot) {
  const size_t length = inputs_.length, width = std::max<size_t>(count_, 1);
  if (stack_.size() < (slot + 1) * width) stack_.resize((slot + 4) * width);
  const auto row = [&] { return stack_.data() + slot * width; };
  const auto fill = [&](double value) { std::fill_n(row(), width, value); };
  switch (formula.kind) {
    case Formula::kNumber:
      return fill(formula.number);
    case Formula::kSize:
      return fill(formula.axis == kBatch ? inputs_.batch : length);
    case Formula::kPosition:
      return formula.axis == kToken ? std::iota(row(), row() + width, 0) : fill(place_[formula.axis]);
    case Formula::kInput:
      return Load(formula, row());
    case Formula::kDistance:
      return std::iota(row(), row() + width, 1 - static_cast<double>(length));
    case Formula::kSteps:
      Evaluate(formula.operands[0], slot);
      for (double& x : std::span(row(), width)) {
        x = formula.values[std::ranges::upper_bound(formula.thresholds, x) - formula.thresholds.begin()];
      }
      return;
    case Formula::kLookup:
      Evaluate(formula.operands[0], slot);
      for (const TableView& table = inputs_.tables[formula.table]; double& x : std::span(row(), count_)) {
        Require(x > -1 && x < table.rows, "index ", x, " is not in [0, ", table.rows, ")");
        x = table.At(static_cast<size_t>(x), place_[kHead]);
      }
      return;
    case Formula::kOperation:
      break;
  }
  const Operation& operation = *formula.operation;
  const bool folds = operation.operands == Operation::kAnyCount;
  for (size_t i = 0; i < formula.operands.size(); ++i) {
    Evaluate(formula.operands[i], slot + (folds ? std::min<size_t>(i, 1) : i));
    if (folds && i > 0) operation.apply(row(), width);
  }
  if (!folds) operation.apply(row(), operation.kind == Operation::kElementwise ? width : count_);
  if (operation.kind == Operation::kReduction) fill(*row());
}

void Evaluator::Load(const Formula& leaf, double* row) const {
  const TensorView& tensor = inputs_.tensors[leaf.input];
  const ByAxis strides = inputs_.StridesOf(leaf);
  const size_t first = std::inner_product(strides.begin(), strides.end(), place_.begin(), size_t{0});
  const size_t count = tensor.shape.elements() ? std::max<size_t>(count_, 1) : 0;
  const auto load = [&]<class T>(T) {
    for (size_t i = 0; i < count; ++i) row[i] = static_cast<const T*>(tensor.data)[first + i * strides[kToken]];
  };
  switch (tensor.type) {
    case DataType::kFloat32:
      return load(float{});
    case DataType::kInt32:
      return load(int32_t{});
    case DataType::kInt64:
      return load(int64_t{});
    case DataType::kUint8:
    case DataType::kBool:
      return load(uint8_t{});
  }
}

}  // namespace model_modifier
