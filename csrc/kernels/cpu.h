// Which instruction sets this CPU and its operating system let a program use.
#pragma once

#include <cstddef>
#include <string>

namespace model_modifier {

struct Cpu {
  bool avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, amx;
  bool separate_adders;  // AMD Zen 3 and later add and multiply vectors in different units
  bool neon_dot, neon_bf16;
};

const Cpu& ThisCpu();

// Linux gives a process the AMX tile registers only on request.
bool RequestAmx();

// How many CPUs' worth of time a container's control group allows, rounded up; SIZE_MAX if it sets no limit.
size_t CpuQuota(const std::string& group = "/sys/fs/cgroup");

}  // namespace model_modifier
