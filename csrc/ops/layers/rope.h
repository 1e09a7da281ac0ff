// Rotary position embeddings, in Hugging Face's convention: feature i turns with feature i + head_dim / 2.
#pragma once

#include "ops/step/batch.h"
#include "tensor/tensor.h"

namespace budwood {

// [tokens, head_dim]: each token's cosines, then its sines, times `scale`. Every layer shares it.
Tensor rotary_table(const Tensor& frequencies, const Batch& batch, float scale);

// LongRoPE: every token of a sequence that is longer than `threshold` takes the second row of `frequencies`.
Tensor long_rotary_table(const Tensor& frequencies, const Batch& batch, float scale, int64_t threshold);

// In heads of `head_dim` (0: the table's width), the features beyond the table's width stay as they are.
Tensor rope(const Tensor& x, const Tensor& table, int64_t head_dim = 0);

// [tokens, 1]: 1 + beta * log(1 + position / period), rounded down inside, which sharpens late queries.
Tensor position_scales(const Batch& batch, float beta, int64_t period);

}  // namespace budwood
