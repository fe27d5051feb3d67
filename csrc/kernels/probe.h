// Runs single kernels on plain row-major arrays of any size: for the self-test, the tests and the Python module.
#pragma once

#include <vector>

#include "kernels/dense.h"

namespace model_modifier {

using Array = std::vector<float>;

// Values in [-1, 1) that depend on the seed alone.
Array RandomArray(size_t size, unsigned seed);

// x [rows, depth] · weights [depth, columns] + bias [columns]
Array RunDense(const Kernels& kernels, Precision precision, const Array& x, const Array& weights, const Array& bias);
// x [rows, channels] · stored weights, with all of their padded columns
Array RunDense(const Dense& dense, const Array& x);

struct AttentionOptions {
  Precision precision = Precision::kFloat32;
  Window reach = {};
  RelativeTerm relative[kRelativeTableCount] = {};
  size_t relative_rows = 0;
};

// One head: queries, keys and values are [length, head_size].
Array RunAttention(const Kernels& kernels, const Array& queries, const Array& keys, const Array& values,
                   size_t head_size, float scale, const std::vector<Mask>& masks, const AttentionOptions& options = {});

Array RunNorm(const Kernels& kernels, Array x, Array scale, Array shift, float epsilon);

Array RunActivation(const Kernels& kernels, size_t activation, Array x, Precision next = Precision::kFloat32);

Array RunSoftmax(const Kernels& kernels, Array x, bool logarithm);

// Whether two paths give the same results, up to rounding, on a small problem for each kernel.
bool Agree(const Kernels& kernels, const Kernels& trusted);

// Operations a second of this thread's plain multiply-add in that precision.
double MeasurePeak(const Kernels& kernels, Precision precision);

}  // namespace model_modifier
