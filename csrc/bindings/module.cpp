// The module, its errors, and the runtime's settings. python/budwood/_core.pyi documents every binding.
#include <unistd.h>

#include <array>

#include "bindings/bindings.h"
#include "kernels/kernels.h"
#include "runtime/buffer_pool.h"
#include "runtime/cpu.h"
#include "runtime/host_lock.h"
#include "runtime/thread_pool.h"

namespace budwood::bindings {
namespace {

using namespace py::literals;

void translate_error(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param): pybind11's
  static constexpr std::array kClassByFault = {"InvalidArgumentError", "ShapeError", "DTypeError",
                                               "OutOfRangeError",      "StateError", "AutogradError",
                                               "OutOfMemoryError"};
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const char* name = kClassByFault.at(static_cast<size_t>(error.fault()));
    py::set_error(py::module_::import("budwood.errors").attr(name), error.what());
  }
}

// PyGILState_Check would say yes on every thread once a subinterpreter has existed.
void* release_gil_if_held() {
  const PyThreadState* current = py::detail::get_thread_state_unchecked();
  return current != nullptr && current == PyGILState_GetThisThreadState() ? PyEval_SaveThread() : nullptr;
}

// At exit, Python ends a daemon thread that asks for the GIL by unwinding it, which would run our destructors
// without the GIL. Such a thread sleeps for good instead, as it does from Python 3.14 on.
void reacquire_gil(void* state) {
  struct Parking {
    bool unwinding = true;
    ~Parking() {
      while (unwinding) pause();  // NOLINT(bugprone-infinite-loop)
    }
  } parking;
  PyEval_RestoreThread(static_cast<PyThreadState*>(state));
  parking.unwinding = false;
}

py::dict stats_as_dict() {
  const PoolStats s = pool_stats();
  py::list classes;
  for (const auto& c : s.classes) classes.append(py::make_tuple(c.bytes, c.hits, c.misses, c.cached));
  return py::dict("hits"_a = s.hits, "misses"_a = s.misses, "live_bytes"_a = s.live_bytes,
                  "requested_bytes"_a = s.requested_bytes, "peak_bytes"_a = s.peak_bytes,
                  "cached_bytes"_a = s.cached_bytes, "live_buffers"_a = s.live_buffers,
                  "cached_buffers"_a = s.cached_buffers, "collections"_a = s.collections,
                  "releases"_a = s.releases, "classes"_a = classes);
}

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Kernels* const* table = available_kernels(); *table != nullptr; ++table)
    names.emplace_back((*table)->name);
  return names;
}

}  // namespace

std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (Py_IsInitialized() == 0) return;  // too late to take the GIL, and nothing is left to free
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

void bind_runtime(py::module_& m) {
  py::register_local_exception_translator(translate_error);
  host_lock = {release_gil_if_held, reacquire_gil};

  m.def("isa", [] { return kernels().name; });
  m.def("available_isas", available_isas);
  m.def("get_num_threads", num_threads);
  m.def("set_num_threads", set_num_threads);
  m.def("set_thread_limit", set_thread_limit);
  m.def(
      "trace_launches",
      [](const py::function& work) {
        py::list launches;
        for (const TracedLaunch& launch : trace_launches([&] { work(); }))
          launches.append(py::make_tuple(launch.width, launch.task_seconds));
        return launches;
      },
      "work"_a);
  m.def("usable_cpus", usable_cpus, "root"_a = "/");

  py::class_<PoolSettings>(m, "PoolSettings")
      .def(py::init())
      .def_readwrite("max_bytes", &PoolSettings::max_bytes)
      .def_readwrite("max_buffers", &PoolSettings::max_buffers)
      .def_readwrite("max_per_class", &PoolSettings::max_per_class)
      .def_readwrite("idle_seconds", &PoolSettings::idle_seconds)
      .def_readwrite("collect_seconds", &PoolSettings::collect_seconds);
  m.def("pool_settings", pool_settings);
  m.def("pool_configure", pool_configure);
  m.def("pool_stats", stats_as_dict);
  m.def("pool_reset_stats", pool_reset_stats);
  m.def("pool_collect", pool_collect);
  m.def("pool_clear", pool_clear);
}

}  // namespace budwood::bindings

PYBIND11_MODULE(_core, m) {
  using namespace budwood::bindings;
  bind_runtime(m);
  bind_tensor(m);
  bind_interop(m);
  bind_sequences(m);
  bind_operations(m);
  bind_prefetch(m);
}
