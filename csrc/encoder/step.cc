#include "encoder/step.h"

#include <algorithm>
#include <cmath>

#include "encoder/tiling.h"
#include "encoder/workspace.h"

namespace model_modifier {
namespace {

StoredDense DenseOf(const StepDescription& step, const std::byte* data) {
  return StoredDense::Of(step.precision, step.in.width, step.out.width, const_cast<std::byte*>(data));
}

void ApplyDense(const Dense& dense, Rows in, size_t rows, Rows out, Team& team) {
  const Workspace encoded(dense.OperandBytes(rows));
  const Operand operand = dense.OperandIn(encoded.data(), rows);
  ForEachRowGroup(team, rows, [&](RowGroup group, size_t) {
    dense.Encode(in.From(group.first, 0), group.first, group.count, 0, dense.depth(), operand);
  });
  Multiply(team, dense, operand, rows, 0, dense.columns(), out, /*accumulate=*/false);
}

void L2Normalize(const StepDescription& step, const float* in, float* out) {
  const float norm = L2Norm(in, step.in.width);
  const float squares = std::max(norm * norm + step.epsilon, step.least_square);
  const float divisor = std::max(std::sqrt(squares), step.least_norm) + step.added;
  std::transform(in, in + step.in.width, out, [=](float value) { return value / divisor; });
}

}  // namespace

size_t StoredStepBytes(const StepDescription& step) {
  return step.kind == StepDescription::kNorm ? sizeof(float) * NormWeights::StoredFloats(step.norm)
                                             : DenseOf(step, nullptr).Bytes();
}

void StoreStep(const StepDescription& step, Tensors weights, std::byte* zeroed) {
  if (step.kind == StepDescription::kNorm) {
    return NormWeights::Store(step.norm, weights, reinterpret_cast<float*>(zeroed));
  }
  const StoredDense stored = DenseOf(step, zeroed);
  const Memory memory(sizeof(float) * (stored.depth + 1) * stored.columns);
  const Rows kernel{memory.floats(), stored.columns};
  CopyView(step.dense.kernel, weights, kernel.data, {kernel.stride, 1});
  CopyView(step.dense.bias, weights, kernel[stored.depth], {1});
  StoreDense(kernel.data, kernel[stored.depth], {}, stored);
}

StepWeights::StepWeights(const Kernels& kernels, const StepDescription& step, std::span<const std::byte> stored) {
  Require(stored.size() == StoredStepBytes(step), "the compact weights of ", step.source.pointer,
          " are of other sizes than the model states");
  if (step.kind == StepDescription::kNorm) {
    norm.emplace(step.norm, reinterpret_cast<const float*>(stored.data()));
  } else {
    dense.emplace(kernels, DenseOf(step, stored.data()));
  }
}

void ApplyStep(const Kernels& kernels, const StepDescription& step, const StepWeights* weights, Rows in, size_t rows,
               Rows out, Team& team) {
  using Step = StepDescription;
  if (step.kind == Step::kDense) return ApplyDense(*weights->dense, in, rows, out, team);
  const size_t width = step.in.width;
  ForEachRow(team, rows, [&](size_t row, size_t) {
    const float* from = in[row];
    float* to = out[row];
    if (step.kind == Step::kNorm) {
      weights->norm->Apply(kernels, step.norm, from, to);
    } else if (step.kind == Step::kActivation) {
      if (from != to) std::copy_n(from, Padded(width), to);
      kernels.activations[step.activation].apply(to, nullptr, Padded(width));
    } else if (step.kind == Step::kScale) {
      std::transform(from, from + width, to, [factor = step.factor](float value) { return value * factor; });
    } else if (step.kind == Step::kL2Normalize) {
      L2Normalize(step, from, to);
    } else {
      kernels.softmax(from, width, step.kind == Step::kLogSoftmax, to);
    }
    std::fill(to + width, to + Padded(width), 0.0f);
  });
}

}  // namespace model_modifier
