// What a kernel path offers: plain structs and function pointers, the same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace model_modifier {

enum class Precision : uint32_t { kFloat32, kBfloat16, kInt8 };
inline constexpr size_t kPrecisionCount = 3;

// Every width is padded with zeros to a multiple of this, so no kernel has a partial vector or panel to handle.
inline constexpr size_t kPadding = 64;
// Products take their input channels in blocks of this many. Scales are per block, for rows and for weights.
inline constexpr size_t kBlock = 256;

constexpr size_t DivideUp(size_t n, size_t d) { return (n + d - 1) / d; }
constexpr size_t RoundUp(size_t n, size_t d) { return DivideUp(n, d) * d; }
constexpr size_t Padded(size_t n) { return RoundUp(n, kPadding); }
constexpr size_t BlockSize(size_t depth, size_t begin) { return depth - begin < kBlock ? depth - begin : kBlock; }

// int8 rotates each block by Hadamard matrices of this order: the largest power of two that divides its size.
constexpr size_t RotationSize(size_t block_size) { return block_size & (~block_size + 1); }
// x86 without dot products adds int8 products in 16 bits. Each span of channels is two such sums, or strands: channels
// 0, 1, 4, 5, 8, 9 and so on, and the rest. A sum may wrap on the way if its last value fits, which by Cauchy-Schwarz
// it does if the L2 norms of the two strands multiply to at most 32767. kWeightNormLimit shares that out so that the
// weights' rounding error is like the rows'. Short spans have a quarter less error, and cost a twelfth in speed.
inline constexpr size_t kLongSpan = 64, kShortSpan = 32;
inline constexpr float kWeightNormLimit = 195.2f;
inline constexpr float kRoundingNorm = 2.84f;  // the most that rounding adds to a strand's norm: √32 / 2
// Two products are added with saturation first. So rows there lie within ±kActivationLimit, which is also their zero
// point, and two neighbouring weights sum to at most ±kPairLimit.
inline constexpr int kActivationLimit = 84;
inline constexpr int kPairLimit = 32767 / (2 * kActivationLimit);

inline constexpr size_t kLineBytes = 64;

