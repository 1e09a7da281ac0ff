// A mixture of experts: choosing each row's experts, and running them.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "ops/layers/linear.h"
#include "ops/tensor/elementwise.h"

namespace budwood {

// The gate, up and down projections of a gated MLP.
using Expert = std::tuple<Weight, Weight, Weight>;

// Keeps each row's k scores that are greatest once `bias` is added, the first of any that tie, and zeroes the
// others. With `normalize`, they are divided by their sum plus eps.
Tensor top_k_gates(const Tensor& scores, const std::optional<Tensor>& bias, int64_t k, bool normalize,
                   float eps);

// The sum of gates[row, e] * expert e(x[row]) over the gates that are not zero, in the order of the experts,
// whichever rows share an expert's product.
Tensor mix_experts(const Tensor& x, const Tensor& gates, const std::vector<Expert>& experts,
                   Unary activation);

}  // namespace budwood
