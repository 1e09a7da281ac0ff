// A reader for each panel format of layout.h. Made at a block's start, it decodes one step of one of the
// panel's two vectors. Steps are numbered 4 * quad + part; `part` is a constant once loops are unrolled.
#pragma once

#include "kernels/layout.h"
#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

template <Format kFormat>
struct BlockReader;

template <>
struct BlockReader<Format::kF32> {
  const std::byte* block;

  BUDWOOD_INLINE Floats read(int64_t quad, int64_t part, int64_t vector) const {
    return load(block + ((4 * quad + part) * kWidth + vector * kLanes) * 4);
  }
};

template <>
struct BlockReader<Format::kF16> {
  const std::byte* block;

  BUDWOOD_INLINE Floats read(int64_t quad, int64_t part, int64_t vector) const {
    return load_f16(block + ((4 * quad + part) * kWidth + vector * kLanes) * 2);
  }
};

template <>
struct BlockReader<Format::kBF16> {
  const std::byte* block;

  BUDWOOD_INLINE Floats read(int64_t quad, int64_t part, int64_t vector) const {
    const auto both = load<Words>(block + (4 * quad + part) * kWidth * 2);
    return as<Floats>(vector == 0 ? both << 16 : high_halves(both));
  }
};

// Each lane holds two consecutive bf16 of one output.
struct BF16Pairs {
  Words bits;
};

// A quad has only two parts.
template <>
struct BlockReader<Format::kBF16Pairs> {
  const std::byte* block;

  BUDWOOD_INLINE BF16Pairs read(int64_t quad, int64_t part, int64_t vector) const {
    const std::byte* steps = block + (4 * quad + 2 * part) * kWidth * 2;
    const auto even = load<Words>(steps);
    const auto odd = load<Words>(steps + kWidth * 2);
    return {vector == 0 ? (even & 0xffff) | odd << 16 : even >> 16 | high_halves(odd)};
  }
};

template <>
struct BlockReader<Format::kBytes> {
  const std::byte* block;

  BUDWOOD_INLINE Pairs read(int64_t quad, int64_t part, int64_t vector) const {
    return load_int8_pairs(block + ((4 * quad + part) * kWidth + vector * kLanes) * 2);
  }
};

template <>
struct BlockReader<Format::kInt16> {
  const std::byte* block;

  BUDWOOD_INLINE Pairs read(int64_t quad, int64_t part, int64_t vector) const {
    return load<Pairs>(block + ((4 * quad + part) * kWidth + vector * kLanes) * 4);
  }
};

// The same 16-bit value in both halves of each lane.
BUDWOOD_INLINE Pairs doubled(Words x) { return as<Pairs>(x | x << 16); }

template <>
struct BlockReader<Format::kInt8> {
  const std::byte* codes;
  Words multipliers[2];

  BUDWOOD_INLINE explicit BlockReader(const std::byte* block)
      : codes(block + kWidth), multipliers{load_uint8(block), load_uint8(block + kLanes)} {}

  BUDWOOD_INLINE Pairs read(int64_t quad, int64_t part, int64_t vector) const {
    const Pairs unscaled = load_int8_pairs(codes + ((4 * quad + part) * kWidth + vector * kLanes) * 2);
    return unscaled * doubled(multipliers[vector]);
  }
};

template <>
struct BlockReader<Format::kInt4> {
  const std::byte* codes;
  Words multipliers[2];
  Words offsets[2];

  BUDWOOD_INLINE explicit BlockReader(const std::byte* block) : codes(block + 2 * kWidth) {
    for (int64_t vector = 0; vector < 2; ++vector) {
      const Words header = load_uint16(block + vector * kLanes * 2);
      multipliers[vector] = header & 0xff;
      offsets[vector] = as<Words>(as<Pairs>(header >> 8) * as<Pairs>(multipliers[vector])) >> 4;
    }
  }

  BUDWOOD_INLINE Pairs nibbles(int64_t quad, int64_t vector) const {
    return load<Pairs>(codes + (quad * kWidth + vector * kLanes) * 4);
  }
  BUDWOOD_INLINE Pairs read(int64_t quad, int64_t part, int64_t vector) const {
    const Pairs unscaled = nibbles(quad, vector) >> static_cast<int>(4 * part) & 15;
    return unscaled * doubled(multipliers[vector]) - doubled(offsets[vector]);
  }
};

// The codes of depths 0 4 1 5 (half 0) or 2 6 3 7 (half 1) of a quad: the order in which nibbles come apart.
template <Format kFormat>
BUDWOOD_INLINE Words byte_codes(const BlockReader<kFormat>& reader, int64_t quad, int64_t half,
                                int64_t vector) {
  if constexpr (kFormat == Format::kInt4) {
    return as<Words>(reader.nibbles(quad, vector)) >> static_cast<int>(4 * half) & 0x0f0f0f0f;
  } else {
    const std::byte* step = reader.codes + (4 * quad + half) * kWidth * 2;
    return interleave_bytes(load<Words>(step), load<Words>(step + 2 * kWidth * 2), vector);
  }
}

template <Format kValue>
struct FormatTag {
  static constexpr Format kFormat = kValue;
};

template <class Visitor>
BUDWOOD_INLINE auto visit_format(Format format, Visitor visitor) {
  // clang-format off
  switch (format) {
    case Format::kBF16: return visitor(FormatTag<Format::kBF16>{});
    case Format::kF16: return visitor(FormatTag<Format::kF16>{});
    case Format::kInt8: return visitor(FormatTag<Format::kInt8>{});
    case Format::kInt4: return visitor(FormatTag<Format::kInt4>{});
    case Format::kInt16: return visitor(FormatTag<Format::kInt16>{});
    default: return visitor(FormatTag<Format::kF32>{});
  }
  // clang-format on
}

}  // namespace budwood::BUDWOOD_ISA
