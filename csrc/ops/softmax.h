#pragma once

#include <cstdint>

#include "tensor/tensor.h"

namespace budwood {

Tensor softmax(const Tensor& x, int64_t axis, bool log);

// Writes softmax(x) * factor, unless `out` is null, and returns log(sum(exp(x))). `out` may be x.
double softmax_row(const float* x, int64_t count, float factor, float* out);

}  // namespace budwood
