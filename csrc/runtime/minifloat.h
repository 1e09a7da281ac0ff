// Floats of 16 and 8 bits, one at a time. Rounding is to nearest, ties to even.
#pragma once

#include <bit>
#include <cstdint>

namespace budwood {

struct BFloat16 {
  uint16_t bits;

  static BFloat16 from(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    if (value != value) return {0x7fc0};
    return {static_cast<uint16_t>((word + 0x7fff + ((word >> 16) & 1)) >> 16)};
  }
  float value() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Which codes are not finite numbers.
enum class Specials : uint8_t {
  kIeee,         // the top exponent: infinity and NaNs
  kTopIsNan,     // only the highest code; no infinity ("fn")
  kMinusZeroNan  // only the code of -0; no infinity ("fnuz")
};

template <class Bits, int kMantissa, int kBias, Specials kSpecials>
struct Minifloat {
  Bits bits;

  static Minifloat from(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffff;
    uint32_t code = 0;
    if (magnitude < kRebias + (1U << 23)) {
      // Subnormal: adding a float whose last place is our smallest step makes the hardware round.
      const uint32_t anchor = kRebias + ((kDropped + 1U) << 23);
      code = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + std::bit_cast<float>(anchor)) - anchor;
    } else {
      code = (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1)) >> kDropped;
    }
    if (code > kLargest) code = kSpecials == Specials::kIeee && value == value ? kLargest + 1 : kNan;
    const bool negative = word != magnitude && (code != 0 || kSpecials != Specials::kMinusZeroNan);
    return {static_cast<Bits>(code | (negative ? kSign : 0))};
  }

  float value() const {
    const uint32_t code = bits & (kSign - 1);
    float magnitude = 0;
    if (code > kLargest || bits == kNan) {
      const bool infinite = kSpecials == Specials::kIeee && code == kLargest + 1;
      magnitude = std::bit_cast<float>(infinite ? 0x7f800000U : 0x7fc00000U);
    } else if (code >> kMantissa == 0) {
      magnitude = static_cast<float>(code) * std::bit_cast<float>(kRebias - ((kMantissa - 1U) << 23));
    } else {
      magnitude = std::bit_cast<float>((code << kDropped) + kRebias);
    }
    return (bits & kSign) != 0 ? -magnitude : magnitude;
  }

  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = (127U - kBias) << 23;
  static constexpr uint32_t kSign = 1U << (8 * sizeof(Bits) - 1);
  static constexpr uint32_t kNan = kSpecials == Specials::kMinusZeroNan ? kSign : kSign - 1;
  static constexpr uint32_t kLargest =
      kSpecials == Specials::kIeee ? kSign - (1U << kMantissa) - 1 : kNan - 1;
};

using Float16 = Minifloat<uint16_t, 10, 15, Specials::kIeee>;
using Float8E4M3 = Minifloat<uint8_t, 3, 7, Specials::kTopIsNan>;
using Float8E5M2 = Minifloat<uint8_t, 2, 15, Specials::kIeee>;
using Float8E4M3Fnuz = Minifloat<uint8_t, 3, 8, Specials::kMinusZeroNan>;
using Float8E5M2Fnuz = Minifloat<uint8_t, 2, 16, Specials::kMinusZeroNan>;

// A bare power of two. Halfway cases round up, as in PyTorch.
struct Float8E8M0 {
  uint8_t bits;

  static Float8E8M0 from(float value) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
    if (magnitude <= 0x400000) return {0};
    return {static_cast<uint8_t>(magnitude >= 0x7f800000 ? 0xff : (magnitude + 0x400000) >> 23)};
  }
  float value() const {
    return std::bit_cast<float>(bits == 0 ? 0x400000U : bits == 0xff ? 0x7fc00000U : uint32_t{bits} << 23);
  }
};

}  // namespace budwood
