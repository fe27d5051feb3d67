// What the layers need to know of the positions in one call: rotary angles, and the rows of relative tables.
#pragma once

#include "encoder/call.h"

namespace model_modifier {

class Positions {
 public:
  // Throws if the input is too long for a table.
  explicit Positions(const Call& call);

  // For a layer that has rotary positions.
  Rotary RotaryAt(size_t layer, size_t position) const;
  // The most that they multiply an L2 norm by: 1 for a layer without them.
  float RotaryGain(size_t layer) const { return rotation_of_[layer] ? rotation_of_[layer]->gain : 1; }
  // Points at the index for a distance of 0.
  const int32_t* IndicesOf(const RelativeDescription& term) const {
    return indices_[term.index].data() + call_.inputs.length - 1;
  }

 private:
  struct Rotation {
    const RotaryDescription* rotary;
    std::vector<float> values;  // [length, 2, size]: cos and sin, as the kernel takes them
    float gain;
  };

  bool AreAlike(const RotaryDescription& a, const RotaryDescription& b) const;
  Rotation Evaluate(const RotaryDescription& rotary) const;

  const Call& call_;
  std::vector<Rotation> rotations_;            // the distinct ones
  std::vector<const Rotation*> rotation_of_;   // by layer
  std::vector<std::vector<int32_t>> indices_;  // as in Description::relative_indices
};

}  // namespace model_modifier
