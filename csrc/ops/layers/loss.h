#pragma once

#include <cstdint>

#include "ops/layers/linear.h"
#include "tensor/tensor.h"

namespace budwood {

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, int64_t ignore_index, bool mean);
Tensor mse_loss(const Tensor& prediction, const Tensor& target);

// The summed cross-entropy of hidden W^T, holding only a chunk of the logits at a time. A `softcap`
// other than 0 first makes them softcap * tanh(logits / softcap).
Tensor head_loss(const Tensor& hidden, const Weight& weight, const Tensor& targets, float softcap = 0);

}  // namespace budwood
