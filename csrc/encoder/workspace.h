// Working memory that outlives a call, so that a warm call takes no page faults.
#pragma once

#include "kernels/memory.h"

namespace model_modifier {

class Workspace {
 public:
  // Borrows at least `bytes`, with any contents, from a pool that all encoders share.
  explicit Workspace(size_t bytes);
  ~Workspace();

  std::byte* data() const { return memory_.data(); }

 private:
  Memory memory_;
};

}  // namespace model_modifier
