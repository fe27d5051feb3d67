// With c the channel centres, F a diagonal of signed factors and H a Hadamard matrix,
//
//   x·W + b = ((x - c)·F·H) · (H⁻¹·F⁻¹·W) + (c·W + b).
//
// int8 rounds the two bracketed factors; the last term stays exact. rotation-inl.h computes the first at run time.
#include "kernels/quantize.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace model_modifier {
namespace {

// Raises each size to at least `share` of their root mean square, which it returns. If all are 0, that counts as 1.
float RaiseSmallest(std::vector<float>& sizes, float share) {
  const double squares = std::inner_product(sizes.begin(), sizes.end(), sizes.begin(), 0.0);
  const float typical = squares > 0 ? static_cast<float>(std::sqrt(squares / sizes.size())) : 1;
  for (float& size : sizes) size = std::max(size, share * typical);
  return typical;
}

// Training gives a large channel a high gain, and small weights where it is read. Guessing too high costs much less
// than guessing too low. The power and the limit suit twelve trained encoders; half or twice the limit does about as
// well.
float GuessDeviation(float gain, float relative_norm) {
  const float excess = gain / std::min(relative_norm, 1.0f);
  return std::min(32.0f, std::pow(excess, 1.25f));
}

// A mean that is small beside a wide deviation comes from a few huge tokens, which the output hardly depends on. Taking
// all of it away would push the other tokens off centre.
std::vector<float> Centres(ChannelHints hints) {
  const double usual = std::accumulate(hints.deviations.begin(), hints.deviations.end(), 0.0) / hints.means.size();
  std::vector<float> centres(hints.means.size());
  std::ranges::transform(hints.means, hints.deviations, centres.begin(), [&](double mean, double deviation) {
    const double trust = mean * mean + usual * usual;
    return trust > 0 ? mean * trust / (trust + deviation * deviation) : 0;
  });
  return centres;
}

// After the rotation, both rounding errors grow with ‖(x - c)·F‖·‖F⁻¹·W‖, which is least when each factor squared is
// its channel's weight norm over its deviation. Channels that look tiny are not trusted to stay so. The random signs
// keep an input of one sign from piling up in the first rotated channel.
void Balance(Rows weights, ChannelHints hints, const StoredDense& stored) {
  std::vector<float> norms(stored.depth), deviations(stored.depth);
  for (size_t k = 0; k < stored.depth; ++k) {
    float squares[kPadding] = {};
    for (size_t first = 0; first < stored.columns; first += kPadding) {
      for (size_t c = 0; c < kPadding; ++c) squares[c] += weights[k][first + c] * weights[k][first + c];
    }
    norms[k] = std::sqrt(std::accumulate(squares, squares + kPadding, 0.0f));
  }
  const float typical_norm = RaiseSmallest(norms, 0.01f);
  std::fill_n(stored.centres(), stored.depth, 0.0f);
  if (hints.deviations.empty()) {
    for (size_t k = 0; k < stored.depth; ++k) {
      deviations[k] = GuessDeviation(k < hints.gains.size() ? hints.gains[k] : 1, norms[k] / typical_norm);
    }
  } else {
    std::ranges::copy(hints.deviations, deviations.begin());
    RaiseSmallest(deviations, 0.5f);
    std::ranges::copy(Centres(hints), stored.centres());
  }
  std::mt19937 signs;
  float* bias = stored.bias();
  for (size_t k = 0; k < stored.depth; ++k) {
    const float centre = stored.centres()[k];
    const float factor = stored.factors()[k] = std::sqrt(norms[k] / deviations[k]) * (signs() & 1 ? -1 : 1);
    const float inverse = 1 / (factor * RotationSize(BlockSize(stored.depth, k / kBlock * kBlock)));
    for (size_t c = 0; c < stored.columns; ++c) {
      bias[c] += centre * weights[k][c];
      weights[k][c] *= inverse;
    }
  }
}

using Strip = float[kBlock][kPadding];

void Rotate(Strip& strip, size_t depth) {
  for (size_t distance = 1; distance < RotationSize(depth); distance *= 2) {
    for (size_t k = 0; k < depth; ++k) {
      if (k & distance) continue;
      float* __restrict first = strip[k], * __restrict second = strip[k + distance];
      for (size_t c = 0; c < kPadding; ++c) {
        const float sum = first[c] + second[c];
        second[c] = first[c] - second[c];
        first[c] = sum;
      }
    }
  }
}

// The smallest scale for each column that keeps weights within ±127, and pairs and strands within their limits.
void FindScales(const Strip& strip, size_t depth, size_t span, float* scales) {
  float largest[kPadding] = {}, inverses[kPadding], pairs[kPadding] = {}, most_squares[kPadding] = {};
  for (size_t k = 0; k < depth; ++k) {
    for (size_t c = 0; c < kPadding; ++c) largest[c] = std::max(largest[c], std::abs(strip[k][c]));
  }
  for (size_t c = 0; c < kPadding; ++c) inverses[c] = largest[c] > 1e-30f ? 1 / largest[c] : 0;
  for (size_t strand = 0; strand < 2 * depth / span; ++strand) {
    float squares[kPadding] = {};
    for (size_t first = strand / 2 * span + strand % 2 * 2, k = first; k < first + span; k += 4) {
      for (size_t c = 0; c < kPadding; ++c) {
        const float left = strip[k][c] * inverses[c], right = strip[k + 1][c] * inverses[c];
        squares[c] += left * left + right * right;
        pairs[c] = std::max(pairs[c], std::abs(left + right));
      }
    }
    for (size_t c = 0; c < kPadding; ++c) most_squares[c] = std::max(most_squares[c], squares[c]);
  }
  for (size_t c = 0; c < kPadding; ++c) {
    const float by_norm = std::sqrt(most_squares[c]) / (kWeightNormLimit - kRoundingNorm);
    scales[c] = largest[c] * std::max({1.0f / 127, pairs[c] / (kPairLimit - 1), by_norm});
  }
}

void Round(const Strip& strip, size_t depth, const float* scales, int8_t* out, size_t stride) {
  float inverses[kPadding];
  for (size_t c = 0; c < kPadding; ++c) inverses[c] = scales[c] > 1e-30f ? 1 / scales[c] : 0;
  for (size_t k = 0; k < depth; ++k) {
    for (size_t c = 0; c < kPadding; ++c) {
      // Adding 1.5·2²³ rounds to an integer and leaves it in the lowest byte.
      const float shifted = strip[k][c] * inverses[c] + 0x1.8p23f;
      int32_t bits;
      __builtin_memcpy(&bits, &shifted, sizeof bits);
      out[k * stride + c] = static_cast<int8_t>(bits);
    }
  }
}

}  // namespace

