// How much CPU time the process's control groups allow.
#pragma once

#include <cstddef>
#include <filesystem>

namespace model_modifier {

// In CPUs, rounded up: the least of the limits of the process's group and of those above it, in either version of
// control groups. SIZE_MAX if there is none. `root` stands in for / in tests.
size_t CpuQuota(const std::filesystem::path& root = "/");

}  // namespace model_modifier
