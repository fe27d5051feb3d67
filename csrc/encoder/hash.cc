#include "encoder/hash.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace model_modifier {
namespace {

// The round and the primes of xxHash64.
constexpr uint64_t kPrimes[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63};

uint64_t Mix(uint64_t state, uint64_t word) { return std::rotl(state + word * kPrimes[1], 31) * kPrimes[0]; }

}  // namespace

uint64_t Hash(std::span<const std::byte> bytes) {
  uint64_t lanes[4] = {kPrimes[0], kPrimes[1], kPrimes[2], kPrimes[3]};
  const auto take = [&](const std::byte* data) {
    for (uint64_t& lane : lanes) {
      uint64_t word;
      std::memcpy(&word, data, sizeof word);
      lane = Mix(lane, word), data += sizeof word;
    }
  };
  const size_t whole = bytes.size() / sizeof lanes * sizeof lanes;
  for (size_t i = 0; i < whole; i += sizeof lanes) take(&bytes[i]);
  std::byte last[sizeof lanes] = {};
  std::ranges::copy(bytes.subspan(whole), last);
  take(last);
  uint64_t hash = bytes.size();
  for (const uint64_t lane : lanes) hash = Mix(hash ^ hash >> 29, lane);
  return hash ^ hash >> 32;
}

}  // namespace model_modifier
