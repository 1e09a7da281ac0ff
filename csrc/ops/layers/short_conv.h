// A causal depthwise convolution over each sequence of a ragged batch.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/step/batch.h"
#include "tensor/tensor.h"

namespace budwood {

// x is [tokens, channels] and weight [channels, 1, taps], whose last tap takes the token itself. With a
// cache, `layer` keeps the latest taps - 1 inputs there, and there is no gradient.
Tensor short_conv(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, bool silu,
                  const Batch& batch, const KVCache* cache, int64_t layer);

}  // namespace budwood
