// Rounds weights to int8.
#pragma once

#include "kernels/dense.h"

namespace model_modifier {

// Fills all of `stored`, whose bias it adjusts. Overwrites `weights`.
void Quantize(float* weights, ChannelHints hints, const StoredDense& stored);

}  // namespace model_modifier
