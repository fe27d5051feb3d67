// What all parts of one call share.
#pragma once

#include "encoder/model.h"

namespace model_modifier {

struct Call {
  const Model& model;
  const Description& description;
  const Inputs& inputs;
  Tensors weights;
  Team& team;
};

}  // namespace model_modifier
