// Conversions between Python's values and the core's, shared by the binding files.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>

#include "autograd/tape.h"
#include "ops/tensor/create.h"
#include "tensor/tensor.h"

namespace budwood::bindings {

namespace py = pybind11;

// A tensor in Python is a bare handle, not a pybind11 instance: it is made several times faster, and the
// public Tensor can subclass it in Python and still be what every function returns.
struct TensorObject {
  PyObject head;
  Tensor tensor;
};

bool is_tensor(py::handle object);
py::handle wrap(const Tensor& tensor);

// Holds a Python object for the core, which may drop it on any thread.
std::shared_ptr<py::object> share(py::object object);

// None stands for an undefined tensor.
Tensors or_undefined(const std::vector<std::optional<Tensor>>& tensors);

int get_buffer(PyObject* self, Py_buffer* view, int flags);
void release_buffer(PyObject* self, Py_buffer* view);

void bind_runtime(py::module_& m);
void bind_tensor(py::module_& m);
void bind_interop(py::module_& m);
void bind_operations(py::module_& m);
void bind_sequences(py::module_& m);
void bind_prefetch(py::module_& m);

}  // namespace budwood::bindings

namespace pybind11::detail {

template <>
struct type_caster<budwood::Tensor> {
  PYBIND11_TYPE_CASTER(budwood::Tensor, const_name("Tensor"));

  bool load(handle source, bool last_try) {
    if (!budwood::bindings::is_tensor(source)) {
      budwood::require(!last_try, budwood::Fault::kDType, "expected a Tensor, not ",
                       Py_TYPE(source.ptr())->tp_name, "; make one with budwood.tensor(...)");
      return false;
    }
    value = reinterpret_cast<budwood::bindings::TensorObject*>(source.ptr())->tensor;
    return true;
  }

  static handle cast(const budwood::Tensor& tensor, return_value_policy, handle) {
    return tensor ? budwood::bindings::wrap(tensor) : none().release();
  }
};

template <>
struct type_caster<budwood::Dims> {
  PYBIND11_TYPE_CASTER(budwood::Dims, const_name("Sequence[int]"));

  bool load(handle source, bool convert) {
    make_caster<std::vector<int64_t>> sizes;
    if (!sizes.load(source, convert)) return false;
    for (const int64_t size : cast_op<std::vector<int64_t>&>(sizes)) value.push_back(size);
    return true;
  }

  static handle cast(const budwood::Dims& dims, return_value_policy, handle) {
    tuple sizes(dims.size());
    for (int i = 0; i < dims.size(); ++i) PyTuple_SET_ITEM(sizes.ptr(), i, int_(dims[i]).release().ptr());
    return sizes.release();
  }
};

// Stricter than pybind11's conversion of a variant, which would take any object for a bool.
template <>
struct type_caster<budwood::Number> {
  PYBIND11_TYPE_CASTER(budwood::Number, const_name("bool | int | float"));

  bool load(handle source, bool) {
    if (budwood::bindings::is_tensor(source)) return false;
    if (PyFloat_Check(source.ptr())) return read<double>(source, false);
    return read<bool>(source, false) || (PyIndex_Check(source.ptr()) && read<int64_t>(source, false)) ||
           read<double>(source, true);
  }

  static handle cast(const budwood::Number& number, return_value_policy, handle) {
    return std::visit([](auto each) { return pybind11::cast(each).release(); }, number);
  }

 private:
  template <class T>
  bool read(handle source, bool convert) {
    make_caster<T> caster;
    if (!caster.load(source, convert)) return false;
    value = cast_op<T>(caster);
    return true;
  }
};

}  // namespace pybind11::detail
