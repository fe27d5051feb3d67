// A described model with its packed weights, and one call of it.
#pragma once

#include <functional>

#include "encoder/packing.h"
#include "encoder/statistics.h"

namespace model_modifier {

class Model {
 public:
  // Returns room for an output of that shape.
  using Allocate = std::function<float*(size_t output, const Shape& shape)>;

  // Keeps none of `weights`.
  Model(const Kernels& kernels, std::shared_ptr<const Description> description, Tensors weights, const Hashes& hashes,
        Team& team)
      : kernels_(kernels),
        description_(std::move(description)),
        packed_(kernels, *description_, weights, hashes, team),
        fingerprint_(Fingerprint(*description_, hashes)) {}

  // Of `weights`, it reads only the tables. Any number of threads may run one model at a time, each with a team of its
  // own. `statistics`, if given, has an entry for each channel, and takes in the input of every product of the layers.
  void Run(Tensors inputs, Tensors weights, const Allocate& allocate, Team& team,
           ChannelStatistics* statistics = nullptr) const;

  const Kernels& kernels() const { return kernels_; }
  const Description& description() const { return *description_; }
  const PackedWeights& packed() const { return packed_; }
  const std::string& fingerprint() const { return fingerprint_; }

 private:
  const Kernels& kernels_;
  std::shared_ptr<const Description> description_;
  PackedWeights packed_;
  std::string fingerprint_;
};

}  // namespace model_modifier
