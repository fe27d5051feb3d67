// A run of packed layers, and its forward pass.
#pragma once

#include <memory>
#include <vector>

#include "encoder/batch.h"
#include "encoder/layer.h"
#include "encoder/statistics.h"
#include "encoder/team.h"

namespace model_modifier {

struct Encoder {
  const Kernels* kernels;
  Architecture architecture;
  std::vector<std::shared_ptr<const Layer>> layers;

  // Fills the batch's output. Any number of threads may run one encoder at a time, each with a team of its own.
  // `statistics`, if given, is [layers, channels], and takes in the input of every product.
  void Run(const Batch& batch, Team& team, ChannelStatistics* statistics = nullptr) const;
};

}  // namespace model_modifier