// Asks for a cache line as its only owner. A store to a line that another core has read would wait for that core.
[[gnu::always_inline]] inline void PrefetchToWrite(const void* address) {
#if defined(__x86_64__)
  // Compilers emit this only for CPUs that list it, but the others treat it as a no-op.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

struct Rows {
  float* data;
  size_t stride;
  float* operator[](size_t row) const { return data + row * stride; }
  Rows From(size_t row, size_t column) const { return {data + row * stride + column, stride}; }
};

// Weights in the layout that all CPUs share. Both sizes are padded.
struct Matrix {
  size_t depth, columns;
  size_t channels;      // the depth before it was padded
  const void* values;   // [depth, columns] of float, bfloat16 or int8
  const float* scales;  // int8 only: [blocks, columns]
};

// The left side of a product, as `encode` writes it: [blocks, capacity] encoded blocks of `row_bytes` each.
struct Operand {
  std::byte* data;
  size_t capacity, row_bytes;
  std::byte* At(size_t block, size_t row) const { return data + (block * capacity + row) * row_bytes; }
};
// A tile may read this many rows past the last one of an operand.
inline constexpr size_t kOperandSlack = 32;

// out[0:rows, 0:columns] (+)= input[first_row:, :] · weights[:, first_column:] + bias[first_column:]
struct Product {
  Operand input;
  size_t first_row, rows;
  const std::byte* weights;  // as `pack` wrote them
  size_t depth, all_columns;
  size_t first_column, columns;  // multiples of kPadding
  const float* bias;
  Rows out;
  bool accumulate;
};

// What int8 needs to encode one block. It first maps each channel to value · factor + term.
struct Encoding {
  const float *factors, *terms;
};

struct ProductKernels {
  const char* instructions;  // how the path multiplies in this precision
  size_t row_step, row_bytes;
  size_t (*packed_bytes)(size_t depth, size_t columns);
  void (*pack)(const Matrix& matrix, std::byte* packed);
  // Encodes one block, of `count` channels, in successive rows.
  void (*encode)(Rows values, size_t rows, size_t count, const Encoding& encoding, std::byte* out);
  void (*multiply)(const Product& product);
  // Runs the widest plain multiply-add from registers alone, and returns how many operations that was.
  double (*spin)(size_t repeats);
};

enum class MaskKind { kAdd, kMultiply, kSelect, kGate };

// The keys whose position is at most `before` below a query's, and at most `after` above it.
struct Window {
  static constexpr int32_t kOpen = 1 << 20;  // more than any length
  int32_t before = kOpen, after = kOpen;

  constexpr bool is_open() const { return before == kOpen && after == kOpen; }
};

// One sequence's part of a mask. A stride is 0 along an axis that is broadcast.
struct Mask {
  MaskKind kind;
  float value;
  const float* data;
  size_t head_stride;
  ptrdiff_t query_stride;  // negative for a mask that depends on key - query alone
  size_t key_stride;
  Window window = {};
  float outside = 0;  // stands in for `data` outside the window
};

// A term of the scores: scale · vector · table[indices[key position - query position]]. It is absent without indices.
struct RelativeTerm {
  Rows table;
  const int32_t* indices;
  float scale;
};
// The query meets a table of keys, and the key a table of queries.
enum RelativeTable { kRelativeKeys, kRelativeQueries, kRelativeTableCount };

// One head's attention for some queries of one sequence. Positions ascend, and index the masks.
struct Attention {
  Rows queries, keys, values, out;
  size_t query_count, key_count, head_size, head;
  const int32_t *query_positions, *key_positions;
  float scale;
  const Mask* masks;
  size_t mask_count;
  Window reach = {};  // keys outside it may be left out
  RelativeTerm relative[kRelativeTableCount] = {};
  // Unless null, these receive each query's highest score after the masks, and its L2 norm after scaling.
  float *best_scores, *query_norms;
  float* scratch;  // AttentionScratch() floats
};
inline constexpr size_t kQueryBlock = 32;  // a multiple of what any path takes at once
constexpr size_t AttentionScratch(size_t key_count, size_t head_size, size_t relative_rows = 0) {
  const size_t width = RoundUp(head_size, kQueryBlock);
  return 2 * (key_count + relative_rows) * (width + 1) + (key_count + 6 * width + 8) * kQueryBlock +
         (key_count + 2 * kQueryBlock) * relative_rows;
}

// Rotary positions for one token. Each of a head's first `size` channels becomes itself · cos + its partner · sin.
struct Rotary {
  const float *cos, *sin;  // for each channel
  size_t size;
  bool interleaved;  // whether partners are neighbours, or half the size apart
};

struct Norm {
  const float *scale, *shift;  // padded with zeros
  size_t size;
  float epsilon;
  bool centred;  // false for an RMS norm
};

struct Activation {
  const char* name;
  // Multiplies the results by `factors`, unless that is null.
  using Apply = void (*)(float* values, const float* factors, size_t padded_count);
  Apply apply;
  Apply apply_before_int8 = apply;  // may be off by 2e-4, a small part of the rounding that follows

  Apply Before(Precision next) const { return next == Precision::kInt8 ? apply_before_int8 : apply; }
};

struct Kernels {
  ProductKernels products[kPrecisionCount];
  ProductKernels int8_in_short_spans;
  void (*attend[kPrecisionCount])(const Attention& attention);
  void (*turn)(const Rotary& rotary, size_t heads, size_t head_size, float* row);
  // Both take padded rows, and may work in place. The softmax leaves anything in the padding.
  void (*normalize)(const Norm& norm, const float* in, float* out);
  void (*softmax)(const float* in, size_t size, bool logarithm, float* out);
  const Activation* activations;  // the same ones, in the same order, on every path
  size_t activation_count;

  const ProductKernels& operator[](Precision precision) const { return products[static_cast<size_t>(precision)]; }
};

}  // namespace model_modifier
