// GEMV: one row by two panels at once, as in decoding a single request. It is bound by memory, and a
// core reads two distant streams faster than one. The sums are those of gemm.h, bit for bit.
#pragma once

#include "kernels/loops/gemm.h"

namespace budwood::BUDWOOD_ISA {

// Two blocks of 16-bit weights. Further ahead, these prefetches get in the way of the CPU's own.
inline constexpr int64_t kGemvPrefetchDistance = kWidth * 64;

template <Format kFormat>
BUDWOOD_INLINE void add_block(const std::byte* block, const float* words, Sum<kFormat> (&sums)[2]) {
  const BlockReader<kFormat> reader{block};
#pragma GCC unroll 16
  for (int64_t step = 0; step < kBlockSteps; ++step) {
#pragma GCC unroll 2
    for (int64_t vector = 0; vector < 2; ++vector) {
      sums[vector] = add_step(sums[vector], reader.read(step / 4, step % 4, vector), words + step);
    }
  }
}

BUDWOOD_INLINE uint32_t sum_of_activations(const float* words) {
  Words sums{};
  for (int64_t i = 0; i < kBlockSteps; i += kLanes) {
    sums = add_pair_products(sums, Pairs{} + 1, load<Pairs>(words + i));
  }
  return fold_lanes(sums, [](Words a, Words b) { return a + b; });
}

// Decoding int4 costs twice what one row's multiplication does. So the codes are multiplied as they are, half
// of them 16 times too large, and the block's multiplier and offset are applied to their sum.
template <>
BUDWOOD_INLINE void add_block<Format::kInt4>(const std::byte* block, const float* words, Words (&sums)[2]) {
  const BlockReader<Format::kInt4> reader{block};
  Words ones[2] = {};
  Words sixteens[2] = {};
#pragma GCC unroll 4
  for (int64_t quad = 0; quad < 4; ++quad) {
    const float* x = words + 4 * quad;
#pragma GCC unroll 2
    for (int64_t v = 0; v < 2; ++v) {
      const Pairs nibbles = reader.nibbles(quad, v);
      ones[v] = add_step(add_step(ones[v], nibbles & 0x0f, x), nibbles >> 12, x + 3);
      sixteens[v] = add_step(add_step(sixteens[v], nibbles & 0xf0, x + 1), nibbles >> 4 & 0xf0, x + 2);
    }
  }
  const uint32_t activations = sum_of_activations(words);
#pragma GCC unroll 2
  for (int64_t v = 0; v < 2; ++v) {
    const Words codes = ones[v] + as<Words>(as<Ints>(sixteens[v]) >> 4);
    sums[v] += codes * reader.multipliers[v] - activations * reader.offsets[v];
  }
}

template <Format kFormat>
void gemv_as(const float* words, const Panel (&panels)[2], float (&out)[2][kWidth]) {
  constexpr int64_t kBlockBytes = block_bytes(kFormat) * kWidth;
  Sum<kFormat> sums[2][2] = {};
  for (int64_t index = 0; index < panels[0].blocks; ++index, words += kBlockSteps) {
#pragma GCC unroll 2
    for (int panel = 0; panel < 2; ++panel) {
      const std::byte* block = panels[panel].data + index * kBlockBytes;
#pragma GCC unroll 32
      for (int64_t line = 0; line < kBlockBytes; line += kCacheLine) {
        prefetch(reinterpret_cast<uintptr_t>(block) + kGemvPrefetchDistance + line);
      }
      add_block<kFormat>(block, words, sums[panel]);
    }
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) store(out[i / 2] + i % 2 * kLanes, value_of(sums[i / 2][i % 2]));
}

template <Format kFormat>
void byte_gemv_as(const float* tile, const Panel (&panels)[2], float (&out)[2][kWidth]) {
  constexpr int64_t kBlockBytes = block_bytes(kFormat) * kWidth;
  __builtin_memset(out, 0, sizeof out);
  ByteTileReader reader(tile, 1, panels[0].blocks);
  for (int64_t index = 0; index < panels[0].blocks; ++index) {
    reader.seek(index);
    for (int panel = 0; panel < 2; ++panel) {
      const std::byte* block = panels[panel].data + index * kBlockBytes;
#pragma GCC unroll 32
      for (int64_t line = 0; line < kBlockBytes; line += kCacheLine) {
        prefetch(reinterpret_cast<uintptr_t>(block) + kGemvPrefetchDistance + line);
      }
      reader.multiply<kFormat>(block, out[panel]);
    }
  }
}

inline void gemv(const Tiles& row, const Panel (&panels)[2], const Epilogue (&epilogues)[2]) {
  if (kSplitsInt16 && row.format == TileFormat::kInt16) {
    for (int i = 0; i < 2; ++i) gemm(row, panels[i], panels[i], epilogues[i]);
    return;
  }
  alignas(kCacheLine) float sums[2][kWidth];
  for (const Epilogue& epilogue : epilogues) prefetch_adapters(epilogue, 0, 1);
  if (row.format == TileFormat::kInt8) {
    visit_byte_format(panels[0].format,
                      [&](auto tag) { byte_gemv_as<tag.kFormat>(row.words, panels, sums); });
  } else {
    visit_format(panels[0].format, [&](auto tag) { gemv_as<tag.kFormat>(row.words, panels, sums); });
  }
  for (int i = 0; i < 2; ++i) finish_sums(sums[i], row, 0, 1, panels[i], epilogues[i]);
}

}  // namespace budwood::BUDWOOD_ISA
