// Hashes of weights. Calibration files hold them, so they are the same in every process and must never change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace model_modifier {

uint64_t Hash(std::span<const std::byte> bytes);

}  // namespace model_modifier
