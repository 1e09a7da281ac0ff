#include "tensor/tensor.h"

#include <cstring>
#include <utility>

#include "runtime/thread_pool.h"

namespace budwood {
namespace {

std::atomic<uint64_t> serials = 0;

}  // namespace

Tensor::Tensor(std::shared_ptr<Storage> storage, void* data, const Dims& shape, const Dims& strides,
               DType dtype)
    : impl_(std::make_shared<Impl>(Impl{std::move(storage),
                                        data,
                                        shape,
                                        strides,
                                        dtype,
                                        serials.fetch_add(1, std::memory_order_relaxed),
                                        {}})) {}

Tensor Tensor::empty(const Dims& shape, DType dtype) {
  check_shape(shape);
  auto storage = std::make_shared<Storage>();
  storage->buffer = Buffer(shape.product() * size_of(dtype));
  void* data = storage->buffer.data();
  Tensor x(std::move(storage), data, shape, contiguous_strides(shape), dtype);
  x.history().rewrites = 0;
  return x;
}

Tensor Tensor::zeros(const Dims& shape, DType dtype) {
  Tensor x = empty(shape, dtype);
  parallel_ranges(x.numel() * size_of(dtype), 0.02,
                  [&](int64_t begin, int64_t end) { std::memset(x.data<char>() + begin, 0, end - begin); });
  return x;
}

Tensor Tensor::borrow(void* data, const Dims& shape, const Dims& strides, DType dtype,
                      std::shared_ptr<void> owner) {
  check_shape(shape);
  auto storage = std::make_shared<Storage>();
  storage->owner = std::move(owner);
  Tensor x(std::move(storage), data, shape, strides, dtype);
  x.history().rewrites = 0;
  return x;
}

Tensor Tensor::restrided(const Dims& shape, const Dims& strides, int64_t offset) const {
  return {impl_->storage, data<std::byte>() + offset * size_of(dtype()), shape, strides, dtype()};
}

Tensor Tensor::with_shape(const Dims& shape) const {
  Tensor x = restrided(shape, contiguous_strides(shape));
  x.history().rewrites = storage().rewrites;
  return x;
}

Tensor Tensor::reinterpreted(DType dtype) const {
  require(size_of(dtype) == size_of(this->dtype()), Fault::kDType, "cannot view ", this->dtype(), " as ",
          dtype, ": their sizes differ");
  return {impl_->storage, impl_->data, shape(), strides(), dtype};
}

void Tensor::rebind(const Tensor& source) const {
  *impl_ = {source.impl_->storage, source.impl_->data, source.shape(), source.strides(),
            source.dtype(),        serial(),           history()};
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int axis = ndim() - 1; axis >= 0; --axis) {
    if (shape()[axis] != 1 && strides()[axis] != expected) return numel() == 0;
    expected *= shape()[axis];
  }
  return true;
}

bool Tensor::is_exclusive() const {
  return impl_.use_count() == 1 && impl_->storage.use_count() == 1 && storage().owner == nullptr;
}

uint64_t next_serial() { return serials.load(std::memory_order_relaxed); }

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

void check_shape(const Dims& shape) {
  int64_t bytes = 16;  // twice the widest element, so that sums of two extents fit as well
  for (const int64_t size : shape) {
    require(size >= 0, Fault::kShape, "the shape ", shape, " has a negative size");
    require(!__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes), Fault::kMemory,
            "a tensor of shape ", shape, " is too large to address");
  }
}

int checked_axis(const char* operation, int64_t axis, const Dims& shape) {
  require(axis >= -shape.size() && axis < shape.size(), Fault::kRange, operation, ": axis ", axis,
          " is out of range for shape ", shape);
  return static_cast<int>(axis < 0 ? axis + shape.size() : axis);
}

}  // namespace budwood
