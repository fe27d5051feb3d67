// Work done so far in this process, for tests and benchmarks to check that work was skipped.
#pragma once

#include <atomic>
#include <cstddef>

namespace model_modifier {

struct Counters {
  std::atomic<size_t> layers_packed{0}, rows_computed{0};
};
extern Counters counters;

}  // namespace model_modifier
