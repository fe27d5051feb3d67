#include "tests/harness.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdexcept>

namespace model_modifier {

extern const Kernels amx_model;

namespace {

auto& Tests() {
  static std::vector<std::pair<const char*, void (*)(const Path&)>> tests;
  return tests;
}

}  // namespace

bool Register(const char* name, void (*test)(const Path&)) {
  Tests().emplace_back(name, test);
  return true;
}

void Expect(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

void ExpectNear(const Array& got, const std::vector<double>& expected, double tolerance, const std::string& what) {
  Expect(got.size() == expected.size(), what + ": sizes differ");
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::abs(got[i] - expected[i]) <= tolerance) continue;
    char text[128];
    std::snprintf(text, sizeof text, ": element %zu is %.9g, not %.9g within %g", i, got[i], expected[i], tolerance);
    Expect(false, what + text);
  }
}

}  // namespace model_modifier

// Tests the paths that the arguments name, or all.
int main(int argc, char** argv) {
  using namespace model_modifier;
  std::vector<Path> paths = AllPaths();
  paths.push_back({"amx_model", "", amx_model, true, false});
  int passed = 0, failed = 0;
  for (const Path& path : paths) {
    if (argc > 1 && std::find(argv + 1, argv + argc, path.name) == argv + argc) continue;
    const bool runs = path.Enable();
    std::printf("%s: %s\n", path.name.data(), runs ? "testing" : "this CPU cannot run it");
    if (!runs) continue;
    for (const auto& [name, test] : Tests()) {
      try {
        test(path);
        ++passed;
      } catch (const std::exception& error) {
        std::printf("  FAILED %s: %s\n", name, error.what());
        ++failed;
      }
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0 || passed == 0;
}
