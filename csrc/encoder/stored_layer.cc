#include "encoder/stored_layer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

#include "kernels/dispatch.h"
#include "kernels/memory.h"

namespace model_modifier {
namespace {

struct Header {
  uint32_t magic, version, precision, hidden, heads, head_size, intermediate, zeros[9];
};

Header HeaderOf(const Architecture& a, Precision precision) {
  const auto word = [](auto value) { return static_cast<uint32_t>(value); };
  return {0x54524542, 1, word(precision), word(a.hidden), word(a.heads), word(a.head_size), word(a.intermediate), {}};
}

size_t DenseOffset(const Architecture& a, Precision precision, Part part) {
  size_t offset = sizeof(Header) + sizeof(float) * (4 * Padded(a.hidden) + 2 * Padded(a.heads));
  for (int p = 0; p < part; ++p) {
    offset += StoredDense{precision, Padded(a.Depth(Part(p))), a.PaddedColumns(Part(p)), nullptr}.Bytes();
  }
  return offset;
}

// out[i·s₀ + j·s₁ + k·s₂] = view(i, j, k), or `absent`.
void Copy(View view, Extents extents, float absent, float* out, Extents out_strides) {
  if (!view.data) view = {&absent, {}};
  Extents strides = view.strides;
  while (extents[2] == 1 && extents != Extents{1, 1, 1}) {  // so that the innermost loop is a long one
    for (Extents* axes : {&extents, &strides, &out_strides}) std::rotate(axes->begin(), axes->begin() + 2, axes->end());
  }
  for (size_t i = 0; i < extents[0]; ++i) {
    for (size_t j = 0; j < extents[1]; ++j) {
      float* to = out + i * out_strides[0] + j * out_strides[1];
      const float* from = view.data + i * strides[0] + j * strides[1];
      for (size_t k = 0; k < extents[2]; ++k) to[k * out_strides[2]] = from[k * strides[2]];
    }
  }
}

class Writer {
 public:
  Writer(const StoredLayer& layer, const LayerSource& source)
      : layer_(layer), a_(layer.architecture()), source_(source) {}

  void WriteNorm(size_t norm, Parameter scale) const {
    CopyParameter(scale, layer_.norm_scale(norm), {1, 0, 0}, /*absent=*/1);
    CopyParameter(scale + 1, layer_.norm_shift(norm), {1, 0, 0});
  }

  void WriteDense(Part part, Parameter kernel) const {
    const StoredDense stored = layer_.dense(part);
    const Memory memory(sizeof(float) * (stored.depth + 1) * stored.columns);
    const Rows weights{memory.floats(), stored.columns};
    float* bias = weights[stored.depth];
    if (part == kQkv) {
      for (size_t i = 0; i < 3; ++i) {
        const size_t column = i * Padded(a_.inner());
        CopyParameter(kQueryKernel + 2 * i, weights.data + column, {weights.stride, a_.head_size, 1});
        CopyParameter(kQueryBias + 2 * i, bias + column, {a_.head_size, 1, 0});
      }
      MeasureKeys(weights.From(0, Padded(a_.inner())), bias + Padded(a_.inner()));
    } else {
      CopyParameter(kernel, weights.data,
                    part == kAttentionOut ? Extents{a_.head_size * weights.stride, weights.stride, 1}
                                          : Extents{weights.stride, 1, 0});
      CopyParameter(kernel + 1, bias, {1, 0, 0});
    }
    StoreDense(weights.data, bias, source_.calibration.Slice(a_.FirstChannel(part), a_.Depth(part)), stored);
  }

 private:
  void CopyParameter(size_t parameter, float* out, Extents strides, float absent = 0) const {
    Copy(source_.parameters[parameter], ExtentsOf(a_, Parameter(parameter)), absent, out, strides);
  }

  void MeasureKeys(Rows kernel, const float* bias) const {
    std::vector<float> squares(a_.inner());
    for (size_t k = 0; k < a_.hidden; ++k) {
      for (size_t c = 0; c < squares.size(); ++c) squares[c] += kernel[k][c] * kernel[k][c];
    }
    for (size_t head = 0; head < a_.heads; ++head) {
      float kernel_squares = 0, bias_squares = 0;
      for (size_t c = head * a_.head_size; c < (head + 1) * a_.head_size; ++c) {
        kernel_squares += squares[c];
        bias_squares += bias[c] * bias[c];
      }
      layer_.key_kernel_norms()[head] = std::sqrt(kernel_squares);
      layer_.key_bias_norms()[head] = std::sqrt(bias_squares);
    }
  }

  const StoredLayer& layer_;
  const Architecture& a_;
  const LayerSource& source_;
};

}  // namespace

Extents ExtentsOf(const Architecture& a, Parameter parameter) {
  if (parameter < kAttentionOutKernel) {
    return parameter % 2 ? Extents{a.heads, a.head_size, 1} : Extents{a.hidden, a.heads, a.head_size};
  }
  if (parameter == kAttentionOutKernel) return {a.heads, a.head_size, a.hidden};
  if (parameter == kUpKernel) return {a.hidden, a.intermediate, 1};
  if (parameter == kDownKernel) return {a.intermediate, a.hidden, 1};
  return {parameter == kUpBias ? a.intermediate : a.hidden, 1, 1};
}

size_t StoredLayer::Bytes(const Architecture& architecture, Precision precision) {
  return DenseOffset(architecture, precision, kPartCount);
}

StoredLayer StoredLayer::Write(const Architecture& architecture, Precision precision, const LayerSource& source,
                               std::byte* data) {
  const Header header = HeaderOf(architecture, precision);
  std::memcpy(data, &header, sizeof header);
  const StoredLayer layer(architecture, precision, data);
  const Writer writer(layer, source);
  writer.WriteNorm(0, kNorm1Scale);
  writer.WriteNorm(1, kNorm2Scale);
  writer.WriteDense(kQkv, kQueryKernel);
  writer.WriteDense(kAttentionOut, kAttentionOutKernel);
  writer.WriteDense(kUp, kUpKernel);
  writer.WriteDense(kDown, kDownKernel);
  return layer;
}

StoredLayer StoredLayer::Read(const Architecture& architecture, Precision precision, const std::byte* data,
                              size_t size) {
  const Header expected = HeaderOf(architecture, precision);
  Header header{};
  if (size >= sizeof header) std::memcpy(&header, data, sizeof header);
  if (header.magic != expected.magic) throw std::invalid_argument("these are not the bytes of a compact layer");
  if (header.version != expected.version) {
    throw std::invalid_argument("the compact weights have format version " + std::to_string(header.version) +
                                ", which this release cannot read; upgrade model-modifier");
  }
  if (header.precision != expected.precision && header.precision < kPrecisionCount) {
    throw std::invalid_argument(std::string("this compact model holds its weights only in ") +
                                NameOf(Precision(header.precision)) + ", not in " + NameOf(precision) +
                                "; run replace on the original model again");
  }
  if (std::memcmp(&header, &expected, sizeof header) != 0 || size != Bytes(architecture, precision)) {
    throw std::invalid_argument("the compact weights are of other sizes than the op's attributes state");
  }
  return StoredLayer(architecture, precision, const_cast<std::byte*>(data));
}

float* StoredLayer::norm_scale(size_t norm) const {
  return reinterpret_cast<float*>(data_ + sizeof(Header)) + 2 * norm * Padded(architecture_.hidden);
}

StoredDense StoredLayer::dense(Part part) const {
  return {precision_, Padded(architecture_.Depth(part)), architecture_.PaddedColumns(part),
          data_ + DenseOffset(architecture_, precision_, part)};
}

}  // namespace model_modifier
