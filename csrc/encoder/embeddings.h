// The rows that enter the first layer: sums of table rows and the steps after them, or the hidden input as it is.
#pragma once

#include "encoder/call.h"

namespace model_modifier {

class Embeddings {
 public:
  // Throws if an index is out of range, whether or not its row will be computed.
  explicit Embeddings(const Call& call);

  // How wide the rows that Read writes to must be, since steps on the way may be wider than the last.
  size_t width() const { return width_; }
  // A token is sequence · length + position.
  void Read(std::span<const size_t> tokens, Rows out) const;
  // The norm that every row has been through last, or null.
  const NormWeights* final_norm() const;

 private:
  static constexpr int32_t kNoRow = -1;
  struct Indices {
    std::vector<int32_t> rows;  // by token, or by position if all sequences have the same
    int32_t At(size_t token) const { return rows[token % rows.size()]; }
  };

  Indices IndicesOf(const LookupDescription& lookup, Evaluator& evaluator) const;
  void SumLookups(std::span<const size_t> tokens, Rows out) const;

  const Call& call_;
  std::vector<Indices> indices_;  // by lookup
  std::vector<float> factors_;    // by token, or empty
  size_t width_;
};

}  // namespace model_modifier
