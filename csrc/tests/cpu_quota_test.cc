#include "encoder/cpu_quota.h"

#include <unistd.h>

#include <fstream>
#include <map>

#include "tests/harness.h"

namespace model_modifier {
namespace {

using Files = std::map<std::string, std::string>;

size_t QuotaWith(Files files, Files more = {}) {
  const auto root = std::filesystem::temp_directory_path() / ("model_modifier_groups_" + std::to_string(getpid()));
  files.merge(more);
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
  const size_t quota = CpuQuota(root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST(TheCpuQuotaIsTheLeastFromTheProcessesGroupUpwards) {
  const Files host = {{"proc/self/cgroup", "0::/pods/one"},
                      {"proc/self/mountinfo",
                       "20 1 8:1 / / rw - ext4 /dev/a rw\n30 20 0:26 / /my\\040groups rw shared:4 - cgroup2 none rw"},
                      {"my groups/pods/other/cpu.max", "100000 100000"}};
  const std::string own = "my groups/pods/one/cpu.max", parent = "my groups/pods/cpu.max";
  Expect(QuotaWith(host, {{own, "max 100000"}}) == SIZE_MAX, "max is no limit");
  Expect(QuotaWith(host, {{own, "250000 100000"}}) == 3, "a part of a CPU must count as one");
  Expect(QuotaWith(host, {{own, "max 100000"}, {parent, "400000 100000"}}) == 4, "a parent's limit must hold");
  Expect(QuotaWith(host, {{own, "200000 100000"}, {parent, "400000 100000"}}) == 2, "the least must hold");
  Expect(QuotaWith({{"sys/fs/cgroup/cpu.max", "200000 100000"}}) == 2, "a container's own group needs no /proc");
}

TEST(TheCpuQuotaOfVersion1IsFoundBelowTheMountedGroup) {
  const Files container = {
      {"proc/self/cgroup", "5:cpuset:/elsewhere\n4:cpu,cpuacct:/docker/id/worker\n0::/"},
      {"proc/self/mountinfo", "31 20 0:27 /docker/id /groups/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"},
      {"groups/cpu,cpuacct/worker/cpu.cfs_period_us", "100000"}};
  const std::string quota = "groups/cpu,cpuacct/worker/cpu.cfs_quota_us";
  Expect(QuotaWith(container, {{quota, "50000"}}) == 1, "version 1 must be read");
  Expect(QuotaWith(container, {{quota, "-1"}}) == SIZE_MAX, "-1 is no limit");
}

}  // namespace
}  // namespace model_modifier
