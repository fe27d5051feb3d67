// Which instruction sets this CPU and its operating system let a program use.
#pragma once

namespace model_modifier {

struct Cpu {
  bool avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, amx;
  bool separate_adders;  // AMD Zen 3 and later add and multiply vectors in different units
  bool neon_dot, neon_bf16;
};

const Cpu& ThisCpu();

// Linux gives a process the AMX tile registers only on request.
bool RequestAmx();

// Treats denormal numbers as zero on this thread, as TensorFlow's pools do: a result must not depend on which thread
// computed it.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  unsigned saved_;
};

}  // namespace model_modifier
