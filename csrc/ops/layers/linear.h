// Matrix products and the layers made of them.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <variant>
#include <vector>

#include "autograd/tape.h"
#include "ops/layers/low_rank.h"
#include "ops/step/batch.h"
#include "tensor/packed_weight.h"
#include "tensor/product.h"

namespace budwood {

// An [outputs, inputs] matrix, trainable or frozen.
using Weight = std::variant<Tensor, PackedWeight>;

// A weight, its bias, the site at which a batch's adapters change it, and its own LoRA.
using Projection = std::tuple<Weight, std::optional<Tensor>, int64_t, std::optional<LoraFactors>>;

Dims shape_of(const Weight& weight);

// The weight as an input of the tape: undefined if it is frozen.
Tensor tensor_of(const Weight& weight);

// dy W, which carries a gradient back through x W^T. A plain weight must be f32.
void multiply_back(const Tensor& dy, const Weight& weight, const Destination& to);

Tensor matmul(const Tensor& a, const Tensor& b);
Tensor linear(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias);
Tensors project(const Tensor& x, const std::vector<Projection>& projections,
                const std::optional<Tensor>& residual, const Batch* batch, std::optional<Rows> kind = {});
}  // namespace budwood
