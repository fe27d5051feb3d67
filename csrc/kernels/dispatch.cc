#include "kernels/dispatch.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>

#include "kernels/cpu.h"
#include "kernels/probe.h"

namespace model_modifier {

// Each is path.cc, compiled as CMakeLists.txt says.
extern const Kernels baseline, avx2, avx2_zen, avx_vnni, avx512, avx512_vnni, avx512_bf16, avx512_zen, amx, neon_dot,
    neon_bf16;

const std::vector<Path>& AllPaths() {
  const Cpu& cpu = ThisCpu();
  static const std::vector<Path> paths = {
#if defined(__x86_64__)
      {"baseline", "baseline", baseline, true, true},
      {"avx2", "avx2", avx2, cpu.avx2, true},
      {"avx2_zen", "avx2", avx2_zen, cpu.avx2, cpu.separate_adders},
      {"avx_vnni", "avx_vnni", avx_vnni, cpu.avx_vnni, true},
      {"avx512", "avx512", avx512, cpu.avx512, true},
      {"avx512_vnni", "avx512_vnni", avx512_vnni, cpu.avx512_vnni, true},
      // From Sapphire Rapids on, which brought AVX-VNNI, Intel's bfloat16 dot product is slower than fp32.
      {"avx512_bf16", "avx512_bf16", avx512_bf16, cpu.avx512_bf16, !cpu.avx_vnni},
      {"avx512_zen", "avx512_bf16", avx512_zen, cpu.avx512_bf16, cpu.separate_adders},
      {"amx", "amx", amx, cpu.amx, true, RequestAmx},
#else
      {"neon", "baseline", baseline, true, true},
      {"neon_dot", "neon_dot", neon_dot, cpu.neon_dot, true},
      {"neon_bf16", "neon_bf16", neon_bf16, cpu.neon_bf16, true},
#endif
  };
  return paths;
}

const Path& ChoosePath(const std::vector<Path>& paths, std::string_view cap) {
  auto path = std::find_if(paths.rbegin(), paths.rend(), [&](const Path& p) { return cap.empty() || p.isa == cap; });
  if (path == paths.rend()) {
    std::string known;
    for (const Path& p : paths) known += p.name == p.isa || &p == &paths.front() ? std::string(" ").append(p.isa) : "";
    throw std::invalid_argument("MODEL_MODIFIER_MAX_ISA is '" + std::string(cap) + "'; set it to one of:" + known);
  }
  for (; &*path != &paths.front(); ++path) {
    if (!path->suits || !path->Enable()) continue;
    if (Agree(path->kernels, paths.front().kernels)) break;
    std::cerr << "model_modifier: warning: the " << path->name
              << " kernels failed their self-test, so a slower path runs. Please report this, with your CPU's name.\n";
  }
  return *path;
}

const Path& ChosenPath() {
  static const Path& path = []() -> const Path& {
    const char* variable = std::getenv("MODEL_MODIFIER_MAX_ISA");
    std::string cap = variable ? variable : "";
    for (char& c : cap) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    return ChoosePath(AllPaths(), cap);
  }();
  return path;
}

std::vector<std::string_view> ActivationNames() {
  std::vector<std::string_view> names;
  for (size_t i = 0; i < baseline.activation_count; ++i) names.push_back(baseline.activations[i].name);
  return names;
}

const std::vector<std::string_view>& PrecisionNames() {
  static const auto& names = *new std::vector<std::string_view>{"fp32", "bfloat16", "int8"};
  return names;
}

}  // namespace model_modifier
