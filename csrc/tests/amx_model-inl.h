// A software model of the AMX instructions that the kernels use, after Intel's description of each. With it, any CPU
// checks the tile layout. It stops the program where the hardware would fault.
#pragma once

#include <hwy/base.h>

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbssd
#undef _tile_dpbf16ps
#define _tile_loadconfig amx_model::Configure
#define _tile_release amx_model::Release
#define _tile_zero amx_model::Zero
#define _tile_loadd amx_model::Load
#define _tile_stored amx_model::Store
#define _tile_dpbssd amx_model::Dot<int32_t, int8_t, int8_t>
#define _tile_dpbf16ps amx_model::Dot<float, hwy::bfloat16_t, hwy::bfloat16_t>

namespace {
namespace amx_model {

struct Tile {
  size_t rows, row_bytes;
  uint8_t data[16][64];

  template <class T>
  T Get(size_t row, size_t index) const {
    T value;
    __builtin_memcpy(static_cast<void*>(&value), &data[row][index * sizeof(T)], sizeof(T));
    return value;
  }
};
thread_local Tile tiles[8];

void Expect(bool condition) {
  if (!condition) __builtin_trap();
}

Tile& Configured(int tile) {
  Expect(tiles[tile].rows > 0);
  return tiles[tile];
}

void Configure(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  Expect(bytes[0] == 1);
  for (int i = 1; i < 16; ++i) Expect(bytes[i] == 0);
  for (int t = 0; t < 16; ++t) {
    const size_t rows = bytes[48 + t], row_bytes = bytes[16 + 2 * t] + 256 * bytes[17 + 2 * t];
    Expect(t < 8 ? rows <= 16 && row_bytes <= 64 : rows == 0 && row_bytes == 0);
    if (t < 8) tiles[t] = {rows, row_bytes, {}};
  }
}

void Release() {
  for (Tile& tile : tiles) tile = {};
}

void Zero(int tile) { __builtin_memset(Configured(tile).data, 0, sizeof(Tile::data)); }

void Load(int number, const void* base, size_t stride) {
  Tile& tile = Configured(number);
  for (size_t r = 0; r < tile.rows; ++r) {
    __builtin_memcpy(tile.data[r], static_cast<const char*>(base) + r * stride, tile.row_bytes);
  }
}

void Store(int number, void* base, size_t stride) {
  const Tile& tile = Configured(number);
  for (size_t r = 0; r < tile.rows; ++r) {
    __builtin_memcpy(static_cast<char*>(base) + r * stride, tile.data[r], tile.row_bytes);
  }
}

// c[m][n] += Σₖ Σᵢ a[m][group · k + i] · b[k][group · n + i]
template <class Sum, class A, class B>
void Dot(int sums, int left, int right) {
  constexpr size_t kGroup = 4 / sizeof(A);
  Tile &c = Configured(sums), &a = Configured(left), &b = Configured(right);
  Expect(sums != left && sums != right && left != right);
  Expect(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (size_t m = 0; m < c.rows; ++m) {
    for (size_t n = 0; n < c.row_bytes / 4; ++n) {
      Sum sum = c.Get<Sum>(m, n);
      for (size_t k = 0; k < b.rows * kGroup; ++k) {
        sum += hwy::ConvertScalarTo<Sum>(a.Get<A>(m, k)) *
               hwy::ConvertScalarTo<Sum>(b.Get<B>(k / kGroup, n * kGroup + k % kGroup));
      }
      __builtin_memcpy(&c.data[m][4 * n], &sum, 4);
    }
  }
}

}  // namespace amx_model
}  // namespace
