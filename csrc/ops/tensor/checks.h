// The checks and conversions that operations start with.
#pragma once

#include <span>

#include "tensor/strided.h"

namespace budwood {

constexpr bool has_arithmetic(DType dtype) {
  return is_floating(dtype) ? dtype >= DType::kFloat16 && dtype <= DType::kFloat32 : dtype != DType::kUInt64;
}

inline void check_arithmetic(const char* operation, DType dtype) {
  require(has_arithmetic(dtype), Fault::kDType, operation, ": ", dtype,
          " can be stored but not computed with; convert it with ",
          is_floating(dtype) ? ".float()" : ".long()");
}

// x as contiguous f32, for an operation on floats. Undefined stays undefined.
inline Tensor float_input(const char* operation, const Tensor& x) {
  if (x && x.dtype() != DType::kFloat32) {
    check_arithmetic(operation, x.dtype());
    require(is_floating(x.dtype()), Fault::kDType, operation, " needs floats, not ", x.dtype(),
            "; convert the tensor with .float()");
  }
  return dense(x);
}

inline void check_indices(const char* what, std::span<const int64_t> indices, int64_t size) {
  for (const int64_t index : indices) {
    require(index >= 0 && index < size, Fault::kRange, what, " ", index,
            " is out of range: it must be at least 0", " and below ", size);
  }
}

// A private int64 copy, so that what has been checked cannot change before it is used.
inline Tensor index_input(const char* operation, const Tensor& index) {
  require(is_integer(index.dtype()), Fault::kDType, operation, " needs integer indices, not ", index.dtype());
  return copy_as(index, DType::kInt64);
}

inline std::span<const int64_t> indices_of(const Tensor& index) {
  return {index.data<int64_t>(), static_cast<size_t>(index.numel())};
}

inline Tensor index_tensor(std::span<const int64_t> values) {
  Tensor x = Tensor::empty({std::ssize(values)}, DType::kInt64);
  std::ranges::copy(values, x.data<int64_t>());
  return x;
}

// A contiguous tensor seen as [outer, length, inner] around one axis.
struct AxisSplit {
  int64_t outer;
  int64_t length;
  int64_t inner;

  AxisSplit(const Dims& shape, int axis)
      : outer(shape.first(axis).product()), length(shape[axis]), inner(shape.from(axis + 1).product()) {}

  // Lines run along the axis, `inner` elements apart.
  int64_t lines() const { return outer * inner; }
  int64_t line_start(int64_t line) const { return line / inner * length * inner + line % inner; }
};

}  // namespace budwood
