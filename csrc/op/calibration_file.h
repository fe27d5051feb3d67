// The file that calibration records into. docs/op.md gives its format.
#pragma once

#include <string>
#include <vector>

#include "encoder/statistics.h"

namespace model_modifier {

// Merges `statistics` into the file's entry for `key`. Threads and processes may do so at the same time.
// Returns false if the file's folder does not exist.
bool RecordCalibration(const std::string& path, const std::string& key, std::vector<ChannelStatistics> statistics);

}  // namespace model_modifier
