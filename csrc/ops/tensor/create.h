// New tensors, and Python's numbers going in and out.
#pragma once

#include <cstdint>
#include <string_view>
#include <variant>

#include "tensor/tensor.h"

namespace budwood {

using Number = std::variant<bool, int64_t, double>;

Tensor full(const Dims& shape, Number value, DType dtype);

// "uniform", "normal" or "bits". Element i depends only on the key and i.
Tensor random(const Dims& shape, uint64_t key, std::string_view distribution);

Number item(const Tensor& x);

// A float in [0, 1).
constexpr float unit_interval(uint64_t word) { return static_cast<float>(word >> 40) * 0x1p-24F; }

}  // namespace budwood
