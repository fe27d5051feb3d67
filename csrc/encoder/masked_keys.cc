#include "encoder/masked_keys.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "encoder/tiling.h"
#include "encoder/workspace.h"

namespace model_modifier {
namespace {

constexpr float kMaskedGap = 5000;  // half of the weakest mask in common use, -10000
// The kernels' exponential is exactly 0 this far below the best score, so a text has the same bits either way.
constexpr float kNegligibleScore = 70;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A row that no norm bounds is taken to be below this, far past where the squares of its channels overflow. Only masks
// such as -inf and the lowest float then outweigh its key.
constexpr float kUnboundedRow = 1e24f, kUnboundedGap = 1e30f;

// A mask by distance that takes off no more than this is a bias, as ALiBi is on the longest input.
constexpr float kDeepestBias = 1e5;

bool VariesByQuery(const MaskSet& set) {
  return std::ranges::any_of(set.masks, [](const Mask& mask) { return mask.query_stride || !mask.window.is_open(); });
}

// What a mask whose formula gives `m`, and that is no gate, makes of a score.
float Masked(const Mask& mask, float m, float score) {
  const float scaled = mask.value * m;
  if (mask.kind == MaskKind::kAdd) return score + scaled;
  if (mask.kind == MaskKind::kSelect) return m == 0 ? mask.value : score;
  // A score that is amplified has no known bound. NaN compares as never masked.
  return score * (std::abs(scaled) <= 1 ? scaled : std::nanf(""));
}

// What the masks make of a score of 0, for the keys in a window about one query.
class Offsets {
 public:
  explicit Offsets(size_t length) : values_(length) {}

  void Find(const MaskSet& set, size_t head, ptrdiff_t query, Window window) {
    first_ = std::max<ptrdiff_t>(query - window.before, 0);
    end_ = std::min(query + window.after + 1, std::ssize(values_));
    std::fill(values_.begin() + first_, values_.begin() + end_, 0.0f);
    for (const Mask mask : set.masks) {
      const float* row = mask.data + head * mask.head_stride + query * mask.query_stride;
      for (const ptrdiff_t key : keys()) {
        const bool is_inside = key >= query - mask.window.before && key <= query + mask.window.after;
        values_[key] = Masked(mask, is_inside ? row[key * mask.key_stride] : mask.outside, values_[key]);
      }
    }
  }

  std::ranges::iota_view<ptrdiff_t, ptrdiff_t> keys() const { return {first_, end_}; }
  float operator[](ptrdiff_t key) const { return values_[key]; }
  float Best() const {
    float best = -kInfinity;
    for (const ptrdiff_t key : keys()) best = std::max(best, values_[key]);
    return best;
  }

