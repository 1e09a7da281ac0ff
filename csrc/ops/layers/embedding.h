// Turning a batch's tokens and positions into rows, and choosing among rows.
#pragma once

#include <cstdint>

#include "ops/layers/linear.h"
#include "ops/step/batch.h"

namespace budwood {

Tensor embedding(const Weight& weight, const Tensor& ids);
Tensor embed_tokens(const Weight& weight, const Batch& batch, int64_t site);
Tensor embed_positions(const Weight& weight, const Batch& batch, int64_t site);
Tensor select_logit_rows(const Tensor& x, const Batch& batch);

// x with each row in another shape. Unlike `reshape`, it holds for any number of rows.
Tensor reshape_rows(const Tensor& x, const Dims& shape);

}  // namespace budwood
