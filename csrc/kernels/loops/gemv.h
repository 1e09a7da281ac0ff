// GEMV: one row, or a short byte tile, by several panels at once, as in decoding a single request. It is
// bound by memory, and a core reads several distant streams faster than one. The sums are those of gemm.h,
// bit for bit.
#pragma once

#include "kernels/loops/gemm.h"
#include "kernels/loops/scaled.h"

namespace budwood::BUDWOOD_ISA {

// Two blocks of 16-bit weights. Further ahead, these prefetches get in the way of the CPU's own.
inline constexpr int64_t kGemvPrefetchDistance = kWidth * 64;

template <Format kFormat>
BUDWOOD_INLINE void add_block(const std::byte* block, const float* words, Sum<kFormat> (&sums)[2]) {
  constexpr int64_t kParts = block_steps(kFormat) / 4;
  const BlockReader<kFormat> reader{block};
#pragma GCC unroll 16
  for (int64_t step = 0; step < 4 * kParts; ++step) {
#pragma GCC unroll 2
    for (int64_t vector = 0; vector < 2; ++vector) {
      sums[vector] = add_step(sums[vector], reader.read(step / kParts, step % kParts, vector), words + step);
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
BUDWOOD_INLINE const std::byte* stream_block(const Panel& panel, int64_t index) {
  constexpr int64_t kBlockBytes = block_bytes(kFormat) * kWidth;
  const std::byte* block = panel.data + index * kBlockBytes;
#pragma GCC unroll 32
  for (int64_t line = 0; line < kBlockBytes; line += kCacheLine) {
    prefetch(reinterpret_cast<uintptr_t>(block) + kGemvPrefetchDistance + line);
  }
  return block;
}

template <Format kFormat>
void gemv_as(const float* words, const Panel* panels, int64_t count, float* out) {
  Sum<kFormat> sums[kMaxStreams][2];
  for (int64_t i = 0; i < count; ++i) sums[i][0] = sums[i][1] = Sum<kFormat>{};
  for (int64_t index = 0; index < panels[0].blocks; ++index, words += block_steps(kFormat)) {
    for (int64_t i = 0; i < count; ++i) {
      Sum<kFormat> held[2] = {sums[i][0], sums[i][1]};
      add_block<kFormat>(stream_block<kFormat>(panels[i], index), words, held);
      sums[i][0] = held[0];
      sums[i][1] = held[1];
    }
  }
  for (int64_t i = 0; i < 2 * count; ++i) store(out + i * kLanes, value_of(sums[i / 2][i % 2]));
}

template <Format kFormat>
void byte_gemv_as(const Tiles& tile, const Panel* panels, int64_t count, float* out) {
  for (int64_t i = 0; i < count * tile.rows * kWidth; i += kLanes) store(out + i, Floats{});
  ByteTileReader reader(tile.words, tile.rows, panels[0].blocks);
  for (int64_t index = 0; index < panels[0].blocks; ++index) {
    reader.seek(index);
    for (int64_t i = 0; i < count; ++i)
      reader.multiply<kFormat>(stream_block<kFormat>(panels[i], index), out + i * tile.rows * kWidth);
  }
}

inline void gemv(const Tiles& tile, const Panel* panels, const Epilogue* epilogues, int64_t count) {
  if (kSplitsInt16 && tile.format == TileFormat::kInt16) {
    for (int64_t i = 0; i < count; ++i) gemm(tile, panels[i], panels[i], epilogues[i]);
    return;
  }
  alignas(kCacheLine) float sums[kMaxStreams * kMaxStreamedRows * kWidth];
  for (int64_t i = 0; i < count; ++i) prefetch_adapters(epilogues[i], 0, tile.rows);
  if (tile.format == TileFormat::kInt8) {
    visit_byte_format(panels[0].format,
                      [&](auto tag) { byte_gemv_as<tag.kFormat>(tile, panels, count, sums); });
#if defined(BUDWOOD_BF16_DOT)
  } else if (tile.format == TileFormat::kBF16) {
    gemv_as<Format::kBF16Pairs>(tile.words, panels, count, sums);
#endif
  } else {
    visit_any_format(panels[0].format,
                     [&](auto tag) { gemv_as<tag.kFormat>(tile.words, panels, count, sums); });
  }
  for (int64_t i = 0; i < count; ++i)
    finish_sums(sums + i * tile.rows * kWidth, tile, 0, tile.rows, panels[i], epilogues[i]);
}

}  // namespace budwood::BUDWOOD_ISA
