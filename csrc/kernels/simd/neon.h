// NEON, as every 64-bit Arm CPU has it. portable.h says what each function means.
#pragma once

#include <arm_neon.h>

#define BUDWOOD_VECTOR_BYTES 16
#include "kernels/simd/types.h"

namespace budwood::BUDWOOD_ISA {

inline constexpr int kTileRows = 8;  // 16 sums cover four FMA pipes of latency 4

BUDWOOD_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
BUDWOOD_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
BUDWOOD_INLINE bool any(Ints mask) { return vmaxvq_u32(as<uint32x4_t>(mask)) != 0; }

BUDWOOD_INLINE Floats add_products(Floats sums, Floats a, Floats b) { return fma(a, b, sums); }
BUDWOOD_INLINE Words add_pair_products(Words sums, Pairs a, Pairs b) {
  const auto x = as<int16x8_t>(a);
  const auto y = as<int16x8_t>(b);
  return sums + as<Words>(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

BUDWOOD_INLINE Words high_halves(Words x) { return x & 0xffff0000; }

BUDWOOD_INLINE Pairs load_int8_pairs(const void* source) {
  return as<Pairs>(vmovl_s8(load<int8x8_t>(source)));
}
BUDWOOD_INLINE Words load_uint8(const void* source) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(source)))));
}
BUDWOOD_INLINE Words load_uint16(const void* source) { return vmovl_u16(load<uint16x4_t>(source)); }
BUDWOOD_INLINE Floats load_f16(const void* source) { return vcvt_f32_f16(load<float16x4_t>(source)); }
BUDWOOD_INLINE Halves to_f16(Floats x) { return as<Halves>(vcvt_f16_f32(x)); }

}  // namespace budwood::BUDWOOD_ISA
