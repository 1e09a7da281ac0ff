// Readers for the scaled formats of layout.h, which give floats. Only GEMV and decoding use them: several
// rows share the cost of decoding a panel to f32 first.
#pragma once

#include "kernels/layout.h"
#include "kernels/loops/formats.h"
#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

// One step of a plane that holds kBits of each code. Higher bits of the result are arbitrary.
template <int kBits>
BUDWOOD_INLINE Words read_plane(const std::byte* plane, int64_t quad, int64_t part, int64_t vector) {
  const int64_t step = 4 * quad + part;
  const int64_t lane = vector * kLanes;
  if constexpr (kBits == 1) return load_uint16(plane + lane * 2) >> static_cast<int>(step);
  constexpr int64_t kPerWord = 32 / kBits;
  return load<Words>(plane + (step / kPerWord * kWidth + lane) * 4) >>
         static_cast<int>(step % kPerWord * kBits);
}

// kTableLevels at the low four bits of each lane.
BUDWOOD_INLINE Floats look_up_level(Words codes) {
#if BUDWOOD_VECTOR_BYTES == 64 && !defined(__clang__)
  return __builtin_shuffle(load(kTableLevels), codes);
#elif BUDWOOD_VECTOR_BYTES == 32 && !defined(__clang__)
  return __builtin_shuffle(load(kTableLevels), load(kTableLevels + kLanes), codes);
#else
  Floats levels{};
  for (int i = 0; i < kLanes; ++i) levels[i] = kTableLevels[codes[i] & 15];
  return levels;
#endif
}

template <Format kFormat>
  requires(is_scaled(kFormat))
struct BlockReader<kFormat> {
  static constexpr ScaledLayout kLayout = scaled_layout(kFormat);

  const std::byte* planes;
  Floats scales[2];
  Floats offsets[2];

  BUDWOOD_INLINE explicit BlockReader(const std::byte* block)
      : planes(block + kLayout.header_bytes * kWidth) {
    for (int64_t vector = 0; vector < 2; ++vector) {
      scales[vector] = load_f16(block + vector * kLanes * 2);
      Floats zero = splat(1 << (kLayout.low_bits + kLayout.high_bits - 1));
      if constexpr (kLayout.header_bytes == 3) {
        zero = to_floats(as<Ints>(load_uint8(block + 2 * kWidth + vector * kLanes))) * (1 / kZeroUnits);
      }
      offsets[vector] = -zero * scales[vector];
    }
  }

  BUDWOOD_INLINE Floats read(int64_t quad, int64_t part, int64_t vector) const {
    Words codes = read_plane<kLayout.low_bits>(planes, quad, part, vector);
    if constexpr (kFormat == Format::kTable4) return look_up_level(codes) * scales[vector];
    codes &= (1U << kLayout.low_bits) - 1;
    if constexpr (kLayout.high_bits > 0) {
      const Words high =
          read_plane<kLayout.high_bits>(planes + 2 * kLayout.low_bits * kWidth, quad, part, vector);
      codes |= high << kLayout.low_bits & ((1U << kLayout.high_bits) - 1) << kLayout.low_bits;
    }
    return fma(to_floats(as<Ints>(codes)), scales[vector], offsets[vector]);
  }
};

// visit_format, for the scaled formats too.
template <class Visitor>
BUDWOOD_INLINE auto visit_any_format(Format format, Visitor visitor) {
  // clang-format off
  switch (format) {
    case Format::kScaled2: return visitor(FormatTag<Format::kScaled2>{});
    case Format::kScaled3: return visitor(FormatTag<Format::kScaled3>{});
    case Format::kScaled4: return visitor(FormatTag<Format::kScaled4>{});
    case Format::kScaled5: return visitor(FormatTag<Format::kScaled5>{});
    case Format::kScaled6: return visitor(FormatTag<Format::kScaled6>{});
    case Format::kScaled8: return visitor(FormatTag<Format::kScaled8>{});
    case Format::kTable4: return visitor(FormatTag<Format::kTable4>{});
    default: return visit_format(format, visitor);
  }
  // clang-format on
}

}  // namespace budwood::BUDWOOD_ISA
