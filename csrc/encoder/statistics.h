// What calibration records about a channel.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

namespace model_modifier {

struct ChannelStatistics {
  double count = 0, sum = 0, squares = 0;
  float min = std::numeric_limits<float>::infinity(), max = -min;

  void Add(float value) {
    if (std::isfinite(value)) Merge({1, value, double{value} * value, value, value});
  }
  void Merge(const ChannelStatistics& other) {
    count += other.count, sum += other.sum, squares += other.squares;
    min = std::min(min, other.min), max = std::max(max, other.max);
  }
  double mean() const { return count ? sum / count : 0; }
  double deviation() const { return count ? std::sqrt(std::max(0.0, squares / count - mean() * mean())) : 0; }
};

}  // namespace model_modifier
