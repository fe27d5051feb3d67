#include "encoder/cpu_quota.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

namespace model_modifier {
namespace {

namespace fs = std::filesystem;

bool ListsCpu(const std::string& controllers) { return ("," + controllers + ",").find(",cpu,") != std::string::npos; }

// Version 2 writes "max" for no limit, and version 1 writes -1.
size_t QuotaOf(const fs::path& group) {
  int64_t quota = 0, period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : SIZE_MAX;
}

// Lines are "id:controllers:path", and version 2 lists no controllers.
fs::path GroupOfProcess(const fs::path& root, bool version_2) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       getline(file, id, ':') && getline(file, controllers, ':') && getline(file, path);) {
    if (version_2 ? controllers.empty() : ListsCpu(controllers)) return path;
  }
  return "/";
}

// mountinfo writes a space or a backslash as \ and three octal digits.
std::string Unescaped(std::string text) {
  for (size_t at = 0; (at = text.find('\\', at)) != std::string::npos; ++at) {
    text.replace(at, 4, 1, static_cast<char>(std::strtol(text.substr(at + 1, 3).c_str(), nullptr, 8)));
  }
  return text;
}

}  // namespace

size_t CpuQuota(const fs::path& root) {
  // Where containers have their own group, even if /proc cannot be read.
  size_t least = std::min(QuotaOf(root / "sys/fs/cgroup"), QuotaOf(root / "sys/fs/cgroup/cpu"));
  std::ifstream mounts(root / "proc/self/mountinfo");
  // Lines are "id parent device root mount-point options... - type source options".
  for (std::string line; getline(mounts, line);) {
    std::string skipped, mounted_group, mount_point, type, options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> mounted_group >> mount_point;
    std::istringstream(line.substr(std::min(line.find(" - "), line.size()))) >> skipped >> type >> skipped >> options;
    if (type != "cgroup2" && !(type == "cgroup" && ListsCpu(options))) continue;
    fs::path group = root / fs::path(Unescaped(mount_point)).relative_path();
    const fs::path below = GroupOfProcess(root, type == "cgroup2").lexically_relative(Unescaped(mounted_group));
    if (below.empty() || *below.begin() == "..") continue;  // this mount shows another part of the tree
    least = std::min(least, QuotaOf(group));
    for (const fs::path& name : below) least = std::min(least, QuotaOf(group /= name));
  }
  return least;
}

}  // namespace model_modifier
