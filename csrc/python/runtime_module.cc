// model_modifier_runtime._encoder: the encoder with no TensorFlow.
#include "python/model_bindings.h"

PYBIND11_MODULE(_encoder, module) { model_modifier::BindModel(module); }