void Quantize(float* values, ChannelHints hints, const StoredDense& stored) {
  const Rows weights{values, stored.columns};
  Balance(weights, hints, stored);
  Strip strip;
  for (size_t channel = 0; channel < stored.depth; channel += kBlock) {
    const size_t depth = BlockSize(stored.depth, channel);
    for (size_t column = 0; column < stored.columns; column += kPadding) {
      for (size_t k = 0; k < depth; ++k) std::copy_n(weights[channel + k] + column, kPadding, strip[k]);
      float* scales = stored.scales() + channel / kBlock * stored.columns + column;
      Rotate(strip, depth);
      FindScales(strip, depth, stored.span(), scales);
      Round(strip, depth, scales, static_cast<int8_t*>(stored.values()) + channel * stored.columns + column,
            stored.columns);
    }
  }
}

void Dequantize(const StoredDense& stored, size_t first_column, Rows out) {
  Strip strip;
  for (size_t channel = 0; channel < stored.depth; channel += kBlock) {
    const size_t depth = BlockSize(stored.depth, channel);
    for (size_t column = first_column; column < stored.columns; column += kPadding) {
      const int8_t* values = static_cast<const int8_t*>(stored.values()) + channel * stored.columns + column;
      const float* scales = stored.scales() + channel / kBlock * stored.columns + column;
      for (size_t k = 0; k < depth; ++k) {
        for (size_t c = 0; c < kPadding; ++c) strip[k][c] = values[k * stored.columns + c] * scales[c];
      }
      Rotate(strip, depth);
      const Rows weights = out.From(0, column - first_column);
      for (size_t k = channel; k < std::min(channel + depth, stored.channels); ++k) {
        const float factor = stored.factors()[k], centre = stored.centres()[k];
        for (size_t c = 0; c < kPadding; ++c) {
          weights[k][c] = strip[k - channel][c] * factor;
          weights[stored.channels][c] -= centre * weights[k][c];
        }
      }
    }
  }
}

}  // namespace model_modifier
