// NEON with the dot-product extension (Armv8.2), which multiplies four pairs of bytes in each lane.
#pragma once

#define BUDWOOD_SPLITS_INT16
#include "kernels/simd/neon.h"

namespace budwood::neon_dot {

// Adds to each lane the dot product of its four int8 with those in lane kLane of b.
template <int kLane>
BUDWOOD_INLINE Ints add_byte_products(Ints sums, Words a, Words b) {
  return vdotq_laneq_s32(sums, as<int8x16_t>(a), as<int8x16_t>(b), kLane);
}

// Eight int16 x as 256 high + low, both int8: the highs, then the lows, each in the order 0 4 1 5 2 6 3 7.
BUDWOOD_INLINE Words split_bytes(Pairs x) {
  const uint8x16x2_t both = {as<uint8x16_t>(x + 128), as<uint8x16_t>(x)};
  return as<Words>(vqtbl2q_u8(both, uint8x16_t{1, 9, 3, 11, 5, 13, 7, 15, 16, 24, 18, 26, 20, 28, 22, 30}));
}

}  // namespace budwood::neon_dot
