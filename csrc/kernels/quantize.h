// Rounds weights to int8.
#pragma once

#include "kernels/dense.h"

namespace model_modifier {

// Fills all of `stored`, whose bias it adjusts. Overwrites `weights`.
void Quantize(float* weights, ChannelHints hints, const StoredDense& stored);

// The reverse, as LoadDense describes it. `out` has the stored bias already.
void Dequantize(const StoredDense& stored, size_t first_column, Rows out);

}  // namespace model_modifier
