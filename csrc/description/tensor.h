// A tensor that someone else owns: dense and row-major.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <ostream>
#include <span>

#include "description/require.h"

namespace model_modifier {

enum class DataType { kFloat32, kUint8, kInt32, kInt64, kBool };

inline std::ostream& operator<<(std::ostream& out, DataType type) {
  return out << std::array{"float32", "uint8", "int32", "int64", "bool"}[static_cast<size_t>(type)];
}

struct Shape {
  static constexpr size_t kMostAxes = 8;
  size_t rank = 0;
  std::array<size_t, kMostAxes> sizes{};

  void Append(size_t size) {
    Require(rank < kMostAxes, "a tensor has more than ", kMostAxes, " axes");
    sizes[rank++] = size;
  }
  size_t elements() const {
    size_t count = 1;
    for (size_t axis = 0; axis < rank; ++axis) count *= sizes[axis];
    return count;
  }
  bool operator==(const Shape&) const = default;
};

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t axis = 0; axis < shape.rank; ++axis) out << (axis ? "," : "") << shape.sizes[axis];
  return out << ']';
}

struct TensorView {
  DataType type;
  Shape shape;
  const void* data;
  bool is_mapped = false;  // read-only, from a file

  const float* floats() const { return static_cast<const float*>(data); }
  // Of a weight, which is float32 or uint8.
  std::span<const std::byte> bytes() const {
    return {static_cast<const std::byte*>(data), shape.elements() * (type == DataType::kFloat32 ? sizeof(float) : 1)};
  }
  // Takes the pages of a mapped weight out of the process. They come back if it is read again.
  void Release() const {
    const uintptr_t start = reinterpret_cast<uintptr_t>(data), lead = start % sysconf(_SC_PAGESIZE);
    if (is_mapped) madvise(reinterpret_cast<void*>(start - lead), lead + bytes().size(), MADV_DONTNEED);
  }
};
using Tensors = std::span<const TensorView>;

}  // namespace model_modifier
