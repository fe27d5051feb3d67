// A layer's parameters in one run of bytes that suits every CPU. Packing starts from it, and compact models keep it.
//
//   header    16 uint32: "BERT", format version, precision, hidden, heads, head size, intermediate, zeros
//   norms     float [4, padded hidden]: scale and shift of norm₁, then of norm₂
//   key size  float [2, padded heads]: for each head, the norms of the key kernel and of the key bias
//   dense     a StoredDense for each Part
#pragma once

#include <array>

#include "encoder/architecture.h"
#include "kernels/dense.h"

namespace model_modifier {

// In the order of docs/op.md.
enum Parameter {
  kQueryKernel,
  kQueryBias,
  kKeyKernel,
  kKeyBias,
  kValueKernel,
  kValueBias,
  kAttentionOutKernel,
  kAttentionOutBias,
  kNorm1Scale,
  kNorm1Shift,
  kUpKernel,
  kUpBias,
  kDownKernel,
  kDownBias,
  kNorm2Scale,
  kNorm2Shift,
  kParameterCount
};

using Extents = std::array<size_t, 3>;
// A parameter's shape, with trailing ones.
Extents ExtentsOf(const Architecture& architecture, Parameter parameter);

struct View {
  const float* data;  // null if the parameter is absent
  Extents strides;
};

struct LayerSource {
  View parameters[kParameterCount];
  ChannelHints calibration;  // over all of the layer's channels
};

class StoredLayer {
 public:
  static size_t Bytes(const Architecture& architecture, Precision precision);

  // Writes a layer into Bytes() zeroed bytes.
  static StoredLayer Write(const Architecture& architecture, Precision precision, const LayerSource& source,
                           std::byte* data);
  // Throws std::invalid_argument unless the bytes are a layer of these sizes and this precision.
  static StoredLayer Read(const Architecture& architecture, Precision precision, const std::byte* data, size_t size);

  float* norm_scale(size_t norm) const;
  float* norm_shift(size_t norm) const { return norm_scale(norm) + Padded(architecture_.hidden); }
  float* key_kernel_norms() const { return norm_scale(2); }
  float* key_bias_norms() const { return key_kernel_norms() + Padded(architecture_.heads); }
  StoredDense dense(Part part) const;
  const Architecture& architecture() const { return architecture_; }

 private:
  StoredLayer(const Architecture& architecture, Precision precision, std::byte* data)
      : architecture_(architecture), precision_(precision), data_(data) {}

  Architecture architecture_;
  Precision precision_;
  std::byte* data_;
};

}  // namespace model_modifier
