// Python's access to described models. It needs no TensorFlow.
#pragma once

#include <pybind11/pybind11.h>

namespace model_modifier {

// Adds Model, compact, check, precisions, channel_count and fingerprint. Bad arguments raise ValueError.
void BindModel(pybind11::module_& module);

}  // namespace model_modifier
