// From the last layer's rows to the outputs: pooling and the other steps of the head.
#pragma once

#include "encoder/layout.h"

namespace model_modifier {

class Head {
 public:
  // Allocates the outputs.
  Head(const Call& call, const Model::Allocate& allocate);

  // False if every output is empty.
  bool has_output() const { return has_output_; }

  // Writes the outputs of the plans' sequences. `hidden` holds the rows of `layout`, and has room for one more.
  void Run(const std::vector<SequencePlan>& plans, const Layout& layout, Rows hidden) const;

 private:
  void Pool(const StepDescription& step, const SequencePlan& plan, Rows read, const float* unread, float* out) const;
  void Write(size_t output, const std::vector<SequencePlan>& plans, const Layout& layout, Rows value) const;

  const Call& call_;
  std::vector<float*> outputs_;
  bool has_output_ = false, pools_ = false;
};

}  // namespace model_modifier
