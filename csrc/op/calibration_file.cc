#include "op/calibration_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "op/status.h"
#include "tensorflow/core/example/feature.pb.h"
#include "tensorflow/core/platform/env.h"

namespace model_modifier {
namespace {

constexpr int64_t kFormatVersion = 2;  // version 1 also had each channel's minimum and maximum

// An existing file is only ever replaced if it is a calibration file.
tensorflow::Features Read(const std::string& path) {
  tensorflow::Features file;
  std::string bytes;
  const absl::Status status = tensorflow::ReadFileToString(tensorflow::Env::Default(), path, &bytes);
  if (!absl::IsNotFound(status)) Check(status);
  Require(file.ParseFromString(bytes), path, " is not a calibration file; choose another path");
  auto& version = *(*file.mutable_feature())["format_version"].mutable_int64_list();
  if (bytes.empty()) version.add_value(kFormatVersion);
  Require(version.value_size() == 1 && version.value(0) >= 1 && version.value(0) <= kFormatVersion, path,
          " is not a calibration file of a format version up to ", kFormatVersion, "; choose another path");
  return file;
}

}  // namespace

bool RecordCalibration(const std::string& given, const std::string& key, std::vector<ChannelStatistics> statistics) {
  // The file is replaced by a rename, so the lock is on its folder.
  const std::filesystem::path path = std::filesystem::weakly_canonical(std::filesystem::absolute(given));
  const int folder = open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0 && (errno == ENOENT || errno == ENOTDIR)) return false;
  if (folder < 0) Check(absl::ErrnoToStatus(errno, absl::StrCat("cannot open the folder of ", given)));
  const absl::Cleanup unlock = [&] { close(folder); };
  while (flock(folder, LOCK_EX) != 0) {
    if (errno != EINTR) Check(absl::ErrnoToStatus(errno, absl::StrCat("cannot lock the folder of ", given)));
  }

  tensorflow::Features file = Read(path);
  const auto feature = [&](const char* name) -> auto& {
    return (*file.mutable_feature())[absl::StrCat(key, "/", name)];
  };
  const auto floats = [&](const char* name) -> auto& { return *feature(name).mutable_float_list()->mutable_value(); };
  auto& counts = *feature("count").mutable_int64_list()->mutable_value();
  auto &means = floats("mean"), &deviations = floats("deviation");
  const int size = static_cast<int>(statistics.size()), recorded = counts.size();
  for (auto* values : {&means, &deviations}) {
    Require(values->size() == recorded && (recorded == 0 || recorded == size), given,
            " holds another model's calibration; choose another path");
    values->Resize(size, 0);
  }
  counts.Resize(size, 0);
  for (int i = 0; i < size; ++i) {
    ChannelStatistics& channel = statistics[i];
    const double count = static_cast<double>(counts[i]), mean = means[i], deviation = deviations[i];
    if (count > 0) channel.Merge({count, count * mean, count * (deviation * deviation + mean * mean)});
    if (channel.count == 0) continue;
    counts[i] = static_cast<int64_t>(channel.count);
    means[i] = static_cast<float>(channel.mean());
    deviations[i] = static_cast<float>(channel.deviation());
  }

  tensorflow::Env* env = tensorflow::Env::Default();
  const std::string partial = absl::StrCat(path.string(), ".", getpid(), ".partial");
  const absl::Cleanup remove = [&] { unlink(partial.c_str()); };
  Check(tensorflow::WriteStringToFile(env, partial, file.SerializeAsString()));
  Check(env->RenameFile(partial, path.string()));
  return true;
}

}  // namespace model_modifier
