// Rounding activations to the byte tiles of layout.h.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops/group.h"
#include "kernels/simd/simd.h"
#include "runtime/arithmetic.h"

namespace budwood::BUDWOOD_ISA {

// A block has a remainder if its scale is more than this many times the row's mean.
inline constexpr float kOutlierRatio = 3;
static_assert(kOutlierRatio >= 2, "row_words leaves room for no more");

// The activations of one block of a row, padded with zeros.
struct ActivationBlock {
  static constexpr int64_t kVectors = kGroup / kLanes;
  Floats values[kVectors];

  BUDWOOD_INLINE ActivationBlock(const float* row, int64_t depth, int64_t block) {
    const bool whole = (block + 1) * kGroup <= depth;
#pragma GCC unroll 8
    for (int64_t v = 0; v < kVectors; ++v) {
      const int64_t i = block * kGroup + v * kLanes;
      values[v] =
          whole ? load(row + i) : load_first(row + min(i, depth), clamp<int64_t>(depth - i, 0, kLanes));
    }
  }

  // Magnitudes compare as integers, which puts NaN above all.
  BUDWOOD_INLINE Ints peaks() const {
    Ints peaks{};
#pragma GCC unroll 8
    for (const Floats value : values) peaks = max(peaks, as<Ints>(abs(value)));
    return peaks;
  }

  // Stores round(values * factor) as int8. The lanes of the result add up to the sum of those codes.
  BUDWOOD_INLINE Words encode(float factor, uint32_t* codes) const {
    Words sums{};
#pragma GCC unroll 8
    for (int64_t v = 0; v < kVectors; ++v) {
      const Floats ordered = v % 2 == 0 ? in_code_order<0>(values[v], values[v | 1], kEachLane)
                                        : in_code_order<kLanes>(values[v & ~1], values[v], kEachLane);
      const Words rounded = round_to_words(ordered * factor);
      store(codes + v * kLanes / 4, low_bytes(rounded));
      sums += rounded;
    }
    return sums;
  }

 private:
  template <int kFrom, int... kLane>
  BUDWOOD_INLINE static Floats in_code_order(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
    return shuffle<((kFrom + kLane) / 8 * 8 + (kFrom + kLane) % 8 / 2 + kLane % 2 * 4)...>(a, b);
  }
};

BUDWOOD_INLINE void describe_codes(ByteGroup& group, float scale, uint32_t sum, Format weights) {
  group.start = as<uint32_t>(kRoundingBias) - (weights == Format::kInt8 ? kInt8CodeOffset * sum : 0);
  group.scale = scale;
  group.sum = scale * static_cast<float>(static_cast<int32_t>(sum));
}

// Rounds a row, kLanes blocks at a time so that their maxima and sums are folded together. Returns the mean
// scale. `groups` are `stride` apart.
inline float quantize_row(const float* x, int64_t depth, Format weights, ByteGroup* groups, int64_t stride) {
  const int64_t blocks = ceil_div(depth, kGroup);
  Floats scale_sums{};
  for (int64_t first = 0; first < blocks; first += kLanes, groups += kLanes * stride) {
    const int64_t count = min(kLanes, blocks - first);
    Ints peaks[kLanes];
    for (int64_t i = 0; i < kLanes; ++i)
      peaks[i] = i < count ? ActivationBlock(x, depth, first + i).peaks() : Ints{};
    const Ints peak = fold_each(peaks, [](Ints a, Ints b) { return max(a, b); });
    const Floats scales = as<Floats>(max(peak, as<Ints>(splat(1e-30F)))) / 127;
    const Floats factors = 1 / scales;
    scale_sums += scales;

    Words sums[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      // What the next round reads, which is likely to have left the nearest caches.
      for (int64_t line = 0; line < kGroup * 4; line += kCacheLine)
        prefetch(reinterpret_cast<uintptr_t>(x) + (first + count + i) * kGroup * 4 + line);
      sums[i] = i < count ? ActivationBlock(x, depth, first + i).encode(factors[i], groups[i * stride].codes)
                          : Words{};
    }
    const Words sum = fold_each(sums, [](Words a, Words b) { return a + b; });
    for (int64_t i = 0; i < count; ++i) describe_codes(groups[i * stride], scales[i], sum[i], weights);
  }
  return sum_lanes(scale_sums) / static_cast<float>(blocks);
}

// What rounding to `scale` left of a block, as a group of its own.
inline void quantize_remainder(ActivationBlock block, float scale, Format weights, ByteGroup& group) {
  const float factor = 1 / scale;
  for (Floats& value : block.values) value = value * factor - round(value * factor);
  const Words sums = block.encode(254, group.codes);
  describe_codes(group, scale / 254, fold_lanes(sums, [](Words a, Words b) { return a + b; }), weights);
}

inline void quantize_byte_tile(const MatrixView& rows, Format weights, float* tile, float* scales) {
  const int64_t blocks = ceil_div(rows.columns, kGroup);
  auto* groups = reinterpret_cast<ByteGroup*>(tile);
  float limits[kMaxByteTileRows];
  for (int64_t row = 0; row < rows.rows; ++row) {
    const float* x = rows.data + row * rows.row_stride;
    limits[row] = kOutlierRatio * quantize_row(x, rows.columns, weights, groups + row, rows.rows);
    scales[row] = 1;
  }

  ByteGroup* remainder = groups + blocks * rows.rows;
  // Beside the error of int4 weights, that of the activations does not show.
  for (int64_t block = 0; weights != Format::kInt4 && block < blocks; ++block) {
    for (int64_t row = 0; row < rows.rows; ++row) {
      if (const float scale = groups[block * rows.rows + row].scale; scale > limits[row]) {
        quantize_remainder({rows.data + row * rows.row_stride, rows.columns, block}, scale, weights,
                           *remainder);
        remainder++->place = static_cast<uint32_t>(block * kMaxByteTileRows + row);
      }
    }
  }
  remainder->place = UINT32_MAX;
}

}  // namespace budwood::BUDWOOD_ISA
