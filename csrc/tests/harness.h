// Just enough of a test runner to cross-compile with no other library.
#pragma once

#include <string>
#include <vector>

#include "kernels/dispatch.h"
#include "kernels/probe.h"

namespace model_modifier {

// Every test runs once for each path that this CPU can run, and for the software model of AMX.
#define TEST(name)                                         \
  void name(const Path& path);                             \
  const bool name##_is_registered = Register(#name, name); \
  void name([[maybe_unused]] const Path& path)

bool Register(const char* name, void (*test)(const Path&));

void Expect(bool condition, const std::string& what);
// NaN is near nothing.
void ExpectNear(const Array& got, const std::vector<double>& expected, double tolerance, const std::string& what);

}  // namespace model_modifier
