#include "encoder/workspace.h"

#include <array>
#include <mutex>
#include <optional>

namespace model_modifier {
namespace {

constexpr size_t kLargestKept = size_t{512} << 20;

struct Pool {
  std::mutex mutex;
  std::array<std::optional<Memory>, 256> idle;  // a stack, so the next call gets what is still in cache
  size_t count = 0;
};

Pool& ThePool() {
  static Pool& pool = *new Pool;  // never destroyed: other threads may be in a call while the process exits
  return pool;
}

Memory Borrow(size_t bytes) {
  std::optional<Memory> memory;
  Pool& pool = ThePool();
  if (const std::lock_guard lock(pool.mutex); pool.count) memory.swap(pool.idle[--pool.count]);
  if (memory && memory->size() >= bytes) return std::move(*memory);
  memory.reset();
  return Memory(bytes + bytes / 2);  // pages that are never touched cost nothing
}

}  // namespace

Workspace::Workspace(size_t bytes) : memory_(Borrow(bytes)) {}

Workspace::~Workspace() {
  Pool& pool = ThePool();
  const std::lock_guard lock(pool.mutex);
  if (memory_.size() <= kLargestKept && pool.count < pool.idle.size()) pool.idle[pool.count++] = std::move(memory_);
}

}  // namespace model_modifier
