// Bad input is reported as std::invalid_argument, which the op turns into InvalidArgument and Python into ValueError.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace model_modifier {

template <class... Words>
std::string Join(const Words&... words) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(17);
  (text << ... << words);
  return text.str();
}

template <class... Words>
[[noreturn, gnu::cold, gnu::noinline]] void Refuse(const Words&... words) {
  throw std::invalid_argument(Join(words...));
}

template <class... Words>
void Require(bool condition, const Words&... words) {
  if (!condition) Refuse(words...);
}

}  // namespace model_modifier
