// model_modifier._native: described models, and for tests and benchmarks the kernels and the op's counters.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "encoder/counters.h"
#include "kernels/dispatch.h"
#include "kernels/probe.h"
#include "op/node.h"
#include "python/model_bindings.h"

namespace model_modifier {
namespace {

namespace py = pybind11;
using NumPy = py::array_t<float, py::array::c_style | py::array::forcecast>;

// Checks the rank, and each size of `shape` that is not negative. Only the first axis of a matrix may be empty.
Array ToArray(const NumPy& array, std::vector<py::ssize_t> shape) {
  bool fits = array.ndim() == static_cast<py::ssize_t>(shape.size()) && array.shape(array.ndim() - 1) > 0;
  for (size_t i = 0; fits && i < shape.size(); ++i) fits = shape[i] < 0 || shape[i] == array.shape(i);
  if (!fits) throw py::value_error("the shapes of the arrays do not fit together");
  return {array.data(), array.data() + array.size()};
}

const Kernels& KernelsOf(std::string_view name) {
  for (const Path& path : AllPaths()) {
    if (path.name == name && path.Enable()) return path.kernels;
  }
  throw py::value_error("this CPU has no kernel path named " + std::string(name));
}

Precision PrecisionOf(std::string_view name) { return Precision(IndexOf(name, PrecisionNames())); }

}  // namespace

PYBIND11_MODULE(_native, m) {
  BindModel(m);
  m.def("description_of", DescriptionOfNode);

  m.def("runnable_paths", [] {
    std::vector<std::string_view> names;
    for (const Path& path : AllPaths()) {
      if (path.Enable()) names.push_back(path.name);
    }
    return names;
  });
  m.def("chosen_path", [] { return ChosenPath().name; });
  m.def("instructions",
        [](std::string_view precision) { return ChosenPath().kernels[PrecisionOf(precision)].instructions; });
  m.def("multiply_add_peak",
        [](std::string_view precision) { return MeasurePeak(ChosenPath().kernels, PrecisionOf(precision)); });
  m.def("layers_packed", [] { return counters.layers_packed.load(); });

  m.def("dense", [](std::string_view path, std::string_view precision, NumPy x, NumPy weights, NumPy bias) {
    const Array rows = ToArray(x, {-1, -1}), matrix = ToArray(weights, {x.shape(1), -1});
    const Array out =
        RunDense(KernelsOf(path), PrecisionOf(precision), rows, matrix, ToArray(bias, {weights.shape(1)}));
    return NumPy({x.shape(0), weights.shape(1)}, out.data());
  });
  m.def("attention", [](std::string_view path, NumPy queries, NumPy keys, NumPy values, float scale) {
    const Array q = ToArray(queries, {-1, -1}), k = ToArray(keys, {-1, queries.shape(1)});
    if (k.empty()) throw py::value_error("attention needs a key");
    const Array v = ToArray(values, {keys.shape(0), keys.shape(1)});
    return NumPy({queries.shape(0), queries.shape(1)},
                 RunAttention(KernelsOf(path), q, k, v, keys.shape(1), scale, {}).data());
  });
  m.def("norm", [](std::string_view path, NumPy x, NumPy scale, NumPy shift, float epsilon) {
    return NumPy(x.size(), RunNorm(KernelsOf(path), ToArray(x, {-1}), ToArray(scale, {x.size()}),
                                   ToArray(shift, {x.size()}), epsilon)
                               .data());
  });
  m.def("activation", [](std::string_view path, std::string_view name, NumPy x) {
    return NumPy(x.size(), RunActivation(KernelsOf(path), IndexOf(name, ActivationNames()), ToArray(x, {-1})).data());
  });
}

}  // namespace model_modifier
