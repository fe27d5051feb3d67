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
    _tile_dpbssd(sum, row, weight);                \
  } else {                                         \
    _tile_dpbf16ps(sum, row, weight);              \
  }

// Loads or stores the tiles of sums that `count` rows need. `stride` counts four-byte words.
#define MM_MOVE_SUMS(move, sums, stride, count)                       \
  /* GCC's tile intrinsics do not tell it which memory they touch. */ \
  asm volatile("" : : "r"(sums) : "memory");                          \
  move(0, sums, 4 * (stride));                                        \
  move(1, sums + kTileSide, 4 * (stride));                            \
  if (count > kTileSide) {                                            \
    move(2, sums + kTileSide * (stride), 4 * (stride));               \
    move(3, sums + kTileSide * (stride) + kTileSide, 4 * (stride));   \
  }                                                                   \
  asm volatile("" : : "r"(sums) : "memory")

template <class F>
struct Amx : F {
  static constexpr bool kOwnTile = true;
  static constexpr size_t kRowStep = kTileSide, kStep = kTileBytes / sizeof(typename F::Value);

  // Calls `meanwhile` while each step's products are under way.
  static HWY_INLINE void AddProducts(const typename F::Row* rows, size_t count, const typename F::Block& block,
                                     size_t depth, Prefetcher& prefetcher, const auto& meanwhile) {
    constexpr size_t kRowStride = sizeof(*rows), kPanelStride = 4 * kAmxSide;
    for (size_t k = 0; k < depth; k += kStep) {
      const auto* weights = block.values + k * kAmxSide;
      _tile_loadd(4, rows[0].values + k, kRowStride);
      _tile_loadd(6, weights, kPanelStride);
      MM_TILE_DOT(0, 4, 6)
      _tile_loadd(7, weights + kStep, kPanelStride);
      MM_TILE_DOT(1, 4, 7)
      if (count > kTileSide) {
        _tile_loadd(5, rows[kTileSide].values + k, kRowStride);
        MM_TILE_DOT(2, 5, 6)
        MM_TILE_DOT(3, 5, 7)
      }
      prefetcher.Advance();
      meanwhile();
    }
  }
};

// Each block has its own scales, so its sums must go through vector registers. They do so during the next tile.
struct AmxInt8 : Amx<Int8Groups<kAmxSide, kAmxSide / kLanes>> {
  struct State {
    alignas(64) int32_t sums[kAmxSide * kAmxSide];
    const Row* rows;
    const Block* block;
    Target target;
    size_t done = 0, count = 0;
  };

  static HWY_INLINE void Flush(State& state, size_t most_rows = kAmxSide) {
    const size_t first = state.done, end = state.done = HWY_MIN(first + most_rows, state.count);
    if (first == end) return;
    const Row* rows = state.rows;
    const Block& block = *state.block;
    const Target target = state.target;
    for (size_t r = first; r < end; ++r) {
      UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        target.Add<AmxInt8>(rows[r], block, r, v, hn::Load(di, state.sums + r * kAmxSide + v * kLanes));
      }
    }
  }

  static HWY_INLINE void Tile(const Row* rows, size_t count, const Block& block, size_t depth, const Target& target,
                              Prefetcher& prefetcher, State& state) {
    constexpr size_t kRowsEachStep = kAmxSide / (kBlock / kStep);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    AddProducts(rows, count, block, depth, prefetcher, [&] { Flush(state, kRowsEachStep); });
    Flush(state);
    MM_MOVE_SUMS(_tile_stored, state.sums, kAmxSide, count);
    for (size_t r = 0; r < count; ++r) target.Prefetch<AmxInt8>(r);
    state.rows = rows, state.block = &block, state.target = target, state.done = 0, state.count = count;
  }
};

// The tiles start from the sums so far and go straight to the result, so a sum runs through the whole depth.
struct AmxBfloat16 : Amx<Bfloat16Groups<kAmxSide, kAmxSide / kLanes>> {
  static HWY_INLINE void Tile(const Row* rows, size_t count, const Block& block, size_t depth, const Target& target,
                              Prefetcher& prefetcher, State&) {
    // The rows past `count` are not ours to touch.
    const bool fills_tiles = count % kTileSide == 0;
    alignas(64) float spare[kAmxSide * kAmxSide];
    const Rows from = fills_tiles ? target.base : Rows{spare, kAmxSide}, to = fills_tiles ? target.out : from;
    const auto copy = [&](Rows in, Rows out) {
      for (size_t r = 0; r < count; ++r) __builtin_memcpy(out[r], in[r], sizeof(float) * kAmxSide);
    };
    if (!fills_tiles) copy(target.base, from);
    MM_MOVE_SUMS(_tile_loadd, from.data, from.stride, count);
    AddProducts(rows, count, block, depth, prefetcher, [] {});
    MM_MOVE_SUMS(_tile_stored, to.data, to.stride, count);
    if (!fills_tiles) copy(to, target.out);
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
  ProductKernels kernels = ProductsOf<F>(instructions);
  kernels.multiply = [](const Product& product) { TileScope(), Multiply<F>(product); };
  kernels.spin = [](size_t repeats) { return TileScope(), Spin<F>(repeats); };
  return kernels;
}

}  // namespace
}  // namespace model_modifier
