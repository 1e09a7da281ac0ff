// Rotary position embeddings, in Hugging Face's convention: feature i turns with feature i + head_dim / 2.
#pragma once

#include "ops/step/batch.h"
#include "tensor/tensor.h"

namespace budwood {

// [tokens, head_dim]: each token's cosines, then its sines, times `scale`. Every layer shares it.
Tensor rotary_table(const Tensor& frequencies, const Batch& batch, float scale);

Tensor rope(const Tensor& x, const Tensor& table);

}  // namespace budwood
