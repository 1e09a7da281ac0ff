// GEMM: the microkernel behind matrix products, attention's included.
#pragma once

#include <type_traits>

#include "kernels/kernels.h"
#include "kernels/loops/formats.h"
#include "kernels/loops/gemm_bytes.h"
#include "runtime/arithmetic.h"

#if defined(BUDWOOD_SPLITS_INT16)
#include "kernels/loops/gemm_sdot.h"
#endif

namespace budwood::BUDWOOD_ISA {

// How far ahead a single tile prefetches: memory's latency times one core's bandwidth, with room to spare.
inline constexpr int64_t kPrefetchDistance = 4096;

// Consecutive blocks of a panel, and the address to prefetch from while they are read.
struct Segment {
  const std::byte* data;
  int64_t blocks;
  uintptr_t ahead;
};

struct MicrokernelArgs {
  const float* tile;
  const Segment* segments;
  int64_t segment_count;
  int64_t prefetch_stride;  // bytes to advance for each cache line read
  float* sums;              // [rows][stride]
  int64_t stride;
};

template <Format kFormat>
using Sum = std::conditional_t<is_quantized(kFormat), Words, Floats>;

// Adds the products of one word of a row with a vector of weights.
BUDWOOD_INLINE Floats add_step(Floats sum, Floats weights, const float* word) {
  return add_products(sum, weights, splat(*word));
}
BUDWOOD_INLINE Words add_step(Words sum, Pairs weights, const float* word) {
  return add_pair_products(sum, weights, as<Pairs>(Words{} + load<uint32_t>(word)));
}

#if defined(BUDWOOD_BF16_DOT)
BUDWOOD_INLINE Floats add_step(Floats sum, BF16Pairs weights, const float* word) {
  return add_bf16_products(sum, weights.bits, Words{} + load<uint32_t>(word));
}
#endif

BUDWOOD_INLINE Floats value_of(Floats sum) { return sum; }
BUDWOOD_INLINE Floats value_of(Words sum) { return to_floats(as<Ints>(sum)); }

// Every sum is one chain of multiply-adds in order of depth, so a row's result is the same in any tile.
template <Format kFormat, int kRows, int kVectors>
void microkernel(const MicrokernelArgs& args) {
  constexpr int64_t kBlockBytes = block_bytes(kFormat) * kWidth;
  constexpr int64_t kQuadLines = ceil_div(kBlockBytes / 4, kCacheLine);
  constexpr int64_t kSteps = block_steps(kFormat);
  // Integer sums are exact, so a short tile may split them to cover the multiplier's latency.
  constexpr int kChains = is_quantized(kFormat) && kRows <= kTileRows / 6 ? 2 : 1;
  Sum<kFormat> sums[kChains][kRows][kVectors] = {};

  const float* words = args.tile;
  const int64_t prefetch_stride = args.prefetch_stride;
  for (const Segment* segment = args.segments; segment < args.segments + args.segment_count; ++segment) {
    uintptr_t ahead = segment->ahead;
    const std::byte* end = segment->data + segment->blocks * kBlockBytes;
    for (const std::byte* block = segment->data; block < end; block += kBlockBytes) {
      const BlockReader<kFormat> reader{block};
#pragma GCC unroll 1
      for (int64_t quad = 0; quad < 4; ++quad) {
#pragma GCC unroll 8
        for (int64_t line = 0; line < kQuadLines; ++line) {
          prefetch(ahead + line * prefetch_stride);
        }
        ahead += prefetch_stride * (kBlockBytes / 4) / kCacheLine;
#pragma GCC unroll 4
        for (int64_t part = 0; part < kSteps / 4; ++part) {
          const decltype(reader.read(0, 0, 0)) weights[2] = {reader.read(quad, part, 0),
                                                             reader.read(quad, part, 1)};
#pragma GCC unroll 12
          for (int64_t row = 0; row < kRows; ++row) {
            const float* word = words + row * kSteps + kSteps / 4 * quad + part;
#pragma GCC unroll 2
            for (int vector = 0; vector < kVectors; ++vector) {
              auto& sum = sums[part % kChains][row][vector];
              sum = add_step(sum, weights[vector], word);
            }
          }
        }
      }
      words += kRows * kSteps;
    }
  }

  float* out = args.sums;
  const int64_t stride = args.stride;
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int vector = 0; vector < kVectors; ++vector) {
      auto sum = sums[0][row][vector];
      if constexpr (kChains == 2) sum += sums[1][row][vector];
      store(out + row * stride + vector * kLanes, value_of(sum));
    }
  }
}

