// AMX: the int8 and bfloat16 layouts of the vector formats, multiplied 32 × 32 at a time in tile registers.
#pragma once

#include "kernels/bfloat16-inl.h"
#include "kernels/int8-inl.h"

#if MM_AMX_MODEL
#include "tests/amx_model-inl.h"
#endif

namespace model_modifier {
namespace {

constexpr size_t kAmxSide = 32, kTileSide = 16, kTileBytes = 64;

// Palette 1, with all eight tiles at their full size.
struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// Tiles 0 to 3 hold sums, 4 and 5 rows, 6 and 7 weights. The instructions take tile numbers only as literals.
#define MM_TILE_DOT(sum, row, weight)              \
  if constexpr (sizeof(typename F::Weight) == 1) { \
    _tile_dpbusd(sum, row, weight);                \
  } else {                                         \
    _tile_dpbf16ps(sum, row, weight);              \
  }

template <class F>
struct Amx : F {
  static constexpr bool kOwnTile = true;
  static constexpr size_t kRowStep = kTileSide, kStep = kTileBytes / sizeof(typename F::Value);
  using Lane = hn::TFromV<typename F::Sum>;

  static HWY_INLINE void Tile(const typename F::Row* rows, size_t count, const typename F::Block& block, size_t depth,
                              const Target& target, Prefetcher& prefetcher) {
    constexpr size_t kRowStride = sizeof(*rows), kPanelStride = 4 * kAmxSide;
    const bool has_lower_half = count > kTileSide;
    alignas(64) Lane sums[kAmxSide][kAmxSide];
    // GCC's tile intrinsics do not tell the compiler which memory they touch.
    asm volatile("" : : "r"(sums) : "memory");
    for (size_t r = 0; r < count; ++r) target.Prefetch<F>(r);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (size_t k = 0; k < depth; k += kStep) {
      prefetcher.Advance();
      _tile_loadd(4, rows[0].values + k, kRowStride);
      _tile_loadd(6, block.values + k * kAmxSide, kPanelStride);
      MM_TILE_DOT(0, 4, 6)
      _tile_loadd(7, block.values + k * kAmxSide + kTileSide * F::kGroup, kPanelStride);
      MM_TILE_DOT(1, 4, 7)
      if (!has_lower_half) continue;
      _tile_loadd(5, rows[kTileSide].values + k, kRowStride);
      MM_TILE_DOT(2, 5, 6)
      MM_TILE_DOT(3, 5, 7)
    }
    _tile_stored(0, &sums[0][0], kPanelStride);
    _tile_stored(1, &sums[0][kTileSide], kPanelStride);
    _tile_stored(2, &sums[kTileSide][0], kPanelStride);
    _tile_stored(3, &sums[kTileSide][kTileSide], kPanelStride);
    asm volatile("" : : "r"(sums) : "memory");
    for (size_t r = 0; r < count; ++r) {
      UNROLL
      for (size_t v = 0; v < F::kVectors; ++v) {
        const auto sum = hn::LoadU(hn::DFromV<typename F::Sum>(), &sums[r][v * kLanes]);
        target.Add<F>(rows[r], block, r, v, hn::Add(sum, F::Start(rows[r], block, v)));
      }
    }
  }
};

// Other code on the same thread, such as oneDNN's, may configure the tiles in its own way between two products.
struct TileScope {
  TileScope() {
    static constexpr TileConfig kConfig;
    _tile_loadconfig(&kConfig);
  }
  ~TileScope() { _tile_release(); }
};

template <class F>
constexpr ProductKernels AmxProductsOf(const char* instructions) {
  ProductKernels kernels = ProductsOf<Amx<F>>(instructions);
  kernels.multiply = [](const Product& product) { TileScope(), Multiply<Amx<F>>(product); };
  kernels.spin = [](size_t repeats) { return TileScope(), Spin<Amx<F>>(repeats); };
  return kernels;
}

using AmxInt8 = Int8Quads<kAmxSide, kAmxSide / kLanes, kActivationLimit>;
using AmxBfloat16 = Bfloat16Pairs<kAmxSide, kAmxSide / kLanes>;

}  // namespace
}  // namespace model_modifier
