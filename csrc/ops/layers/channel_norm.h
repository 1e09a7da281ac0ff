// Norms of [batch, channels, ...] with a weight and a bias for each channel.
#pragma once

#include <cstdint>
#include <optional>

#include "autograd/tape.h"

namespace budwood {

// Normalises each channel by the given moments, or else by its own over the batch. Returns the result and the
// moments [channels, 2]: the mean and the biased variance.
Tensors batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps,
                   const std::optional<Tensor>& moments);

// Normalises each group of channels of each item.
Tensor group_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps, int64_t groups);

}  // namespace budwood
