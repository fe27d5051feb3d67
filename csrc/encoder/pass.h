// The forward pass through the layers, for some sequences of a batch.
#pragma once

#include "encoder/layout.h"
#include "encoder/tiling.h"
#include "encoder/workspace.h"

namespace model_modifier {

class Pass {
 public:
  // `statistics` may be null.
  Pass(const Call& call, const Embeddings& embeddings, const Positions& positions,
       const std::vector<SequencePlan>& plans, ChannelStatistics* statistics);

  // Returns false, and records no statistics, if a key that the plans drop might have mattered.
  bool Run();

  // The rows that are read: a segment for each plan. There is room for one more row after them.
  const Layout& layout() const { return read_; }
  Rows output() const { return x_; }

 private:
  struct BoundNorm {
    const NormWeights* weights = nullptr;
    const NormDescription* described = nullptr;
  };

  bool SelfAttention(const MaskedKeyProof& proof);
  void FeedForward();

  void NormalizeAndEncode(Part part, BoundNorm norm);
  void EncodeResidual(Part part, BoundNorm norm, RowGroup group, size_t worker);
  void Encode(Part part, Rows values, RowGroup group, size_t first_channel, size_t count, size_t worker);
  void Record(Part part, Rows values, size_t rows, size_t first_channel, size_t count, size_t worker);
  void KeepReadRows(BoundNorm norm);
  void Project(Part part, size_t rows, size_t first_column, size_t columns, Rows out, bool accumulate);
  void ProjectQueriesKeysAndValues(BoundNorm norm);
  void NormalizeAndTurnHeads();
  void NormalizeHeads(BoundNorm norm, float* heads, size_t worker) const;
  bool Attend(const MaskedKeyProof& proof);
  bool AttendWithHead(const MaskedKeyProof& proof, const Segment& queries, size_t head, size_t worker) const;
  Attention AttentionOf(const Segment& queries, size_t head, float* scratch) const;
  bool FoldsHeads() const;
  bool AttendFolded(const MaskedKeyProof& proof, BoundNorm norm);
  void EncodeContext();
  void ProjectUpAndActivate();
  void ProjectUpThenActivate();
  void ActivateBlock(Rows sums, RowGroup group, size_t first_channel, size_t worker);
  void ProjectOntoResidual(Part part, const Residual& residual);
  void ApplyPendingNorm(size_t row) const;
  std::vector<size_t> TokensLeftOutAsKeys() const;
  void Allocate();

  size_t rows() const { return queries_->rows(); }
  const LayerDescription& layer() const { return call_.description.layers[index_]; }
  const Layer& weights() const { return *call_.model.packed().layers[index_]; }
  BoundNorm NormOf(std::optional<size_t> index) const;
  Operand InputOf(Part part) const;

  const Call& call_;
  const Kernels& kernels_;
  Team& team_;
  const Embeddings& embeddings_;
  const Positions& positions_;
  const std::vector<SequencePlan>& plans_;
  const size_t padded_hidden_;
  ChannelStatistics* statistics_;
  std::vector<std::vector<ChannelStatistics>> seen_;  // by worker, while calibrating

  Layout all_, read_;
  const Layout* queries_ = &all_;  // the rows that x holds
  size_t key_rows_, index_ = 0;
  // The norm that ends a sublayer is applied when the next one reads the row, which is then in cache for both.
  BoundNorm pending_norm_;

  std::optional<Workspace> workspace_;
  Rows x_{}, qkv_{}, context_{}, up_{}, scratch_{};  // x_ is the residual stream; scratch_ has a row for each worker
  std::byte *narrow_, *wide_;                        // encoded inputs: of kDown in wide_, of the other parts in narrow_
};

}  // namespace model_modifier
