// Sharing memory with other libraries: the buffer protocol and DLPack.
#include <algorithm>
#include <array>
#include <type_traits>

#include "bindings/bindings.h"
#include "tensor/strided.h"

namespace budwood::bindings {
namespace {

// By DType. A null format has no spelling in the buffer protocol.
struct ForeignType {
  const char* format;
  uint8_t dlpack_code;
};
constexpr std::array<ForeignType, kDTypes.size()> kForeignTypes = {{
    {"?", 6},
    {"B", 1},
    {"b", 0},
    {"H", 1},
    {"h", 0},
    {"I", 1},
    {"i", 0},
    {sizeof(long) == 8 ? "L" : "Q", 1},
    {sizeof(long) == 8 ? "l" : "q", 0},
    {nullptr, 10},
    {nullptr, 12},
    {nullptr, 11},
    {nullptr, 13},
    {nullptr, 14},
    {"e", 2},
    {nullptr, 4},
    {"f", 2},
    {"d", 2},
}};

// Views foreign memory, or copies it if kernels could not use it as it is. Strides are in bytes.
Tensor import_memory(void* data, const Dims& shape, const Dims& byte_strides, DType dtype, bool read_only,
                     const std::shared_ptr<void>& owner) {
  const int64_t width = size_of(dtype);
  bool usable = !read_only && data != nullptr && reinterpret_cast<intptr_t>(data) % width == 0;
  Dims strides;
  for (const int64_t stride : byte_strides) {
    usable &= stride >= 0 && stride % width == 0;
    strides.push_back(stride / width);
  }
  if (usable) return Tensor::borrow(data, shape, strides, dtype, owner);
  const Tensor bytes =
      Tensor::borrow(data, shape + Dims{width}, byte_strides + Dims{1}, DType::kUInt8, owner);
  Tensor copy = Tensor::empty(shape, dtype);
  copy_into(
      Tensor::borrow(copy.data<void>(), bytes.shape(), contiguous_strides(bytes.shape()), DType::kUInt8, {}),
      bytes);
  return copy;
}

Dims scaled(Dims strides, int64_t factor) {
  for (int i = 0; i < strides.size(); ++i) strides[i] *= factor;
  return strides;
}

Tensor from_buffer(const py::buffer& source, DType dtype) {
  const py::memoryview view(source);
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(view.ptr());
  require(buffer.itemsize == size_of(dtype) && buffer.suboffsets == nullptr, Fault::kDType,
          "a buffer with items of ", buffer.itemsize, " bytes cannot hold ", dtype);
  Dims shape;
  Dims strides;
  for (int axis = 0; axis < buffer.ndim; ++axis) {
    shape.push_back(buffer.shape[axis]);
    strides.push_back(buffer.strides[axis]);
  }
  return import_memory(buffer.buf, shape, strides, dtype, buffer.readonly != 0, share(view));
}

struct ExportedBuffer {
  Tensor tensor;
  std::array<Py_ssize_t, Dims::kCapacity> shape;
  std::array<Py_ssize_t, Dims::kCapacity> strides;
};

// The structures of DLPack's ABI, version 1.
struct DLTensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};
constexpr int32_t kCpuDevice = 1;

struct DLManaged {
  static constexpr const char* kName = "dltensor";
  static constexpr const char* kUsedName = "used_dltensor";
  DLTensor tensor;
  void* context;
  void (*deleter)(DLManaged*);
};

struct DLManagedVersioned {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr const char* kUsedName = "used_dltensor_versioned";
  uint32_t major = 1;
  uint32_t minor = 0;
  void* context;
  void (*deleter)(DLManagedVersioned*);
  uint64_t flags;  // bit 0: read-only; bit 1: a copy
  DLTensor tensor;
};

template <class Managed>
py::object export_dlpack(const Tensor& x, [[maybe_unused]] bool copied) {
  auto* held = new Tensor(x.detached());
  auto* managed = new Managed{};
  managed->tensor = {held->data<void>(),
                     kCpuDevice,
                     0,
                     held->ndim(),
                     kForeignTypes.at(static_cast<size_t>(x.dtype())).dlpack_code,
                     static_cast<uint8_t>(8 * size_of(x.dtype())),
                     1,
                     held->shape().begin(),
                     held->strides().begin(),
                     0};
  if constexpr (std::is_same_v<Managed, DLManagedVersioned>) managed->flags = copied ? 2 : 0;
  managed->context = held;
  managed->deleter = [](Managed* self) {
    delete static_cast<Tensor*>(self->context);
    delete self;
  };
  // A consumer renames the capsule, and then calls the deleter itself.
  return py::reinterpret_steal<py::object>(PyCapsule_New(managed, Managed::kName, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, Managed::kName) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
    unused->deleter(unused);
  }));
}

