// Aligned memory straight from the operating system, on huge pages where it offers them.
#pragma once

#include <cstddef>
#include <memory>

namespace model_modifier {

class Memory {
 public:
  // Zeroed. Throws std::bad_alloc.
  explicit Memory(size_t bytes);

  std::byte* data() const { return data_.get(); }
  float* floats() const { return reinterpret_cast<float*>(data_.get()); }
  size_t size() const { return data_.get_deleter().bytes; }

 private:
  struct Release {
    size_t bytes;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Release> data_;
};

}  // namespace model_modifier
