// Tells a layer's outlying channels from its weights alone, for int8 without calibration.
//
// Training makes a channel large by giving it a long column in the product that writes it, and a large scale or shift
// in the norms. The same few channels stand out in neighbouring layers, so a layer's own weights tell its input's too.
#pragma once

#include <vector>

#include "description/description.h"

namespace model_modifier {

// ChannelHints::gains for all of a layer's channels.
std::vector<float> ChannelGains(const LayerDescription& layer, Tensors weights);

}  // namespace model_modifier
