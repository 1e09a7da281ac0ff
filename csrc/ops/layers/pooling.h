// Pooling over the last two axes. The caller lays out the windows, so fixed and adaptive pooling are alike.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "autograd/tape.h"

namespace budwood {

// For each output along one axis, the start, stop and step of the pixels that it covers.
using Windows = std::vector<std::array<int64_t, 3>>;

// Each window's greatest value, and its int32 index in the flattened plane: the first of equals, or a NaN's.
Tensors max_pool(const Tensor& x, const Windows& rows, const Windows& columns);

Tensor sum_pool(const Tensor& x, const Windows& rows, const Windows& columns);

}  // namespace budwood
