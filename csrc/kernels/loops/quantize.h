// Rounding weights and activations to the integer formats of layout.h.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops/grid_search.h"
#include "kernels/loops/group.h"
#include "kernels/simd/simd.h"
#include "runtime/arithmetic.h"

namespace budwood::BUDWOOD_ISA {

inline void quantize_tile(const MatrixView& rows, float* tile, float* scales) {
  const int64_t depth = rows.columns;
  const int64_t height = rows.rows;
  // Rounding moves a row by at most sqrt(depth) / 2; the rest of the margin covers the norm's own error.
  const float target = kActivationNorm - 0.5F * __builtin_sqrtf(static_cast<float>(depth)) - 16;
  for (int64_t row = 0; row < height; ++row) {
    const float* x = rows.data + row * rows.row_stride;
    Floats peaks = splat(1e-30F);
    for_each_span(depth, [&](auto span) { peaks = max(peaks, abs(span.read(x))); });
    const float peak = max_lanes(peaks);  // dividing by it keeps the squares in range
    Floats squares{};
    for_each_span(depth, [&, shrink = 1 / peak](auto span) {
      const Floats v = span.read(x) * shrink;
      squares = fma(v, v, squares);
    });
    scales[row] = peak * __builtin_sqrtf(max(sum_lanes(squares), 1.0F)) / target;
    const float inverse = 1 / scales[row];
    for (int64_t i = 0; i < round_up(depth, kGroup); i += kLanes) {
      const Floats v = load_first(x + min(i, depth), clamp<int64_t>(depth - i, 0, kLanes));
      store(tile + tile_index(height, row, i / 2),
            __builtin_convertvector(round_to_words(v * inverse), Halves));
    }
  }
#if defined(BUDWOOD_SPLITS_INT16)
  for (int64_t i = 0; i < height * round_up(depth, kGroup) / 2; i += kLanes) {
    store(tile + i, split_bytes(load<Pairs>(tile + i)));
  }
#endif
}

inline void encode_int8(const Group& group, int64_t vector, std::byte* block) {
  const Floats multiplier = clamp(round(max(group.high, -group.low) / 127 + 0.5F), splat(1), splat(255));
  const Floats inverse = 1 / multiplier;
  store(block + vector * kLanes, __builtin_convertvector(round_to_words(multiplier), Bytes));
  for (int64_t step = 0; step < kBlockSteps; ++step) {
    const auto code = [&](int64_t i) { return round_to_words(group.weights[i] * inverse) & 0xff; };
    store(block + kWidth + (step * kWidth + vector * kLanes) * 2,
          __builtin_convertvector(code(2 * step) | code(2 * step + 1) << 8, Halves));
  }
}

BUDWOOD_INLINE Floats nearest_level(Floats weight, Floats base, Floats inverse_step) {
  return clamp(round(fma(weight, inverse_step, -base * inverse_step)), Floats{}, splat(15));
}

// `header` holds the multiplier, and above it the zero.
BUDWOOD_INLINE void store_int4(const Floats (&codes)[kGroup], Words header, int64_t vector,
                               std::byte* block) {
  store(block + vector * kLanes * 2, __builtin_convertvector(header, Halves));
  for (int64_t quad = 0; quad < 4; ++quad) {
    Words nibbles{};
    for (int i = 0; i < 8; ++i)
      nibbles |= (round_to_words(codes[8 * quad + i]) & 15) << (i / 2 * 4 + i % 2 * 16);
    store(block + 2 * kWidth + (quad * kWidth + vector * kLanes) * 4, nibbles);
  }
}

inline void encode_int4(const Group& group, int64_t vector, std::byte* block) {
  const Grid grid = GridSearch(group).best();
  const Floats step = clamp(round(grid.step), splat(1), splat(255));
  const Floats base = grid.base + 7.5F * (grid.step - step);  // rounding the step pivots about the middle
  const Words multiplier = round_to_words(step);
  const Words zero = round_to_words(clamp(-16 * base / step, Floats{}, splat(255)));
  const Floats stored_base = -to_floats(as<Ints>(zero * multiplier >> 4));

  const Floats inverse = 1 / step;
  Floats codes[kGroup];
  Floats error{};
  for (int64_t i = 0; i < kGroup; ++i) {
    codes[i] = nearest_level(group.weights[i], stored_base, inverse);
    const Floats miss = fma(codes[i], step, stored_base) - group.weights[i];
    error = fma(miss, miss, error);
  }
  // Never worse than all zeros.
  store_int4(codes, error < group.squares ? multiplier | zero << 8 : Words{}, vector, block);
}

inline void quantize_panel(const float* panel, Format format, int64_t blocks, std::byte* out, float* scales) {
  for (int64_t vector = 0; vector < 2; ++vector) {
    const float* source = panel + vector * kLanes;
    Floats peak = splat(1e-30F);
    for (int64_t i = 0; i < blocks * kGroup; ++i) peak = max(peak, abs(load(source + i * kWidth)));
    Floats squares{};
    Floats widest{};
    for (int64_t block = 0; block < blocks; ++block) {
      const Group group(source + block * kGroup * kWidth, 1 / peak);
      squares += group.squares;
      widest = max(widest, group.high - group.low);
    }
    // No group's error exceeds its own norm, so rounding at most doubles an output's. And the largest
    // multiplier must fit a byte.
    const Floats for_norm = 2 * sqrt(squares) / kWeightNorm;
    const Floats for_range = format == Format::kInt8 ? splat(1.0F / (127 * 254)) : widest / (15 * 240);
    const Floats scale = peak * max(max(for_norm, for_range), splat(1e-6F));
    store(scales + vector * kLanes, scale);

    for (int64_t block = 0; block < blocks; ++block) {
      const Group group(source + block * kGroup * kWidth, 1 / scale);
      std::byte* target = out + block * block_bytes(format) * kWidth;
      format == Format::kInt8 ? encode_int8(group, vector, target) : encode_int4(group, vector, target);
    }
  }
}

}  // namespace budwood::BUDWOOD_ISA
