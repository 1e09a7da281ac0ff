// GEMV: one row, or a short byte tile, by several panels at once, as in decoding a single request. It is
// bound by memory, and a core reads several distant streams faster than one. The sums are those of gemm.h,
// bit for bit.
#pragma once

#include "kernels/loops/gemm.h"
#include "kernels/loops/scaled.h"

namespace budwood::BUDWOOD_ISA {

// Further ahead, these prefetches get in the way of the CPU's own. Tuned on an Ice Lake and on a Zen 3.
inline constexpr int64_t kGemvPrefetchDistance = kLanes == 16 ? 2048 : 512;

// One block of the row, which meets the same block of each stream.
template <Format kFormat>
struct RowBlock {
  const float* words;

  BUDWOOD_INLINE void add_to(Sum<kFormat> (&sums)[2], const std::byte* block) const {
    constexpr int64_t kParts = block_steps(kFormat) / 4;
    const BlockReader<kFormat> reader{block};
#pragma GCC unroll 16
    for (int64_t step = 0; step < 4 * kParts; ++step) {
#pragma GCC unroll 2
      for (int64_t v = 0; v < 2; ++v)
        sums[v] = add_step(sums[v], reader.read(step / kParts, step % kParts, v), words + step);
    }
  }
};

// Decoding an integer weight costs more than one row's multiplication does. So the codes are multiplied as
// they are, and the block's multiplier is applied to their sum.
template <>
struct RowBlock<Format::kInt8> {
  const float* words;

  BUDWOOD_INLINE void add_to(Words (&sums)[2], const std::byte* block) const {
    const BlockReader<Format::kInt8> reader{block};
    Words codes[2] = {};
    RowBlock<Format::kBytes>{words}.add_to(codes, reader.codes);
#pragma GCC unroll 2
    for (int64_t v = 0; v < 2; ++v) sums[v] += codes[v] * reader.multipliers[v];
  }
};

// Likewise, and the offset to the sum of the activations. Three nibbles of each four are masked where they
// lie, and their sums shifted instead.
template <>
struct RowBlock<Format::kInt4> {
  const float* words;
  Words activations{};

  BUDWOOD_INLINE explicit RowBlock(const float* words) : words(words) {
    for (int64_t i = 0; i < kBlockSteps; i += kLanes)
      activations = add_pair_products(activations, Pairs{} + 1, load<Pairs>(words + i));
    activations = Words{} + fold_lanes(activations, [](Words a, Words b) { return a + b; });
  }

  BUDWOOD_INLINE void add_to(Words (&sums)[2], const std::byte* block) const {
    const BlockReader<Format::kInt4> reader{block};
    Words by_place[3][2] = {};  // 1, 16 and 256 times too large
#pragma GCC unroll 4
    for (int64_t quad = 0; quad < 4; ++quad) {
      const float* x = words + 4 * quad;
#pragma GCC unroll 2
      for (int64_t v = 0; v < 2; ++v) {
        const Pairs nibbles = reader.nibbles(quad, v);
        by_place[0][v] = add_step(add_step(by_place[0][v], nibbles & 0xf, x), nibbles >> 12, x + 3);
        by_place[1][v] = add_step(by_place[1][v], nibbles & 0xf0, x + 1);
        by_place[2][v] = add_step(by_place[2][v], nibbles & 0xf00, x + 2);
      }
    }
#pragma GCC unroll 2
    for (int64_t v = 0; v < 2; ++v) {
      const Words codes =
          by_place[0][v] + as<Words>((as<Ints>(by_place[1][v]) >> 4) + (as<Ints>(by_place[2][v]) >> 8));
      sums[v] += codes * reader.multipliers[v] - activations * reader.offsets[v];
    }
  }
};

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

// The sums lie in `out`. Were they local, GCC would hoist the row's words into scalar registers, from which
// they cost twice as much to broadcast.
template <Format kFormat>
void gemv_as(const float* words, const Panel* panels, int64_t count, float* out) {
  for (int64_t i = 0; i < count * kWidth; i += kLanes) store(out + i, Sum<kFormat>{});
  for (int64_t index = 0; index < panels[0].blocks; ++index, words += block_steps(kFormat)) {
    const RowBlock<kFormat> row{words};
    for (int64_t i = 0; i < count; ++i) {
      float* own = out + i * kWidth;
      Sum<kFormat> sums[2] = {load<Sum<kFormat>>(own), load<Sum<kFormat>>(own + kLanes)};
      row.add_to(sums, stream_block<kFormat>(panels[i], index));
      store(own, sums[0]);
      store(own + kLanes, sums[1]);
    }
  }
  for (int64_t i = 0; i < count * kWidth; i += kLanes) store(out + i, value_of(load<Sum<kFormat>>(out + i)));
}

template <Format kFormat>
void byte_gemv_as(const Tiles& tile, const Panel* panels, int64_t count, float* out) {
  for (int64_t i = 0; i < count * tile.rows * kWidth; i += kLanes) store(out + i, Floats{});
  ByteTileReader reader(tile.words, tile.rows, panels[0].blocks);
  for (int64_t index = 0; index < panels[0].blocks; ++index) {
    reader.seek(index);
    if (const ByteGroup* group = reader.lone_group()) {
      for (int64_t i = 0; i < count; ++i)
        ByteBlock<kFormat, 2>(stream_block<kFormat>(panels[i], index), 0)
            .template multiply<1>(group, out + i * kWidth);
      continue;
    }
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
  for (int64_t i = 0; i < count; ++i) {
    // A thread's first panels follow none that would have fetched their start.
    for (int64_t line = 0; line < kGemvPrefetchDistance; line += kCacheLine)
      prefetch(reinterpret_cast<uintptr_t>(panels[i].data) + line);
    prefetch_adapters(epilogues[i], 0, tile.rows);
  }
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
