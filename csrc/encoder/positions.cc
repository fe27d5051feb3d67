#include "encoder/positions.h"

#include <algorithm>
#include <cmath>

#include "encoder/tiling.h"

namespace model_modifier {

Positions::Positions(const Call& call) : call_(call) {
  rotations_.reserve(call.description.layers.size());  // so that pointers into it last
  for (const LayerDescription& layer : call.description.layers) {
    const Rotation*& own = rotation_of_.emplace_back();
    if (!layer.rotary) continue;
    const auto found =
        std::ranges::find_if(rotations_, [&](auto& other) { return AreAlike(*other.rotary, *layer.rotary); });
    own = found != rotations_.end() ? &*found : &rotations_.emplace_back(Evaluate(*layer.rotary));
  }
  Evaluator evaluator(call.inputs);
  for (const auto& [formula, rows] : call.description.relative_indices) {
    call.inputs.Check(formula);
    std::vector<int32_t>& indices = indices_.emplace_back();
    for (const double index : evaluator.Row(formula, 0)) {
      Require(index > -1 && index < rows, "the relative index ", index, " is not in [0, ", rows, ")");
      indices.push_back(static_cast<int32_t>(index));
    }
  }
}

// Layers often hold copies of the same frequencies, so those are compared by value.
bool Positions::AreAlike(const RotaryDescription& a, const RotaryDescription& b) const {
  if (a.interleaved != b.interleaved || a.size != b.size || a.factor != b.factor || !a.frequencies != !b.frequencies)
    return false;
  const std::span<const TableView> tables = call_.inputs.tables;
  if (!a.frequencies) return tables[a.cos] == tables[b.cos] && tables[a.sin] == tables[b.sin];
  for (size_t pair = 0; pair < a.size / 2; ++pair) {
    if (tables[*a.frequencies].At(0, pair) != tables[*b.frequencies].At(0, pair)) return false;
  }
  return true;
}

Positions::Rotation Positions::Evaluate(const RotaryDescription& rotary) const {
  const std::span<const TableView> tables = call_.inputs.tables;
  const size_t length = call_.inputs.length, size = rotary.size, pairs = size / 2;
  if (!rotary.frequencies) {
    Require(length <= tables[rotary.cos].rows, "the input has length ", length,
            ", but the model has rotary positions for ", tables[rotary.cos].rows);
  }
  std::vector<float> values(length * 2 * size), squares(length);
  ForEachRow(call_.team, length, [&](size_t position, size_t) {
    float *cosines = &values[position * 2 * size], *sines = cosines + size, largest = 1;
    for (size_t pair = 0; pair < pairs; ++pair) {
      float cos, sin;
      if (rotary.frequencies) {
        const float angle = static_cast<float>(position) * tables[*rotary.frequencies].At(0, pair);
        cos = std::cos(angle), sin = std::sin(angle);
      } else {
        cos = tables[rotary.cos].At(position, pair), sin = tables[rotary.sin].At(position, pair);
      }
      cos *= rotary.factor, sin *= rotary.factor;
      const size_t x = rotary.interleaved ? 2 * pair : pair, y = rotary.interleaved ? x + 1 : x + pairs;
      cosines[x] = cosines[y] = cos;
      sines[x] = -sin, sines[y] = sin;
      largest = std::max(largest, cos * cos + sin * sin);
    }
    squares[position] = largest;
  });
  return {.rotary = &rotary, .values = std::move(values), .gain = length ? std::sqrt(std::ranges::max(squares)) : 1};
}

Rotary Positions::RotaryAt(size_t layer, size_t position) const {
  const auto& [rotary, values, gain] = *rotation_of_[layer];
  const float* cos = &values[position * 2 * rotary->size];
  return {.cos = cos, .sin = cos + rotary->size, .size = rotary->size, .interleaved = rotary->interleaved};
}

}  // namespace model_modifier
