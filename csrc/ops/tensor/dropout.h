#pragma once

#include <cstdint>
#include <optional>

#include "tensor/tensor.h"

namespace budwood {

// The mask depends on the key, the row's key (by default its index) and the column alone.
Tensor dropout(const Tensor& x, double p, uint64_t key, const std::optional<Tensor>& row_keys);

}  // namespace budwood
