// The tensor's Python type, and the tape.
#include <pybind11/native_enum.h>

#include <array>
#include <new>

#include "bindings/bindings.h"
#include "ops/step/recording.h"
#include "ops/tensor/custom.h"

namespace budwood::bindings {
namespace {

using namespace py::literals;
using OptionalTensors = std::vector<std::optional<Tensor>>;

PyTypeObject* base_type = nullptr;
PyTypeObject* result_type = nullptr;

Tensor& tensor_in(PyObject* object) { return reinterpret_cast<TensorObject*>(object)->tensor; }

PyObject* allocate(PyTypeObject* type, const Tensor& tensor) {
  PyObject* object = type->tp_alloc(type, 0);
  if (object != nullptr) new (&tensor_in(object)) Tensor(tensor);
  return object;
}

PyObject* new_handle(PyTypeObject* type, PyObject* args, PyObject*) {
  if (PyTuple_GET_SIZE(args) == 0 || !is_tensor(PyTuple_GET_ITEM(args, 0))) {
    PyErr_SetString(PyExc_TypeError, "a tensor's handle is made from another tensor");
    return nullptr;
  }
  return allocate(type, tensor_in(PyTuple_GET_ITEM(args, 0)));
}

void drop_handle(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  tensor_in(self).~Tensor();
  type->tp_free(self);
  Py_DECREF(type);
}

py::object make_base_type() {
  static std::array<PyType_Slot, 5> slots = {{{Py_tp_new, reinterpret_cast<void*>(new_handle)},
                                              {Py_tp_dealloc, reinterpret_cast<void*>(drop_handle)},
                                              {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                                              {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
                                              {0, nullptr}}};
  static PyType_Spec spec = {"budwood._core.TensorBase", sizeof(TensorObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw py::error_already_set();
  base_type = result_type = reinterpret_cast<PyTypeObject*>(type);
  return py::reinterpret_borrow<py::object>(type);
}

void set_tensor_class(const py::type& type) {
  auto* chosen = reinterpret_cast<PyTypeObject*>(type.ptr());
  require(PyType_IsSubtype(chosen, base_type) != 0, Fault::kDType,
          "the tensor class must derive from TensorBase");
  type.inc_ref();
  result_type = chosen;
}

template <class... Accessors>
void add_property(const py::object& type, const char* name, const Accessors&... accessors) {
  type.attr(name) = py::handle(reinterpret_cast<PyObject*>(&PyProperty_Type))(py::cpp_function(accessors)...);
}

Tensors attach_python(const std::string& name, const Tensors& inputs, const Tensors& outputs,
                      py::function backward, bool always) {
  const auto call = [function = share(std::move(backward))](const Tensors& grads) {
    return or_undefined((*function)(grads).cast<OptionalTensors>());
  };
  return attach(name, inputs, outputs, call, always);
}

void bind_dtype(py::module_& m) {
  py::native_enum<DType> members(m, "DType", "enum.Enum", "The type of a tensor's elements.");
  for (size_t i = 0; i < kDTypes.size(); ++i) members.value(kDTypes[i].name, static_cast<DType>(i));
  members.finalize();
  add_property(m.attr("DType"), "itemsize", [](DType dtype) { return size_of(dtype); });
  add_property(m.attr("DType"), "is_floating_point", [](DType dtype) { return is_floating(dtype); });
}

}  // namespace

bool is_tensor(py::handle object) { return PyObject_TypeCheck(object.ptr(), base_type) != 0; }

py::handle wrap(const Tensor& tensor) {
  if (Recording* recording = Recording::active()) recording->observe(tensor);
  return allocate(result_type, tensor);
}

Tensors or_undefined(const OptionalTensors& tensors) {
  Tensors plain;
  for (const auto& tensor : tensors) plain.push_back(tensor.value_or(Tensor()));
  return plain;
}

void bind_tensor(py::module_& m) {
  bind_dtype(m);
  const py::object type = make_base_type();
  m.attr("TensorBase") = type;
  m.def("set_tensor_class", set_tensor_class);

  // Looking a member up by value runs the enum module's Python, which is slow for so common a property.
  const py::tuple dtypes(m.attr("DType"));
  add_property(type, "dtype",
               [dtypes](const Tensor& x) -> py::object { return dtypes[static_cast<size_t>(x.dtype())]; });
  add_property(type, "shape", [](const Tensor& x) { return x.shape(); });
  add_property(type, "is_leaf", [](const Tensor& x) { return x.history().producer == nullptr; });
  add_property(type, "_strides", [](const Tensor& x) { return x.strides(); });
  add_property(type, "_version", [](const Tensor& x) { return x.storage().version.load(); });
  add_property(type, "_address", [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.data<void>()); });
  add_property(type, "_is_contiguous", [](const Tensor& x) { return x.is_contiguous(); });
  add_property(type, "_producer",
               [](const Tensor& x) { return x.history().producer ? x.history().producer->name : nullptr; });
  add_property(type, "requires_grad", [](const Tensor& x) { return x.requires_grad(); }, set_requires_grad);
  add_property(
      type, "grad", [](const Tensor& x) { return x.history().grad; },
      [](const Tensor& x, const std::optional<Tensor>& grad) { set_grad(x, grad.value_or(Tensor())); });

  m.def("is_grad_enabled", is_grad_enabled);
  m.def("set_grad_enabled", set_grad_enabled);
  m.def(
      "backward",
      [](const Tensors& roots, const OptionalTensors& grads, bool retain_graph) {
        backward(roots, or_undefined(grads), retain_graph);
      },
      "roots"_a, "grads"_a, "retain_graph"_a);
  m.def(
      "gradients",
      [](const Tensors& roots, const OptionalTensors& grads, const Tensors& inputs, bool retain_graph) {
        return gradients(roots, or_undefined(grads), inputs, retain_graph);
      },
      "roots"_a, "grads"_a, "inputs"_a, "retain_graph"_a);
  m.def("attach", attach_python, "name"_a, "inputs"_a, "outputs"_a, "backward"_a, "always"_a = false);
  py::class_<SavedTensor>(m, "SavedTensor")
      .def(py::init<const Tensor&>())
      .def("get", [](const SavedTensor& saved) { return saved.get().detached(); });
}

}  // namespace budwood::bindings
