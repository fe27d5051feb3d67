// The sizes and constants that all layers of an encoder share.
#pragma once

#include "kernels/kernels.h"

namespace model_modifier {

// The four products of a layer. Query, key and value are one, with columns [query | key | value], each padded.
enum Part { kQkv, kAttentionOut, kUp, kDown, kPartCount };

struct Architecture {
  size_t hidden, heads, head_size, intermediate;
  Activation activation;
  bool norm_first;
  float scale;
  float epsilons[2];

  size_t inner() const { return heads * head_size; }
  size_t Depth(Part part) const { return part == kAttentionOut ? inner() : part == kDown ? intermediate : hidden; }
  size_t PaddedColumns(Part part) const {
    return part == kQkv ? 3 * Padded(inner()) : Padded(part == kUp ? intermediate : hidden);
  }
  // Calibration numbers a layer's channels through the inputs of its parts. kPartCount gives their count.
  size_t FirstChannel(Part part) const {
    return part == kQkv ? 0 : FirstChannel(Part(part - 1)) + Depth(Part(part - 1));
  }
};

}  // namespace model_modifier
