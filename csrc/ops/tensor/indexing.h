// Reading and writing by tensors of indices.
#pragma once

#include <cstdint>

#include "tensor/tensor.h"

namespace budwood {

Tensor index_select(const Tensor& x, int64_t axis, const Tensor& index);
Tensor gather(const Tensor& x, int64_t axis, const Tensor& index);
Tensor scatter(const Tensor& x, int64_t axis, const Tensor& index, const Tensor& source, bool add);

}  // namespace budwood