 private:
  std::vector<float> values_;
  ptrdiff_t first_ = 0, end_ = 0;
};

// The largest function(m) over all that a mask's formula gives, or NaN if one is.
template <class Function>
float Largest(const Mask& mask, size_t heads, size_t length, const Function& function) {
  float largest = -kInfinity;
  // The first and the last query have all distances between them.
  const size_t step = mask.query_stride < 0 ? std::max<size_t>(length - 1, 1) : mask.query_stride ? 1 : length;
  for (size_t head = 0; head < (mask.head_stride ? heads : 1); ++head) {
    for (ptrdiff_t query = 0; query < static_cast<ptrdiff_t>(length); query += step) {
      const float* row = mask.data + head * mask.head_stride + query * mask.query_stride;
      for (size_t key = 0; key < (mask.key_stride ? length : 1); ++key) {
        const float value = function(row[key * mask.key_stride]);
        if (value > largest || std::isnan(value)) largest = value;
      }
    }
  }
  return largest;
}

// Upper bound on what the masks, of which none multiplies, make of a score of 0 outside the window of one of them.
float OffsetOutside(const MaskSet& set, const Mask& windowed, size_t length) {
  float offset = 0;
  for (const Mask& mask : set.masks) {
    const auto masked = [&](float m) { return Masked(mask, m, offset); };
    const float outside = mask.window.is_open() ? -kInfinity : masked(mask.outside);
    offset = &mask == &windowed ? outside : std::max(Largest(mask, set.heads, length, masked), outside);
  }
  return offset;
}

float LargestEmbedding(const Call& call, const Embeddings& embeddings, std::span<const size_t> tokens) {
  constexpr size_t kAtOnce = 128;
  const size_t stride = Stride(embeddings.width());
  const Workspace workspace(sizeof(float) * kAtOnce * stride);
  const Rows rows{reinterpret_cast<float*>(workspace.data()), stride};
  float largest = 0, norms[kAtOnce];
  for (size_t first = 0; first < tokens.size(); first += kAtOnce) {
    const size_t count = std::min(kAtOnce, tokens.size() - first);
    embeddings.Read(tokens.subspan(first, count), rows);
    ForEachRow(call.team, count, [&](size_t row, size_t) { norms[row] = L2Norm(rows[row], call.description.hidden); });
    for (const float norm : std::span(norms, count)) largest = std::isnan(norm) ? kInfinity : std::max(largest, norm);
  }
  return largest;
}

}  // namespace

MaskOutline OutlineOf(const MaskSet& set, size_t length) {
  MaskOutline outline{.masks = {}, .bias = 0, .reach = {}, .beyond = -kInfinity};
  const bool multiplies = std::ranges::count(set.masks, MaskKind::kMultiply, &Mask::kind);
  for (const Mask& mask : set.masks) {
    const auto most = [&](float sign) {
      return Largest(mask, set.heads, length, [&](float m) { return sign * mask.value * m; });
    };
    if (!multiplies && mask.kind == MaskKind::kAdd && mask.query_stride < 0 && mask.window.is_open() &&
        most(-1) < kDeepestBias) {
      outline.bias += std::max(most(1), 0.0f);
    } else if (mask.kind != MaskKind::kGate) {
      outline.masks.masks.push_back(mask);
      if (mask.head_stride) outline.masks.heads = set.heads;
    }
  }
  for (const Mask& mask : outline.masks.masks) {
    if (multiplies || mask.window.is_open()) continue;
    const float offset = OffsetOutside(outline.masks, mask, length);
    if (!(offset < -kMaskedGap)) continue;
    outline.reach = {std::min(outline.reach.before, mask.window.before),
                     std::min(outline.reach.after, mask.window.after)};
    outline.beyond = std::max(outline.beyond, offset);
  }
  return outline;
}

Flags UnmaskedKeys(std::span<const MaskOutline> outlines, size_t length) {
  Flags unmasked(length);
  Offsets offsets(length);
  for (const auto& [set, bias, reach, beyond] : outlines) {
    for (size_t row = 0, rows = set.heads * (VariesByQuery(set) ? length : 1); row < rows; ++row) {
      offsets.Find(set, row % set.heads, row / set.heads, reach);
      for (const ptrdiff_t key : offsets.keys()) unmasked[key] |= !(offsets[key] < -kMaskedGap);
    }
  }
  return unmasked;
}

float MaskedGap(const Description& description) {
  const auto is_unbounded = [](const LayerDescription& previous, const LayerDescription& layer) {
    return !previous.feed_forward.norm_after && !layer.attention.norm_before && !layer.key_norm;
  };
  return std::ranges::adjacent_find(description.layers, is_unbounded) == description.layers.end() ? kMaskedGap
                                                                                                  : kUnboundedGap;
}

DroppedKeys DropMaskedKeys(std::span<const MaskOutline> outlines, float gap, const Flags& read) {
  const size_t length = read.size();
  DroppedKeys dropped{.positions = {}, .offsets = std::vector(outlines.size(), std::vector<float>(length, -kInfinity))};
  Flags attended(length);
  size_t unattended = length;
  Offsets offsets(length);
  std::vector<int32_t> pending;
  for (size_t position = 0; position < length; ++position) {
    if (read[position]) pending.push_back(static_cast<int32_t>(position));
  }
  // Marks the keys that a query attends to, and returns the largest offset among the rest.
  const auto visit = [&](const MaskOutline& outline, size_t query) {
    const auto& [set, bias, reach, beyond] = outline;
    float largest = -kInfinity;
    for (size_t head = 0; head < set.heads; ++head) {
      offsets.Find(set, head, query, reach);
      float best = offsets.Best();
      if (beyond < best - gap) {
        largest = std::max(largest, beyond);
      } else {
        offsets.Find(set, head, query, Window{});
        best = offsets.Best();
      }
      for (const ptrdiff_t key : offsets.keys()) {
        if (offsets[key] < best - gap) {
          largest = std::max(largest, offsets[key]);
        } else if (!attended[key]) {
          attended[key] = true, --unattended;
          if (!read[key]) pending.push_back(static_cast<int32_t>(key));
        }
      }
    }
    return largest + bias;
  };
  for (bool is_first = true; !pending.empty() && unattended > 0; is_first = false) {
    const size_t query = pending.back();
    pending.pop_back();
    for (size_t i = 0; i < outlines.size(); ++i) {
      if (VariesByQuery(outlines[i].masks)) {
        dropped.offsets[i][query] = visit(outlines[i], query);
      } else if (is_first) {
        std::ranges::fill(dropped.offsets[i], visit(outlines[i], query));
      }
    }
  }
  for (size_t position = 0; position < length; ++position) {
    if (!attended[position]) dropped.positions.push_back(static_cast<int32_t>(position));
  }
  return dropped;
}

MaskedKeyProof::MaskedKeyProof(const Call& call, const Embeddings& embeddings, const Positions& positions,
                               std::span<const size_t> tokens)
    : call_(call), positions_(positions) {
  const LayerDescription& first = call.description.layers[0];
  if (tokens.empty() || first.attention.norm_before || first.key_norm) return;
  const NormWeights* norm = embeddings.final_norm();
  embedding_bound_ = norm ? norm->output_bound() : LargestEmbedding(call, embeddings, tokens);
}

float MaskedKeyProof::InputBound(size_t layer) const {
  const auto& described = call_.description.layers;
  const auto& packed = call_.model.packed().layers;
  if (const auto norm = described[layer].attention.norm_before) return packed[layer]->norm(*norm).output_bound();
  if (layer == 0) return embedding_bound_;
  const auto norm = described[layer - 1].feed_forward.norm_after;
  return norm ? packed[layer - 1]->norm(*norm).output_bound() : kUnboundedRow;
}

float MaskedKeyProof::KeyBound(size_t layer, size_t head) const {
  const LayerDescription& described = call_.description.layers[layer];
  const Layer& packed = *call_.model.packed().layers[layer];
  const float before_rotary = described.key_norm
                                  ? packed.norm(*described.key_norm).output_bound()
                                  : packed.KeyBound(described.sizes.KeyValueHead(head), InputBound(layer));
  return before_rotary * positions_.RotaryGain(layer);
}

MaskedKeyProof::ScoreBound MaskedKeyProof::BoundScores(size_t layer, size_t head) const {
  const LayerDescription& described = call_.description.layers[layer];
  const Layer& packed = *call_.model.packed().layers[layer];
  const float key = KeyBound(layer, head);
  ScoreBound bound{.slope = key, .base = 0};
  if (const auto& term = described.relative[kRelativeKeys]) {
    bound.slope += std::abs(term->scale / described.scale) * packed.RelativeBound(kRelativeKeys);
  }
  if (const auto& term = described.relative[kRelativeQueries]) {
    bound.base += std::abs(term->scale) * key * packed.RelativeBound(kRelativeQueries);
  }
  return bound;
}

bool MaskedKeyProof::ScoreBound::IsNegligible(float offset, const Attention& attention, size_t query) const {
  const float norm = attention.query_norms[query];
  // A query with NaN in it gives NaN with any keys.
  return std::isnan(norm) || offset + (slope * norm + base) < attention.best_scores[query] - kNegligibleScore;
}

std::pair<size_t, size_t> MaskedKeyProof::QueriesInDoubt(size_t layer, const MaskOutline& outline,
                                                         const Attention& attention) const {
  const ScoreBound bound = BoundScores(layer, attention.head);
  size_t first = 0, end = attention.query_count;
  while (first < end && bound.IsNegligible(outline.beyond + outline.bias, attention, first)) ++first;
  while (first < end && bound.IsNegligible(outline.beyond + outline.bias, attention, end - 1)) --end;
  return {first, end - first};
}

bool MaskedKeyProof::Holds(size_t layer, const DroppedKeys& dropped, const Attention& attention) const {
  const ScoreBound bound = BoundScores(layer, attention.head);
  const std::vector<float>& offsets = dropped.offsets[call_.description.layers[layer].mask_set];
  for (size_t i = 0; i < attention.query_count; ++i) {
    if (!bound.IsNegligible(offsets[attention.query_positions[i]], attention, i)) return false;
  }
  return true;
}

}  // namespace model_modifier
