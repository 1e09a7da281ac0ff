#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace budwood {

// The indices of the `count` greatest values, greatest first; of equal ones, the earlier. It skips NaN.
std::vector<int64_t> top_k(std::span<const float> values, int64_t count);

}  // namespace budwood
