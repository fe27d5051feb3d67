// Picks the kernel path.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace model_modifier {

struct Path {
  std::string_view name;
  std::string_view isa;  // what MODEL_MODIFIER_MAX_ISA calls it
  const Kernels& kernels;
  bool runs, suits;             // whether this CPU can run it, and is a kind that it is meant for
  bool (*request)() = nullptr;  // asks the operating system for what the path needs, which may change the process

  // Must return true before the kernels are called.
  bool Enable() const { return runs && (!request || request()); }
};

// Every path in the build, from the baseline up.
const std::vector<Path>& AllPaths();

// The last of `paths`, up to the instruction set `cap` if that is not empty, that runs, suits and passes its self-test.
// A failed self-test is reported on standard error. Throws std::invalid_argument for an unknown cap.
const Path& ChoosePath(const std::vector<Path>& paths, std::string_view cap);

// The choice for this process, capped by MODEL_MODIFIER_MAX_ISA.
const Path& ChosenPath();

// In the order of Kernels::activations.
std::vector<std::string_view> ActivationNames();

// In the order of Precision.
const std::vector<std::string_view>& PrecisionNames();
inline const char* NameOf(Precision precision) { return PrecisionNames()[static_cast<size_t>(precision)].data(); }

}  // namespace model_modifier