using TileKernel = void (*)(const MicrokernelArgs&);

template <Format kFormat, int kVectors, int... kIndex>
TileKernel tile_kernel(int64_t rows, std::integer_sequence<int, kIndex...>) {
  static constexpr TileKernel kByRows[] = {microkernel<kFormat, kIndex + 1, kVectors>...};
  return kByRows[rows - 1];
}

inline TileKernel tile_kernel(Format format, int64_t rows, int64_t columns = kWidth) {
  constexpr auto kEachHeight = std::make_integer_sequence<int, kTileRows>{};
  // A trainable LoRA factor often fills less than half a panel.
  if (format == Format::kF32 && columns <= kLanes) return tile_kernel<Format::kF32, 1>(rows, kEachHeight);
  if (format == Format::kBytes) return tile_kernel<Format::kBytes, 2>(rows, kEachHeight);
#if defined(BUDWOOD_BF16_DOT)
  if (format == Format::kBF16Pairs) return tile_kernel<Format::kBF16Pairs, 2>(rows, kEachHeight);
#endif
  return visit_format(format, [&](auto tag) { return tile_kernel<tag.kFormat, 2>(rows, kEachHeight); });
}

// Asks for the adapters' up factors, so that they arrive while the tile is multiplied.
inline void prefetch_adapters(const Epilogue& epilogue, int64_t first_row, int64_t rows) {
  if (epilogue.adapters == nullptr) return;
  const RowAdapter* adapters = epilogue.adapters + first_row;
  for (int64_t row = 0; row < rows; ++row) {
    const RowAdapter& adapter = adapters[row];
    if (row > 0 && adapter.up == adapters[row - 1].up) continue;
    for (int64_t i = 0; i < adapter.rank * kWidth; i += kCacheLine / 4) {
      __builtin_prefetch(adapter.up + epilogue.first_column * adapter.rank + i);
    }
  }
}

inline void scale_sums(float* sums, int64_t rows, const float* row_scales, const float* column_scales) {
  const Floats scales[2] = {load(column_scales), load(column_scales + kLanes)};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t vector = 0; vector < 2; ++vector) {
      float* sum = sums + row * kWidth + vector * kLanes;
      store(sum, load(sum) * (scales[vector] * row_scales[row]));
    }
  }
}

inline void adapt_sums(float* sums, int64_t rows, const RowAdapter* adapters, int64_t column,
                       int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, sums += kWidth) {
    const RowAdapter adapter = adapters[row];
    if (adapter.hidden == nullptr) continue;
    const float* up = adapter.up + column * adapter.rank;
    Floats y[2] = {load(sums), load(sums + kLanes)};
#pragma GCC unroll 4
    for (int64_t r = 0; r < adapter.rank; ++r) {
      y[0] = fma(load(up + r * kWidth), splat(adapter.hidden[r]), y[0]);
      y[1] = fma(load(up + r * kWidth + kLanes), splat(adapter.hidden[r]), y[1]);
    }
    store(sums, y[0]);
    store(sums + kLanes, y[1]);
    if (adapter.gain == nullptr) continue;
    for_each_span(columns,
                  [&](auto span) { span.write(sums, span.read(sums) * span.read(adapter.gain + column)); });
  }
}

inline void write_sums(const float* sums, int64_t first_row, int64_t rows, const Epilogue epilogue) {
  const int64_t start = first_row * epilogue.stride + epilogue.first_column;
  for_each_span(epilogue.columns, [&](auto span) {
    const Floats bias =
        epilogue.bias != nullptr ? span.read(epilogue.bias + epilogue.first_column) : Floats{};
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t at = start + row * epilogue.stride;
      const Floats y = fma(span.read(sums + row * kWidth), splat(epilogue.alpha), bias);
      span.write(epilogue.out + at, epilogue.residual != nullptr ? y + span.read(epilogue.residual + at) : y);
    }
  });
}

