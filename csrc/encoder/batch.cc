#include "encoder/batch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "encoder/layer.h"

namespace model_modifier {
namespace {

constexpr float kMaskedGap = 5000;  // half of the weakest mask in common use, -10000
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// What the masks make of a score of 0.
class Offsets {
 public:
  Offsets(const std::vector<Mask>& masks, size_t heads, size_t length) : masks_(masks), values_(length) {
    for (const Mask& mask : masks) {
      if (mask.kind == MaskKind::kGate) continue;
      if (mask.head_stride) heads_ = heads;
      vary_by_query_ |= mask.query_stride != 0;
    }
  }

  bool vary_by_query() const { return vary_by_query_; }

  // Calls visit(offsets by key) for each head that differs.
  template <class Visit>
  void ForEachHead(size_t query, const Visit& visit) {
    for (size_t head = 0; head < heads_; ++head) {
      std::fill(values_.begin(), values_.end(), 0.0f);
      for (const Mask& mask : masks_) Apply(mask, mask.data + head * mask.head_stride + query * mask.query_stride);
      visit(values_);
    }
  }

 private:
  void Apply(const Mask mask, const float* row) {
    for (size_t key = 0; key < values_.size(); ++key) {
      const float m = row[key * mask.key_stride], scaled = mask.value * m;
      float& offset = values_[key];
      if (mask.kind == MaskKind::kAdd) offset += scaled;
      if (mask.kind == MaskKind::kSelect && m == 0) offset = mask.value;
      // A score that is amplified has no known bound. NaN compares as never masked.
      if (mask.kind == MaskKind::kMultiply) offset *= std::abs(scaled) <= 1 ? scaled : std::nanf("");
    }
  }

  const std::vector<Mask>& masks_;
  std::vector<float> values_;
  size_t heads_ = 1;
  bool vary_by_query_ = false;
};

// Exporters often repeat one row for all queries, and a mask that varies by query costs a gather for each score.
bool IsSameForAllQueries(const Mask& mask, size_t heads, size_t length) {
  for (size_t head = 0; head < (mask.head_stride ? heads : 1); ++head) {
    const float* rows = mask.data + head * mask.head_stride;
    if (std::memcmp(rows, rows + mask.query_stride, (length - 1) * mask.query_stride * sizeof(float))) return false;
  }
  return true;
}

using Flags = std::vector<char>;

Flags ReadRows(const Batch& batch, size_t sequence, Offsets& offsets) {
  const bool proven = batch.first_row_only || !batch.row_masks.empty();
  Flags read(batch.length, !proven && !batch.skip_padding);
  read[0] |= batch.first_row_only;
  for (const RowMask& mask : batch.row_masks) {
    const float* row = mask.data + sequence * mask.sequence_stride;
    for (size_t i = 0; i < batch.length; ++i) read[i] |= row[i * mask.position_stride] != 0;
  }
  if (proven || !batch.skip_padding) return read;
  for (size_t query = 0; query < (offsets.vary_by_query() ? batch.length : 1); ++query) {
    offsets.ForEachHead(query, [&](const std::vector<float>& values) {
      for (size_t key = 0; key < values.size(); ++key) read[key] |= !(values[key] < -kMaskedGap);
    });
  }
  return read;
}

// Marks what the read rows attend to, directly or through other rows, and fills in the plan's dropped offsets.
Flags AttendedRows(const Flags& read, Offsets& offsets, SequencePlan& plan) {
  Flags attended(read.size());
  std::vector<int32_t> pending = plan.read;
  plan.dropped_offsets.assign(read.size(), -kInfinity);
  while (!pending.empty()) {
    const size_t query = pending.back();
    pending.pop_back();
    float dropped = -kInfinity;
    offsets.ForEachHead(query, [&](const std::vector<float>& values) {
      float best = -kInfinity;
      for (const float value : values) best = std::max(best, value);
      for (size_t key = 0; key < values.size(); ++key) {
        if (values[key] < best - kMaskedGap) {
          dropped = std::max(dropped, values[key]);
        } else if (!attended[key]) {
          attended[key] = true;
          if (!read[key]) pending.push_back(static_cast<int32_t>(key));
        }
      }
    });
    plan.dropped_offsets[query] = dropped;
    if (!offsets.vary_by_query()) {
      plan.dropped_offsets.assign(read.size(), dropped);
      break;
    }
  }
  return attended;
}

}  // namespace

SequencePlan PlanSequence(const Batch& batch, size_t sequence, size_t heads, size_t hidden, bool may_drop_keys) {
  SequencePlan plan;
  plan.sequence = sequence;
  for (const BatchMask& mask : batch.masks) {
    Mask& own = plan.masks.emplace_back(mask.first);
    own.data += sequence * mask.sequence_stride;
    if (IsSameForAllQueries(own, heads, batch.length)) own.query_stride = 0;
  }
  Offsets offsets(plan.masks, heads, batch.length);
  const Flags read = ReadRows(batch, sequence, offsets);
  for (size_t i = 0; i < batch.length; ++i) {
    if (read[i]) plan.read.push_back(static_cast<int32_t>(i));
  }
  if (plan.read.empty()) return plan;

  const Flags attended = may_drop_keys ? AttendedRows(read, offsets, plan) : Flags(batch.length, true);
  for (size_t i = 0; i < batch.length; ++i) {
    if (attended[i] || read[i]) (attended[i] ? plan.keys : plan.others).push_back(static_cast<int32_t>(i));
    if (attended[i]) continue;
    const float length = Length(batch.input + (sequence * batch.length + i) * hidden, hidden);
    plan.longest_dropped_input = std::isnan(length) ? kInfinity : std::max(plan.longest_dropped_input, length);
  }
  if (plan.keys.size() == batch.length) plan.dropped_offsets.clear();
  return plan;
}

}  // namespace model_modifier
