// Both norms act on each run of `weight`'s length along the last axis, so a per-head norm needs no reshape.
#pragma once

#include <optional>

#include "tensor/tensor.h"

namespace budwood {

Tensor rms_norm(const Tensor& x, const Tensor& weight, float eps, float offset);
Tensor layer_norm(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, float eps);

}  // namespace budwood
