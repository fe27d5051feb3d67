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
  bool runs, suits;  // whether this CPU can run it, and is a kind that it is meant for
};

// Every path in the build, from the baseline up.
const std::vector<Path>& AllPaths();

// The last of `paths`, up to the instruction set `cap` if that is not empty, that runs, suits and passes its self-test.
// A failed self-test is reported on standard error. Throws std::invalid_argument for an unknown cap.
const Path& ChoosePath(const std::vector<Path>& paths, std::string_view cap);

// The choice for this process, capped by MODEL_MODIFIER_MAX_ISA.
const Path& ChosenPath();

const char* NameOf(Precision precision);

}  // namespace model_modifier
