// The microkernel for 8-bit activations. A block's codes stay in registers while the rows of a tall tile pass
// by, so the weights are read as they are stored. A row's blocks are added in order, whatever its tile.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops/formats.h"
#include "runtime/arithmetic.h"

namespace budwood::BUDWOOD_ISA {

// A lane's sum of products, times its block's multiplier.
BUDWOOD_INLINE Floats times_multiplier(Words sum, Words multiplier) {
  if constexpr (kByteCodeBits == 8) {
    // The sum started from kRoundingBias's bits and so is a float too: one FMA converts it and multiplies.
    const Floats factor = to_floats(as<Ints>(multiplier));
    return fma(as<Floats>(sum), factor, factor * -kRoundingBias);
  } else {
    return to_floats(as<Ints>(add_pair_products(Words{}, as<Pairs>(sum), doubled(multiplier))));
  }
}

// kVectors of a block's two vectors, from `first`, ready to be multiplied.
template <Format kFormat, int kVectors>
class ByteBlock {
 public:
  BUDWOOD_INLINE ByteBlock(const std::byte* block, int64_t first) {
    const BlockReader<kFormat> reader{block};
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        codes_[v][i] = byte_codes(reader, i / 2, i % 2, first + v);
        if constexpr (kFormat == Format::kInt8) codes_[v][i] ^= kInt8CodeOffset * 0x01010101U;
      }
      multipliers_[v] = reader.multipliers[first + v];
      if constexpr (kFormat == Format::kInt4) offsets_[v] = -to_floats(as<Ints>(reader.offsets[first + v]));
    }
  }

  // Adds to kRows rows of `totals`.
  template <int kRows>
  BUDWOOD_INLINE void multiply(const ByteGroup* groups, float* totals) const {
    Words sums[kRows][kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = kByteCodeBits == 8 ? Words{} + groups[i / kVectors].start : Words{};
    }
#pragma GCC unroll 8
    for (int step = 0; step < 8; ++step) {
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        const Words x = Words{} + groups[row].codes[step];
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) sums[row][v] = add_quad_products(sums[row][v], codes_[v][step], x);
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      const ByteGroup group = groups[row];
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        float* at = totals + row * kWidth + v * kLanes;
        Floats total = fma(times_multiplier(sums[row][v], multipliers_[v]), splat(group.scale), load(at));
        if constexpr (kFormat == Format::kInt4) total = fma(offsets_[v], splat(group.sum), total);
        store(at, total);
      }
    }
  }

 private:
  Words codes_[kVectors][8];
  Words multipliers_[kVectors];
  Floats offsets_[kVectors];
};

// Walks along a byte tile, one block at a time.
class ByteTileReader {
 public:
  ByteTileReader(const float* tile, int64_t rows, int64_t blocks)
      : groups_(reinterpret_cast<const ByteGroup*>(tile)),
        rows_(rows),
        first_(groups_ + rows * blocks),
        last_(first_) {}

  // Must precede each block, the first included.
  BUDWOOD_INLINE void seek(int64_t block) {
    block_ = block;
    first_ = last_;
    while (last_->place / kMaxByteTileRows == block) ++last_;
  }

  // The block's group, if it has only one. Its codes are then used as they are decoded, and need no
  // registers.
  BUDWOOD_INLINE const ByteGroup* lone_group() const {
    return rows_ == 1 && first_ == last_ ? groups_ + block_ : nullptr;
  }

  // Adds the block's products with one panel to totals [rows][kWidth].
  template <Format kFormat>
  BUDWOOD_INLINE void multiply(const std::byte* weights, float* totals) const {
    // Eight chains cover the multiplier's latency. With int4's offsets, there are registers for six.
    constexpr int kRows = kFormat == Format::kInt4 ? 3 : 4;
    const ByteGroup* groups = groups_ + block_ * rows_;
#pragma GCC unroll 2
    for (int64_t v = 0; v < 2; v += kByteVectors, totals += kLanes) {
      const ByteBlock<kFormat, kByteVectors> block(weights, v);
      int64_t row = 0;
      for (; row + kRows <= rows_; row += kRows)
        block.template multiply<kRows>(groups + row, totals + row * kWidth);
      for (; row < rows_; ++row) block.template multiply<1>(groups + row, totals + row * kWidth);
      for (const ByteGroup* remainder = first_; remainder < last_; ++remainder) {
        block.template multiply<1>(remainder, totals + remainder->place % kMaxByteTileRows * kWidth);
      }
    }
  }

 private:
  const ByteGroup* groups_;
  int64_t rows_;
  int64_t block_ = 0;
  const ByteGroup* first_;  // of the block's remainders
  const ByteGroup* last_;
};

template <class Visitor>
BUDWOOD_INLINE void visit_byte_format(Format format, Visitor visitor) {
  if (format == Format::kInt4) return visitor(FormatTag<Format::kInt4>{});
  if constexpr (kByteCodeBits == 8) visitor(FormatTag<Format::kInt8>{});
}

// Asks for the lines that the epilogue will read and write in one row. They lie too far apart for the
// hardware.
BUDWOOD_INLINE void prefetch_output(const Epilogue& epilogue, int64_t row) {
  for (int64_t i = 0; i < kWidth; i += kCacheLine / 4) {
    const int64_t bytes = (row * epilogue.stride + epilogue.first_column + i) * 4;
    prefetch<kSecondLevel>(reinterpret_cast<uintptr_t>(epilogue.out) + bytes);
    if (epilogue.residual != nullptr)
      prefetch<kSecondLevel>(reinterpret_cast<uintptr_t>(epilogue.residual) + bytes);
  }
}

// Prefetches from `ahead`, `prefetch_stride` bytes further for each cache line that it reads.
template <Format kFormat>
void byte_microkernel(const float* tile, int64_t rows, const Panel& panel, uintptr_t ahead,
                      int64_t prefetch_stride, const Epilogue& epilogue, int64_t first_row, float* totals) {
  constexpr int64_t kBlockBytes = block_bytes(kFormat) * kWidth;
  for (int64_t i = 0; i < rows * kWidth; i += kLanes) store(totals + i, Floats{});
  ByteTileReader reader(tile, rows, panel.blocks);
  const int64_t rows_per_block = ceil_div(rows, panel.blocks);
  for (int64_t block = 0; block < panel.blocks; ++block) {
    const int64_t last = rows - (panel.blocks - 1 - block) * rows_per_block;
    for (int64_t row = max<int64_t>(last - rows_per_block, 0); row < last; ++row)
      prefetch_output(epilogue, first_row + row);
#pragma GCC unroll 32
    for (int64_t line = 0; line * kCacheLine < kBlockBytes; ++line) prefetch(ahead + line * prefetch_stride);
    ahead += prefetch_stride * kBlockBytes / kCacheLine;
    reader.seek(block);
    reader.multiply<kFormat>(panel.data + block * kBlockBytes, totals);
  }
}

}  // namespace budwood::BUDWOOD_ISA
