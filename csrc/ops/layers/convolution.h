// Convolution of images [batch, channels, height, width]. A sequence is an image of one row.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "tensor/tensor.h"

namespace budwood {

using PerAxis = std::pair<int64_t, int64_t>;  // down, across

// The weight is [outputs, channels / groups, height, width].
Tensor convolve(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, PerAxis stride,
                PerAxis padding, PerAxis dilation, int64_t groups);

}  // namespace budwood
