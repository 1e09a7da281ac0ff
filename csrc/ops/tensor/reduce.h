// Operations along axes: reductions, scans and sorting.
#pragma once

#include <array>
#include <cstdint>

#include "tensor/tensor.h"

namespace budwood {

enum class Reduction : uint8_t { kSum, kProd, kMax, kMin };
inline constexpr std::array kReductionNames = {"sum", "prod", "amax", "amin"};

Tensor reduce(Reduction op, const Tensor& x, const Dims& axes, bool keepdim);

// Undoes a broadcast from `shape`, for a gradient.
Tensor sum_to(const Tensor& x, const Dims& shape);

Tensor arg_extreme(const Tensor& x, int64_t axis, bool largest);
Tensor argsort(const Tensor& x, int64_t axis, bool descending);
Tensor cumsum(const Tensor& x, int64_t axis);

}  // namespace budwood
