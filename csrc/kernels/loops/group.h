// The weights that the integer formats round together.
#pragma once

#include "kernels/layout.h"
#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

inline constexpr int64_t kGroup = block_depth(Format::kInt8);  // weights that share a multiplier

// One block of one vector of an f32 panel: each lane is a group of its own.
struct Group {
  Floats weights[kGroup];
  Floats low{};  // the range always includes zero
  Floats high{};
  Floats squares{};

  Group(const float* source, Floats factor) {
    for (int64_t i = 0; i < kGroup; ++i) {
      weights[i] = load(source + i * kWidth) * factor;
      low = min(low, weights[i]);
      high = max(high, weights[i]);
      squares = fma(weights[i], weights[i], squares);
    }
  }
};

}  // namespace budwood::BUDWOOD_ISA
