// The gated delta rule of Gated DeltaNet: each head keeps a matrix from keys to values, which every token
// decays and corrects.
#pragma once

#include <cstdint>

#include "ops/step/batch.h"
#include "tensor/tensor.h"

namespace budwood {

// A row of qkv holds the queries and the keys (`key_heads` of `key_dim` each), then the values. Queries and
// keys are scaled to length 1, and queries then by key_dim^-1/2. a and b are [tokens, value heads]:
//   decay = exp(-exp(a_log) * softplus(a + dt_bias)),  beta = sigmoid(b)
// With a cache, `layer` keeps the matrices there, and there is no gradient.
Tensor gated_delta_rule(const Tensor& qkv, const Tensor& a, const Tensor& b, const Tensor& a_log,
                        const Tensor& dt_bias, int64_t key_heads, int64_t key_dim, const Batch& batch,
                        const KVCache* cache, int64_t layer);

}  // namespace budwood
