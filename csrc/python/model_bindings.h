// Python's access to described models. It needs no TensorFlow.
#pragma once

#include <pybind11/pybind11.h>

#include <string_view>
#include <vector>

namespace model_modifier {

// Raises ValueError if `name` is none of them.
size_t IndexOf(std::string_view name, const std::vector<std::string_view>& names);

// Adds Model, and functions on descriptions and on this CPU. Bad arguments raise ValueError.
void BindModel(pybind11::module_& module);

}  // namespace model_modifier
