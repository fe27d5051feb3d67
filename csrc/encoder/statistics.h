// What calibration records about a channel.
#pragma once

#include <algorithm>
#include <cmath>

namespace model_modifier {

struct ChannelStatistics {
  double count = 0, sum = 0, squares = 0;

  void Add(float value) {
    if (std::isfinite(value)) Merge({1, value, double{value} * value});
  }
  void Merge(const ChannelStatistics& other) { count += other.count, sum += other.sum, squares += other.squares; }
  double mean() const { return count ? sum / count : 0; }
  double deviation() const { return count ? std::sqrt(std::max(0.0, squares / count - mean() * mean())) : 0; }
};

}  // namespace model_modifier
