// One kernel path. The build compiles this file once for each, with that path's instruction sets and MM_* switches.
#include "kernels/attention-inl.h"
#include "kernels/bfloat16-inl.h"
#include "kernels/float32-head-inl.h"
#include "kernels/int8-inl.h"
#if HWY_ARCH_X86
#include "kernels/int16-head-inl.h"
#include "kernels/int8-wrapping-inl.h"
#endif
#if MM_AMX
#include "kernels/amx-inl.h"
#endif
#if MM_ARM_MATRIX
#include "kernels/arm-matrix-inl.h"
#endif
#if MM_WINOGRAD
#include "kernels/winograd-inl.h"
#endif

namespace model_modifier {
namespace {

#if MM_WINOGRAD
using Fp32 = Winograd;
#else
using Fp32 = Float32;
#endif

// Arm, and AVX-512 without dot products, multiply no more int16 in a cycle than floats.
#if HWY_ARCH_X86 && (HWY_MAX_BYTES < 64 || MM_INT8_DOT)
using ReducedHead = Int16Head;
#else
using ReducedHead = Float32Head;
#endif

constexpr ProductKernels kFloat32 = ProductsOf<Fp32, Float32>(MM_WINOGRAD ? "Winograd products" : "multiply-add");
#if MM_AMX
constexpr ProductKernels kBfloat16 = AmxProductsOf<AmxBfloat16>("tiles");
#elif MM_ARM_MATRIX
constexpr ProductKernels kBfloat16 = ProductsOf<Bfloat16Matrix>("matrix products");
#elif MM_BFLOAT16_DOT
constexpr ProductKernels kBfloat16 = ProductsOf<Bfloat16Dot>("dot products");
#else
constexpr ProductKernels kBfloat16 = ProductsOf<Widened<Fp32>, Float32>("widened to fp32");
#endif

#if MM_AMX
constexpr ProductKernels kInt8 = AmxProductsOf<AmxInt8>("tiles"), kShortInt8 = kInt8;
#elif MM_ARM_MATRIX
constexpr ProductKernels kInt8 = ProductsOf<Int8Matrix>("matrix products"), kShortInt8 = kInt8;
#elif MM_INT8_DOT || !HWY_ARCH_X86
constexpr ProductKernels kInt8 = ProductsOf<Int8>(MM_INT8_DOT ? "dot products" : "16-bit sums"), kShortInt8 = kInt8;
#else
constexpr ProductKernels kInt8 = ProductsOf<Int8Wrapping<kLongSpan> >("16-bit sums");
constexpr ProductKernels kShortInt8 = ProductsOf<Int8Wrapping<kShortSpan> >("16-bit sums");
#endif

}  // namespace

extern const Kernels MM_PATH;
const Kernels MM_PATH = {.products = {kFloat32, kBfloat16, kInt8},
                         .int8_in_short_spans = kShortInt8,
                         .attend = {Attend<Float32Head>, Attend<ReducedHead>, Attend<ReducedHead>},
                         .turn = Turn,
                         .normalize = Normalize,
                         .softmax = Softmax,
                         .activations = kActivations,
                         .activation_count = sizeof kActivations / sizeof *kActivations};

}  // namespace model_modifier
