// The dropping of masked keys, such as padding: which may go, and the proof that they could not have mattered.
//
// A mask of -10000 does not remove a key, it only lowers its score. So a key is dropped on a guess: the masks put it
// far below another for every query that is computed. Each layer then bounds the score that it could have had, by
// Cauchy-Schwarz: at most ‖scaled query‖·‖key‖, and what the masks add. Where that is not far enough below the query's
// best score for the softmax to give it exactly 0, the caller computes those sequences again with all their keys.
//
// A new term of the scores, or a new step between a norm and the keys, must be accounted for here and nowhere else.
#pragma once

#include "encoder/embeddings.h"
#include "encoder/masks.h"

namespace model_modifier {

using Flags = std::vector<char>;

// The positions that are not masked for some query.
Flags UnmaskedKeys(const SequenceMasks& masks, size_t length);

// Whether a norm bounds the keys of each layer after the first. If not, nothing may be dropped.
bool CanBoundKeys(const Description& description);

struct DroppedKeys {
  std::vector<int32_t> positions;  // ascending
  // By mask set and query position, the most that the masks add to the score of a key that the query ignores.
  std::vector<std::vector<float>> offsets;
};

// Keeps what the read rows attend to, directly or through other rows.
DroppedKeys DropMaskedKeys(const SequenceMasks& masks, const Flags& read);

class DroppedKeyProof {
 public:
  // `tokens` are all that have been dropped as keys from the sequences of one pass.
  DroppedKeyProof(const Call& call, const Embeddings& embeddings, std::span<const size_t> tokens);

  // `attention` has been computed, and has reported its queries' best scores and norms.
  bool Holds(size_t layer, const DroppedKeys& dropped, const Attention& attention) const;

 private:
  // Upper bound on the L2 norm of a dropped row as it would enter a layer's key projection.
  float InputBound(size_t layer) const;

  const Call& call_;
  float embedding_bound_ = 0;
};

}  // namespace model_modifier
