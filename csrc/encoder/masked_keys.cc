#include "encoder/masked_keys.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "encoder/tiling.h"
#include "encoder/workspace.h"

namespace model_modifier {
namespace {

constexpr float kMaskedGap = 5000;  // half of the weakest mask in common use, -10000
// The kernels' exponential is exactly 0 this far below the best score, so a text has the same bits either way.
constexpr float kNegligibleScore = 70;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

bool VariesByQuery(const MaskSet& set) {
  return std::ranges::any_of(set.masks,
                             [](const Mask& mask) { return mask.kind != MaskKind::kGate && mask.query_stride; });
}

// What the masks make of a score of 0, by key.
void FindOffsets(const MaskSet& set, size_t head, ptrdiff_t query, std::vector<float>& offsets) {
  std::ranges::fill(offsets, 0.0f);
  for (const Mask mask : set.masks) {
    const float* row = mask.data + head * mask.head_stride + query * mask.query_stride;
    for (size_t key = 0; key < offsets.size(); ++key) {
      const float m = row[key * mask.key_stride], scaled = mask.value * m;
      float& offset = offsets[key];
      if (mask.kind == MaskKind::kAdd) offset += scaled;
      if (mask.kind == MaskKind::kSelect && m == 0) offset = mask.value;
      // A score that is amplified has no known bound. NaN compares as never masked.
      if (mask.kind == MaskKind::kMultiply) offset *= std::abs(scaled) <= 1 ? scaled : std::nanf("");
    }
  }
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

Flags UnmaskedKeys(const SequenceMasks& masks, size_t length) {
  Flags unmasked(length);
  std::vector<float> offsets(length);
  for (const MaskSet& set : masks.sets) {
    for (size_t row = 0, rows = set.heads * (VariesByQuery(set) ? length : 1); row < rows; ++row) {
      FindOffsets(set, row % set.heads, row / set.heads, offsets);
      for (size_t key = 0; key < length; ++key) unmasked[key] |= !(offsets[key] < -kMaskedGap);
    }
  }
  return unmasked;
}

bool CanBoundKeys(const Description& description) {
  const auto& layers = description.layers;
  return std::ranges::adjacent_find(layers, [](const LayerDescription& previous, const LayerDescription& layer) {
           return !previous.feed_forward_norms.after && !layer.attention_norms.before;
         }) == layers.end();
}

DroppedKeys DropMaskedKeys(const SequenceMasks& masks, const Flags& read) {
  const size_t length = read.size();
  DroppedKeys dropped{.positions = {},
                      .offsets = std::vector(masks.sets.size(), std::vector<float>(length, -kInfinity))};
  Flags attended(length);
  size_t unattended = length;
  std::vector<float> offsets(length);
  std::vector<int32_t> pending;
  for (size_t position = 0; position < length; ++position) {
    if (read[position]) pending.push_back(static_cast<int32_t>(position));
  }
  // Marks the keys that a query attends to, and returns the largest offset among the rest.
  const auto visit = [&](const MaskSet& set, size_t query) {
    float largest = -kInfinity;
    for (size_t head = 0; head < set.heads; ++head) {
      FindOffsets(set, head, query, offsets);
      float best = -kInfinity;
      for (const float offset : offsets) best = std::max(best, offset);
      for (size_t key = 0; key < length; ++key) {
        if (offsets[key] < best - kMaskedGap) {
          largest = std::max(largest, offsets[key]);
        } else if (!attended[key]) {
          attended[key] = true, --unattended;
          if (!read[key]) pending.push_back(static_cast<int32_t>(key));
        }
      }
    }
    return largest;
  };
  for (bool is_first = true; !pending.empty() && unattended > 0; is_first = false) {
    const size_t query = pending.back();
    pending.pop_back();
    for (size_t i = 0; i < masks.sets.size(); ++i) {
      if (VariesByQuery(masks.sets[i])) {
        dropped.offsets[i][query] = visit(masks.sets[i], query);
      } else if (is_first) {
        std::ranges::fill(dropped.offsets[i], visit(masks.sets[i], query));
      }
    }
  }
  for (size_t position = 0; position < length; ++position) {
    if (!attended[position]) dropped.positions.push_back(static_cast<int32_t>(position));
  }
  return dropped;
}

DroppedKeyProof::DroppedKeyProof(const Call& call, const Embeddings& embeddings, std::span<const size_t> tokens)
    : call_(call) {
  if (tokens.empty() || call.description.layers[0].attention_norms.before) return;
  const NormWeights* norm = embeddings.final_norm();
  embedding_bound_ = norm ? norm->output_bound() : LargestEmbedding(call, embeddings, tokens);
}

float DroppedKeyProof::InputBound(size_t layer) const {
  const auto& described = call_.description.layers;
  const auto& packed = call_.model.packed().layers;
  if (const auto norm = described[layer].attention_norms.before) return packed[layer]->norm(*norm).output_bound();
  if (layer == 0) return embedding_bound_;
  return packed[layer - 1]->norm(*described[layer - 1].feed_forward_norms.after).output_bound();
}

bool DroppedKeyProof::Holds(size_t layer, const DroppedKeys& dropped, const Attention& attention) const {
  const float key_bound = call_.model.packed().layers[layer]->KeyBound(attention.head, InputBound(layer));
  const std::vector<float>& offsets = dropped.offsets[call_.description.layers[layer].mask_set];
  for (size_t i = 0; i < attention.query_count; ++i) {
    const float norm = attention.query_norms[i], most = offsets[attention.query_positions[i]] + norm * key_bound;
    // A query with NaN in it gives NaN with any keys.
    if (!std::isnan(norm) && !(most < attention.best_scores[i] - kNegligibleScore)) return false;
  }
  return true;
}

}  // namespace model_modifier
