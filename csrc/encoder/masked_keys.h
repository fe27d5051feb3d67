// The leaving out of masked keys: which may go, and the proof that they could not have mattered.
//
// A mask of -10000 does not remove a key, it only lowers its score. So a key is left out on a guess: the masks put it
// far below another. Each layer then bounds the score that it could have had, by Cauchy-Schwarz: at most
// ‖scaled query‖·‖key‖, the like for relative terms, and what the masks add. Where that is not far enough below the
// query's best score for the softmax to give it exactly 0, the caller computes again with those keys.
//
// Keys are left out in two ways. Those that no query attends to, such as padding, are dropped: their rows are never
// computed. Those outside a window are skipped by the queries that do not reach them.
//
// A new term of the scores, or a new step between a norm and the keys, must be accounted for here and nowhere else.
#pragma once

#include "encoder/embeddings.h"
#include "encoder/masks.h"
#include "encoder/positions.h"

namespace model_modifier {

using Flags = std::vector<char>;

// What of a mask set bears on the guess.
struct MaskOutline {
  MaskSet masks;  // without its position biases, which would only make the guess take heads · length² steps
  float bias;     // the most that those add
  Window reach;   // the keys that a query may attend to
  float beyond;   // the most that `masks` add to the score of any other
};
MaskOutline OutlineOf(const MaskSet& set, size_t length);

// The positions that are not masked for some query, in some mask set.
Flags UnmaskedKeys(std::span<const MaskOutline> outlines, size_t length);

// How far below another the masks must put a key for it to be dropped. That is more where no norm bounds the keys.
float MaskedGap(const Description& description);

struct DroppedKeys {
  std::vector<int32_t> positions;  // ascending
  // By mask set and query position, the most that the masks add to the score of a key that the query ignores.
  std::vector<std::vector<float>> offsets;
};

// Keeps what the read rows attend to, directly or through other rows.
DroppedKeys DropMaskedKeys(std::span<const MaskOutline> outlines, float gap, const Flags& read);

class MaskedKeyProof {
 public:
  // `tokens` are all that the first layer may leave out as keys, in one pass.
  MaskedKeyProof(const Call& call, const Embeddings& embeddings, const Positions& positions,
                 std::span<const size_t> tokens);

  // In both, `attention` has been computed, and has reported its queries' best scores and norms.
  // The queries from the first to the last that a key beyond their reach might matter to, as first and count.
  std::pair<size_t, size_t> QueriesInDoubt(size_t layer, const MaskOutline& outline, const Attention& attention) const;
  bool Holds(size_t layer, const DroppedKeys& dropped, const Attention& attention) const;

 private:
  // Upper bound on a score before the masks: slope · ‖scaled query‖ + base.
  struct ScoreBound {
    float slope, base;
    bool IsNegligible(float offset, const Attention& attention, size_t query) const;
  };

  ScoreBound BoundScores(size_t layer, size_t head) const;
  // Upper bounds on L2 norms: of a key, and of a row as it enters a layer's key projection.
  float KeyBound(size_t layer, size_t head) const;
  float InputBound(size_t layer) const;

  const Call& call_;
  const Positions& positions_;
  float embedding_bound_ = 0;
};

}  // namespace model_modifier