template <class Managed>
Tensor import_dlpack(const py::object& capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  bool read_only = false;
  if constexpr (std::is_same_v<Managed, DLManagedVersioned>) {
    require(managed->major == 1, Fault::kArgument, "DLPack version ", managed->major, " is not supported");
    read_only = (managed->flags & 1) != 0;
  }
  const DLTensor& t = managed->tensor;
  require(t.device_type == kCpuDevice, Fault::kArgument,
          "this tensor is not in the CPU's memory; move it there first");
  size_t type = 0;
  while (type < kDTypes.size() &&
         (kForeignTypes[type].dlpack_code != t.code || 8 * kDTypes[type].size != t.bits))
    ++type;
  require(type < kDTypes.size() && t.lanes == 1, Fault::kDType, "DLPack's type ", int{t.code}, " of ",
          int{t.bits}, " bits is not supported");
  const Dims shape(t.shape, t.shape + t.ndim);
  const Dims strides = t.strides != nullptr ? Dims(t.strides, t.strides + t.ndim) : contiguous_strides(shape);
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  const std::shared_ptr<Managed> owner(managed, [](Managed* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  return import_memory(static_cast<std::byte*>(t.data) + t.byte_offset, shape, scaled(strides, t.bits / 8),
                       static_cast<DType>(type), read_only, owner);
}

Tensor from_dlpack(const py::object& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), DLManaged::kName) != 0) return import_dlpack<DLManaged>(capsule);
  require(PyCapsule_IsValid(capsule.ptr(), DLManagedVersioned::kName) != 0, Fault::kArgument,
          "this is not a DLPack capsule, or it has been used already");
  return import_dlpack<DLManagedVersioned>(capsule);
}

}  // namespace

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Tensor& x = reinterpret_cast<TensorObject*>(self)->tensor;
  const char* format = kForeignTypes[static_cast<size_t>(x.dtype())].format;
  const auto asks = [flags](int request) { return (flags & request) == request; };
  const bool needs_order = !asks(PyBUF_STRIDES) || asks(PyBUF_C_CONTIGUOUS) || asks(PyBUF_ANY_CONTIGUOUS);
  if (format == nullptr || (needs_order && !x.is_contiguous()) ||
      (asks(PyBUF_F_CONTIGUOUS) && (x.ndim() > 1 || !x.is_contiguous()))) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, format == nullptr ? "the buffer protocol has no format for this dtype"
                                                         : "this tensor is not contiguous");
    return -1;
  }
  auto* exported = new ExportedBuffer{x.detached(), {}, {}};
  std::ranges::copy(x.shape(), exported->shape.begin());
  std::ranges::copy(scaled(x.strides(), size_of(x.dtype())), exported->strides.begin());
  *view = {.buf = x.data<void>(),
           .obj = Py_NewRef(self),
           .len = x.numel() * size_of(x.dtype()),
           .itemsize = size_of(x.dtype()),
           .readonly = 0,
           .ndim = asks(PyBUF_ND) ? x.ndim() : 1,
           .format = asks(PyBUF_FORMAT) ? const_cast<char*>(format) : nullptr,
           .shape = asks(PyBUF_ND) ? exported->shape.data() : nullptr,
           .strides = asks(PyBUF_STRIDES) ? exported->strides.data() : nullptr,
           .suboffsets = nullptr,
           .internal = exported};
  return 0;
}

void release_buffer(PyObject*, Py_buffer* view) { delete static_cast<ExportedBuffer*>(view->internal); }

void bind_interop(py::module_& m) {
  using namespace py::literals;
  m.def("from_buffer", from_buffer, "buffer"_a, "dtype"_a);
  m.def("from_dlpack", from_dlpack);
  m.def(
      "to_dlpack",
      [](const Tensor& x, bool versioned, bool copied) {
        return versioned ? export_dlpack<DLManagedVersioned>(x, copied) : export_dlpack<DLManaged>(x, copied);
      },
      "x"_a, "versioned"_a, "copied"_a);
}

}  // namespace budwood::bindings
