#include "python/model_bindings.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <thread>

#include "encoder/counters.h"
#include "encoder/cpu_quota.h"
#include "encoder/model.h"
#include "encoder/thread_pool.h"
#include "kernels/dispatch.h"

namespace model_modifier {
namespace {

namespace py = pybind11;

DataType TypeOf(const py::array& array) {
  const py::dtype type = array.dtype();
  if (type.equal(py::dtype::of<float>())) return DataType::kFloat32;
  if (type.equal(py::dtype::of<int32_t>())) return DataType::kInt32;
  if (type.equal(py::dtype::of<int64_t>())) return DataType::kInt64;
  if (type.equal(py::dtype::of<uint8_t>())) return DataType::kUint8;
  if (type.equal(py::dtype::of<bool>())) return DataType::kBool;
  Refuse("an array is ", std::string(py::str(type)), ", but must be float32, int32, int64, uint8 or bool");
}

// Arrays are copied only if they are not contiguous and aligned.
struct Arrays {
  explicit Arrays(const std::vector<py::object>& objects) {
    for (const py::object& object : objects) {
      py::array array = py::array::ensure(object, py::array::c_style);
      Require(static_cast<bool>(array), "an argument is not an array");
      const DataType type = TypeOf(array);
      // Compact weights hold floats.
      const size_t alignment = type == DataType::kUint8 ? sizeof(float) : array.itemsize();
      if (reinterpret_cast<uintptr_t>(array.data()) % alignment) array = array.attr("copy")();
      TensorView& view = views.emplace_back(TensorView{.type = type, .shape = {}, .data = array.data()});
      for (py::ssize_t axis = 0; axis < array.ndim(); ++axis) view.shape.Append(array.shape(axis));
      owners.push_back(std::move(array));
    }
  }

  std::vector<py::object> owners;
  std::vector<TensorView> views;
};

size_t UsableCpus() {
  static const size_t quota = CpuQuota();
  cpu_set_t cpus;
  const size_t allowed =
      sched_getaffinity(0, sizeof cpus, &cpus) ? std::thread::hardware_concurrency() : CPU_COUNT(&cpus);
  return std::min(allowed, quota);
}

// Returns body(team), computed without the GIL.
template <class Body>
auto WithTeam(size_t threads, const Body& body) {
  const py::gil_scoped_release release;
  Team team(threads, [threads](auto task) { RunInPool(std::move(task), threads - 1); });
  return body(team);
}

// Hands memory over to NumPy.
template <class T, class Owner>
py::array ArrayOwning(std::unique_ptr<Owner> owner, const void* data, std::vector<size_t> shape) {
  const py::capsule capsule(owner.get(), [](void* released) { delete static_cast<Owner*>(released); });
  owner.release();
  return py::array_t<T>(shape, static_cast<const T*>(data), capsule);
}

class BoundModel {
 public:
  // `mapped` says that the weights lie in a read-only mapping of a file.
  BoundModel(std::string_view json, const std::vector<py::object>& weights, int threads, bool mapped)
      : weights_(weights), threads_(threads) {
    constexpr int kMostThreads = 4096;
    Require(threads >= 0 && threads <= kMostThreads, "threads is ", threads, ", but must be from 1 to ", kMostThreads,
            ", or 0 for all CPUs");
    if (threads == 0) threads_ = UsableCpus();
    for (size_t i = 0; mapped && i < weights.size(); ++i) {
      weights_.views[i].is_mapped = weights_.owners[i].is(weights[i]);
    }
    const auto description = std::make_shared<const Description>(ParseDescription(json));
    WithTeam(threads_, [&](Team& team) {
      model_.emplace(ChosenPath().kernels, description, weights_.views, HashWeights(*description, weights_.views, team),
                     team);
    });
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!description->weights[i].looked_up) weights_.owners[i] = py::none(), weights_.views[i].data = nullptr;
    }
  }

  std::vector<py::array> Run(const std::vector<py::object>& objects) const {
    const Arrays inputs(objects);
    std::vector<std::pair<Shape, std::unique_ptr<Memory>>> outputs;
    const Model::Allocate allocate = [&](size_t, const Shape& shape) {
      size_t bytes = sizeof(float);
      for (size_t axis = 0; axis < shape.rank; ++axis) {
        if (__builtin_mul_overflow(bytes, shape.sizes[axis], &bytes) || bytes > PTRDIFF_MAX) throw std::bad_alloc();
      }
      return outputs.emplace_back(shape, std::make_unique<Memory>(bytes)).second->floats();
    };
    WithTeam(threads_, [&](Team& team) { model_->Run(inputs.views, weights_.views, allocate, team); });
    std::vector<py::array> arrays;
    for (auto& [shape, memory] : outputs) {
      const float* data = memory->floats();
      arrays.push_back(
          ArrayOwning<float>(std::move(memory), data, {shape.sizes.begin(), shape.sizes.begin() + shape.rank}));
    }
    return arrays;
  }

 private:
  Arrays weights_;
  size_t threads_;
  std::optional<Model> model_;
};

std::pair<std::string, std::vector<py::array>> CompactArrays(std::string_view json,
                                                             const std::vector<py::object>& weights) {
  const Arrays arrays(weights);
  CompactModel compact = WithTeam(UsableCpus(), [&](Team& team) { return Compact(json, arrays.views, team); });
  std::vector<py::array> stored;
  for (Memory& bytes : compact.weights) {
    const auto [data, size] = std::pair(bytes.data(), bytes.size());
    stored.push_back(ArrayOwning<uint8_t>(std::make_unique<Memory>(std::move(bytes)), data, {size}));
  }
  return {compact.description, stored};
}

std::string KernelPath(std::string_view precision) {
  const Path& path = ChosenPath();
  return Join(path.name, " (", path.kernels[Precision(IndexOf(precision, PrecisionNames()))].instructions, ")");
}

}  // namespace

size_t IndexOf(std::string_view name, const std::vector<std::string_view>& names) {
  const size_t index = std::ranges::find(names, name) - names.begin();
  if (index == names.size()) throw py::value_error(py::str("'{}' is not one of {}").format(name, names));
  return index;
}

void BindModel(py::module_& module) {
  using py::literals::operator""_a;
  py::class_<BoundModel>(module, "Model", py::module_local())
      .def(py::init<std::string_view, const std::vector<py::object>&, int, bool>(), "description"_a, "weights"_a,
           "threads"_a = 0, "mapped"_a = false)
      .def("run", &BoundModel::Run, "inputs"_a);
  module.def("compact", CompactArrays, "description"_a, "weights"_a);
  module.def("check", [](std::string_view json) { ParseDescription(json); }, "description"_a);
  module.def("channel_count", [](std::string_view json) { return ParseDescription(json).channels(); }, "description"_a);
  module.def(
      "precisions",
      [](std::string_view json) {
        std::vector<std::string_view> names;
        for (const LayerDescription& layer : ParseDescription(json).layers) names.push_back(NameOf(layer.precision));
        return names;
      },
      "description"_a);
  module.def(
      "fingerprint",
      [](std::string_view json, const std::vector<py::object>& weights) {
        const Description description = ParseDescription(json);
        const Arrays arrays(weights);
        return WithTeam(UsableCpus(), [&](Team& team) {
          return Fingerprint(description, HashWeights(description, arrays.views, team));
        });
      },
      "description"_a, "weights"_a);
  module.def("rows_computed", [] { return counters.rows_computed.load(); });
  module.def("usable_cpus", UsableCpus);
  module.def("kernel_path", KernelPath, "precision"_a);
  module.def("activations", ActivationNames);
}

}  // namespace model_modifier