BUDWOOD_INLINE void finish_sums(float* sums, const Tiles& tiles, int64_t first_row, int64_t rows,
                                const Panel& panel, const Epilogue& epilogue) {
  if (panel.scales != nullptr) scale_sums(sums, rows, tiles.scales + first_row, panel.scales);
  if (epilogue.adapters != nullptr)
    adapt_sums(sums, rows, epilogue.adapters + first_row, epilogue.first_column, epilogue.columns);
  if (epilogue.loras != nullptr)
    adapt_sums(sums, rows, epilogue.loras + first_row, epilogue.first_column, epilogue.columns);
  write_sums(sums, first_row, rows, epilogue);
}

inline TileFormat tile_format(Format weights, Compute compute) {
  if (kHasBF16Dot && weights == Format::kBF16 && compute == Compute::kFast) return TileFormat::kBF16;
  if (!is_quantized(weights)) return TileFormat::kF32;
  const bool has_bytes = kByteCodeBits >= (weights == Format::kInt4 ? 4 : 8);
  return compute == Compute::kFast && has_bytes ? TileFormat::kInt8 : TileFormat::kInt16;
}

// Leaves sums [rows][kWidth].
BUDWOOD_INLINE void multiply_tile(const Tiles& tiles, int64_t first_row, int64_t rows, const Panel& panel,
                                  const Epilogue& epilogue, uintptr_t ahead, int64_t prefetch_stride,
                                  float* sums) {
  const float* tile = tiles.words + first_row * row_words(tiles.format, panel.blocks);
  if (tiles.format == TileFormat::kInt8) {
    return visit_byte_format(panel.format, [&](auto tag) {
      byte_microkernel<tag.kFormat>(tile, rows, panel, ahead, prefetch_stride, epilogue, first_row, sums);
    });
  }
#if defined(BUDWOOD_SPLITS_INT16)
  if (panel.format == Format::kInt8) return sdot_microkernel<Format::kInt8>(tile, rows, panel, sums);
  if (panel.format == Format::kInt4) return sdot_microkernel<Format::kInt4>(tile, rows, panel, sums);
#endif
  for (int64_t row = 0; row < rows; ++row) prefetch_output(epilogue, first_row + row);
  const Segment segment = {panel.data, panel.blocks, ahead};
  const Format format = tiles.format == TileFormat::kBF16 ? Format::kBF16Pairs : panel.format;
  tile_kernel(format, rows, epilogue.columns)({tile, &segment, 1, prefetch_stride, sums, kWidth});
}

inline void gemm(const Tiles& tiles, const Panel& panel, const Panel& next, const Epilogue& epilogue) {
  // A single tile streams its own panel. Several read theirs from cache, and each fetches a share of the
  // next.
  const int64_t tile_count = ceil_div(tiles.rows, tiles.height);
  const int64_t share = next.blocks * block_bytes(next.format) * kWidth / tile_count;
  const int64_t panel_lines = ceil_div(panel.blocks * block_bytes(panel.format) * kWidth, kCacheLine);
  const bool streaming = tile_count == 1 && panel.data != next.data;
  uintptr_t ahead = streaming ? reinterpret_cast<uintptr_t>(panel.data) + kPrefetchDistance
                              : reinterpret_cast<uintptr_t>(next.data);
  const int64_t prefetch_stride = streaming ? kCacheLine : ceil_div(share, max<int64_t>(panel_lines, 1));

  alignas(kCacheLine) float sums[kMaxByteTileRows * kWidth];
  for (int64_t row = 0; row < tiles.rows; row += tiles.height) {
    const int64_t rows = min(tiles.height, tiles.rows - row);
    prefetch_adapters(epilogue, row, rows);
    multiply_tile(tiles, row, rows, panel, epilogue, ahead, prefetch_stride, sums);
    finish_sums(sums, tiles, row, rows, panel, epilogue);
    ahead += share;
  }
}

}  // namespace budwood::BUDWOOD_ISA
