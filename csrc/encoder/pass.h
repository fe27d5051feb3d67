// The forward pass over some sequences of a batch.
#pragma once

#include "encoder/encoder.h"

namespace model_modifier {

// Writes the rows that the plans read. Returns false, having written nothing, if a key that the plans leave out might
// have mattered.
bool RunPass(const Encoder& encoder, const Batch& batch, const std::vector<SequencePlan>& plans, Team& team,
             ChannelStatistics* statistics);

}  // namespace model_modifier
