// Operations that move or re-describe elements without computing on them.
#pragma once

#include <cstdint>

#include "autograd/tape.h"
#include "tensor/tensor.h"

namespace budwood {

Tensor reshape(const Tensor& x, const Dims& shape);
Tensor permute(const Tensor& x, const Dims& axes);
Tensor swap_axes(const Tensor& x, int a, int b);
Tensor expand(const Tensor& x, const Dims& shape);
Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t stop, int64_t step);
Tensor cat(const Tensors& parts, int64_t axis);
Tensor clone(const Tensor& x);
Tensor cast(const Tensor& x, DType dtype);

// In place.
void assign(const Tensor& target, const Tensor& value);
void rebind(const Tensor& target, const Tensor& value);

}  // namespace budwood
