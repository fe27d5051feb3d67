#include "kernels/cpu.h"

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xmmintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace model_modifier {
namespace {

template <class... Bits>
bool HasBits(uint64_t word, Bits... bits) {
  return ((word >> bits & 1) && ...);
}

#if defined(__x86_64__)
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

Cpu Detect() {
  const Leaf vendor(0), basic(1), extended(7), more(7, 1);
  uint32_t saved = 0, unused;  // the registers that the operating system saves
  if (HasBits(basic.ecx, /*OSXSAVE*/ 27)) asm("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const uint32_t more_eax = extended.eax >= 1 ? more.eax : 0;
  Cpu cpu{};
  cpu.avx2 = HasBits(saved, 1, 2) && HasBits(basic.ecx, /*FMA*/ 12, /*AVX*/ 28, /*F16C*/ 29) &&
             HasBits(extended.ebx, /*BMI1*/ 3, /*AVX2*/ 5, /*BMI2*/ 8);
  cpu.avx_vnni = cpu.avx2 && HasBits(more_eax, 4);
  cpu.avx512 = cpu.avx2 && HasBits(saved, 5, 6, 7) &&
               HasBits(extended.ebx, /*F*/ 16, /*DQ*/ 17, /*CD*/ 28, /*BW*/ 30, /*VL*/ 31);
  cpu.avx512_vnni = cpu.avx512 && HasBits(extended.ecx, 11);
  cpu.avx512_bf16 = cpu.avx512_vnni && HasBits(more_eax, 5);
  cpu.amx = cpu.avx512_bf16 && HasBits(saved, 17, 18) && HasBits(extended.edx, /*BF16*/ 22, /*TILE*/ 24, /*INT8*/ 25);
  const unsigned family = (basic.eax >> 8 & 0xf) + (basic.eax >> 20 & 0xff);
  cpu.separate_adders = vendor.ebx == signature_AMD_ebx && family >= 0x19;
  return cpu;
}
#elif defined(__aarch64__)
Cpu Detect() {
  Cpu cpu{};
  cpu.neon_dot = HasBits(getauxval(AT_HWCAP), /*ASIMDDP*/ 20);
  cpu.neon_bf16 = cpu.neon_dot && HasBits(getauxval(AT_HWCAP2), /*I8MM*/ 13, /*BF16*/ 14);
  return cpu;
}
#else
#error "The kernels are written for x86-64 and aarch64."
#endif

}  // namespace

const Cpu& ThisCpu() {
  static const Cpu cpu = Detect();
  return cpu;
}

bool RequestAmx() {
#if defined(__x86_64__)
  return syscall(SYS_arch_prctl, /*ARCH_REQ_XCOMP_PERM*/ 0x1023, /*XFEATURE_XTILEDATA*/ 18) == 0;
#else
  return false;
#endif
}

#if defined(__x86_64__)
FlushDenormals::FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | /*FTZ*/ 1 << 15 | /*DAZ*/ 1 << 6); }
FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_); }
#else
FlushDenormals::FlushDenormals() {
  uint64_t control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  saved_ = static_cast<unsigned>(control);
  asm volatile("msr fpcr, %0" : : "r"(control | /*FZ*/ 1 << 24));
}
FlushDenormals::~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(uint64_t{saved_})); }
#endif

}  // namespace model_modifier
