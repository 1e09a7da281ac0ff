// How the operands of a matrix product lie in memory.
//
// The weights are cut into *panels* of W outputs, two vectors wide, with one output in each lane, so a
// product needs no horizontal sum. The activations are cut into *tiles* of as many rows as fill the
// registers. Along the depth, both are sequences of *blocks* of 16 *steps*, padded with zeros. A step
// multiplies one 4-byte word of each row by two vectors: a word is a float, or a pair of int16 for the
// integer formats.
//
//   tile    [block][row][16 words]
//   f32     [block][16][W], and f16 likewise
//   bf16    [block][16][W/2] words: output j in the low half, output j + W/2 in the high half
//   int16   [block][16][W][2]                                   scratch only: what the next two decode to
//   bytes   [block][16][W][2] int8                              the KV cache only, which has its own scales
//   int8    [block]{W multipliers m; [16][W][2] codes q}        weight = q * m
//   int4    [block]{W pairs (m, z); [4][W][2] x 4 nibbles q}    weight = q * m - (z * m >> 4)
//   scaled   [block]{W f16 scales s; W zeros z, if any; planes} weight = s * (q - z), or s * kTableLevels[q]
//
// The scaled formats keep the codes of GGUF's types, and multiply floats. A *plane* holds some bits of each
// of a block's 16 codes q, in order, as [words][W]; a plane of one bit has 16-bit words.
//
// The integer formats have one float scale per output, and their activations one per row. Those scales hold
// the 2-norms of the integers under kWeightNorm and kActivationNorm, so by Cauchy-Schwarz a whole dot product
// fits an int32. It is therefore exact, in any order and at any depth.
//
// A product is a pair: the Format in which weights are stored, and the TileFormat in which activations are
// prepared for them. Under Compute::kFast, bf16 weights may meet bf16 activations, two steps at a time, and
// integer weights 8-bit ones:
//
//   bf16 tile    [block][row][16] bf16
//   byte tile    [block][row] ByteGroup; then the remainders, in order of place; then a place of UINT32_MAX
//
// A few channels are far larger than the rest, and coarsen their block's scale. Such a block gets a second
// group, its *remainder*, which holds what the first rounded away. That depends on the row alone.
#pragma once

#include <cstddef>
#include <cstdint>

namespace budwood {

// clang-format off
enum class Format : uint8_t {
  kF32, kBF16, kF16,
  kScaled2, kScaled3, kScaled4, kScaled5, kScaled6, kScaled8, kTable4,
  kInt8, kInt4, kInt16, kBytes, kBF16Pairs,
};
// clang-format on

enum class TileFormat : uint8_t { kF32, kBF16, kInt16, kInt8 };

// Whether a product may round its activations further, where that is faster.
enum class Compute : uint8_t { kPrecise, kFast };

inline constexpr int kBlockSteps = 16;
inline constexpr int kMaxTileRows = 12;
inline constexpr int kMaxPanelWidth = 32;

// A product that is bound by memory takes several panels at once: of one row, or of a short byte tile.
inline constexpr int kMaxStreams = 8;
inline constexpr int kMaxStreamedRows = 16;

inline constexpr float kActivationNorm = 32'600;  // also leaves room to split one into two int8
inline constexpr float kWeightNorm = 65'000;

[[gnu::always_inline]] constexpr bool is_quantized(Format format) {
  return format >= Format::kInt8 && format <= Format::kBytes;
}

[[gnu::always_inline]] constexpr int64_t block_depth(Format format) {
  return is_quantized(format) ? 2 * kBlockSteps : kBlockSteps;
}

[[gnu::always_inline]] constexpr bool is_scaled(Format format) {
  return format >= Format::kScaled2 && format <= Format::kTable4;
}

struct ScaledLayout {
  int header_bytes;  // 3 with a zero; without one, z is the middle code
  int low_bits;      // of the first plane
  int high_bits;     // of the second, if any
};

[[gnu::always_inline]] constexpr ScaledLayout scaled_layout(Format format) {
  constexpr ScaledLayout kLayouts[] = {{3, 2, 0}, {2, 2, 1}, {2, 4, 0}, {3, 4, 1},
                                       {2, 4, 2}, {2, 8, 0}, {2, 4, 0}};
  return kLayouts[static_cast<int>(format) - static_cast<int>(Format::kScaled2)];
}

inline constexpr float kZeroUnits = 8;  // of a scaled format's zero, in one step of its grid
// Those of GGUF's IQ4 types.
inline constexpr float kTableLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                           1,    13,   25,  38,  53,  69,  89,  113};

// The bytes that one output takes in one block.
[[gnu::always_inline]] constexpr int64_t block_bytes(Format format) {
  constexpr int64_t kBytes[] = {64, 32, 32, 7, 8, 10, 13, 14, 18, 10, 33, 18, 64, 32, 32};
  return kBytes[static_cast<int>(format)];
}

// The steps in a block. Read as pairs, a block of bf16 takes half as many.
[[gnu::always_inline]] constexpr int64_t block_steps(Format format) {
  return format == Format::kBF16Pairs ? kBlockSteps / 2 : kBlockSteps;
}

// The 32 activations of one block of one row.
struct ByteGroup {
  uint32_t codes[8];  // int8; each eight in the order 0 4 1 5 2 6 3 7, in which int4's nibbles come apart
  uint32_t start;     // of the integer sum
  float scale;
  float sum;       // of the activations, as rounded
  uint32_t place;  // of a remainder: block * kMaxByteTileRows + row
};

inline constexpr int64_t kMaxByteTileRows = 64;  // decoding a block costs what two or three rows do

// The room that one row takes in a tile. Fewer than half of its blocks have a remainder.
[[gnu::always_inline]] constexpr int64_t row_words(TileFormat format, int64_t blocks) {
  if (format == TileFormat::kInt8) return (blocks + blocks / 2 + 2) * int64_t{sizeof(ByteGroup) / 4};
  return blocks * block_steps(format == TileFormat::kBF16 ? Format::kBF16Pairs : Format::kF32);
}

// Where word `step` of a row lies in a tile of `rows` rows.
[[gnu::always_inline]] constexpr int64_t tile_index(int64_t rows, int64_t row, int64_t step) {
  return ((step >> 4) * rows + row) * kBlockSteps + (step & 15);
}

// A KV page holds, for each layer and head, its keys and then its values, both as panels:
//   keys    [32 tokens / W][head_dim][W]     the outputs are tokens
//   values  [head_dim / W][32 tokens][W]     the outputs are features
// with head_dim padded to a multiple of 32. As bytes, they pair up consecutive steps, and are followed by a
// float scale for each key and then for each value. Such keys are stored after a Hadamard rotation, which
// spreads their few large channels.
inline constexpr int64_t kPageTokens = 32;

[[gnu::always_inline]] constexpr int64_t head_page_bytes(Format format, int64_t padded_dim) {
  return 2 * kPageTokens *
         (padded_dim * block_bytes(format) / block_depth(format) + (format == Format::kBytes ? 4 : 0));
}

// Online softmax: each partition of this many keys yields its own maximum, sum and output; they merge in
// order.
inline constexpr int64_t kAttentionPartition = 256;
inline constexpr int64_t kMaxHeadDim = 512;

}  // namespace budwood
