#include "kernels/memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <new>

#include "kernels/kernels.h"

namespace model_modifier {
namespace {

constexpr size_t kHugePage = size_t{2} << 20, kLargestPage = size_t{64} << 10;
constexpr std::align_val_t kCacheLine{64};

std::byte* Allocate(size_t bytes) {
  if (bytes < kHugePage) return static_cast<std::byte*>(std::memset(operator new(bytes, kCacheLine), 0, bytes));
  // Maps one huge page more than is needed, and gives back what lies around the aligned part.
  const size_t size = RoundUp(bytes, kLargestPage);
  void* mapped = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const size_t skip = RoundUp(reinterpret_cast<uintptr_t>(mapped), kHugePage) - reinterpret_cast<uintptr_t>(mapped);
  std::byte* data = static_cast<std::byte*>(mapped) + skip;
  if (skip) munmap(mapped, skip);
  munmap(data + size, kHugePage - skip);
  madvise(data, size, MADV_HUGEPAGE);
  return data;
}

}  // namespace

Memory::Memory(size_t bytes) : data_(Allocate(bytes), Release{bytes}) {}

void Memory::Release::operator()(std::byte* data) const {
  if (bytes < kHugePage) return operator delete(data, kCacheLine);
  munmap(data, RoundUp(bytes, kLargestPage));
}

}  // namespace model_modifier
