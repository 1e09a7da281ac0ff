// The integer microkernel for CPUs that multiply bytes four times as fast as int16. Each activation is split
// into two bytes, and a block's multiplier is applied to its sum: the same integers, so the same result.
#pragma once

#include "kernels/loops/formats.h"

namespace budwood::BUDWOOD_ISA {

// A block's codes stay in 16 registers while the rows pass by.
template <Format kFormat>
void sdot_microkernel(const float* words, int64_t rows, const Panel& panel, float* out) {
  Words totals[kTileRows][2] = {};
  for (int64_t block = 0; block < panel.blocks; ++block) {
    const BlockReader<kFormat> reader{panel.data + block * block_bytes(kFormat) * kWidth};
    Words codes[2][8];
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) codes[i / 8][i % 8] = byte_codes(reader, i % 8 / 2, i % 2, i / 8);

    for (int64_t row = 0; row < rows; ++row, words += kBlockSteps) {
      Ints highs[2] = {};
      Ints lows[2] = {};
      Ints byte_sums{};  // of the activations: two lanes of highs, two of lows
#pragma GCC unroll 4
      for (int64_t quad = 0; quad < 4; ++quad) {
        const auto x = load<Words>(words + 4 * quad);
        byte_sums = add_byte_products<0>(byte_sums, x, Words{} + 0x01010101);
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) {
          highs[v] = add_byte_products<1>(add_byte_products<0>(highs[v], codes[v][2 * quad], x),
                                          codes[v][2 * quad + 1], x);
          lows[v] = add_byte_products<3>(add_byte_products<2>(lows[v], codes[v][2 * quad], x),
                                         codes[v][2 * quad + 1], x);
        }
      }
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v) {
        totals[row][v] += as<Words>(highs[v] * 256 + lows[v]) * reader.multipliers[v];
        if constexpr (kFormat == Format::kInt4) {
          const int32_t sum = (byte_sums[0] + byte_sums[1]) * 256 + byte_sums[2] + byte_sums[3];
          totals[row][v] -= reader.offsets[v] * static_cast<uint32_t>(sum);
        }
      }
    }
  }
  for (int64_t i = 0; i < 2 * rows; ++i) store(out + i * kLanes, to_floats(as<Ints>(totals[i / 2][i % 2])));
}

}  // namespace budwood::BUDWOOD_ISA
