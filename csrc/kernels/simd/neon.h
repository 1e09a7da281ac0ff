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

inline constexpr int kByteVectors = 2;
inline constexpr uint32_t kInt8CodeOffset = 0;

#if defined(__ARM_FEATURE_DOTPROD)
inline constexpr int kByteCodeBits = 8;
BUDWOOD_INLINE Words add_quad_products(Words sums, Words codes, Words x) {
  return as<Words>(vdotq_s32(as<int32x4_t>(sums), as<int8x16_t>(codes), as<int8x16_t>(x)));
}
#else
inline constexpr int kByteCodeBits = 4;
BUDWOOD_INLINE Words add_quad_products(Words sums, Words codes, Words x) {
  const auto a = as<int8x16_t>(codes);
  const auto b = as<int8x16_t>(x);
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return as<Words>(as<Pairs>(sums) + as<Pairs>(pairs));
}
#endif

BUDWOOD_INLINE Words interleave_bytes(Words a, Words b, int64_t half) {
  const auto x = as<uint8x16_t>(a);
  const auto y = as<uint8x16_t>(b);
  return as<Words>(half == 0 ? vzip1q_u8(x, y) : vzip2q_u8(x, y));
}

BUDWOOD_INLINE Bytes low_bytes(Words x) { return __builtin_convertvector(x, Bytes); }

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
