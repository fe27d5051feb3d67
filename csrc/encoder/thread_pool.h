// Helper threads for the teams of a process that has no pool of TensorFlow's.
#pragma once

#include <functional>

namespace model_modifier {

// A Team::Schedule. It starts another thread if none is free and there are fewer than `most_threads`. The child of a
// fork starts threads of its own.
void RunInPool(std::function<void()> task, size_t most_threads);

}  // namespace model_modifier
