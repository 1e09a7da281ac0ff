// AVX2 with FMA and F16C, compiled with AVX-VNNI and without. portable.h says what each function means.
#pragma once

#include <immintrin.h>

#define BUDWOOD_VECTOR_BYTES 32
#include "kernels/simd/types.h"

namespace budwood::BUDWOOD_ISA {

inline constexpr int kTileRows = 6;  // 12 sums, 2 weights, an activation and a temporary fill 16 registers

// The same as simd.h's, which GCC turns into a comparison and a blend when one side is a constant.
BUDWOOD_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(b, a); }
BUDWOOD_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(b, a); }

BUDWOOD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
BUDWOOD_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
BUDWOOD_INLINE bool any(Ints mask) { return _mm256_movemask_ps(as<__m256>(mask)) != 0; }

// With intrinsics, GCC regroups the additions and passes the sums from register to register, until some
// spill.
BUDWOOD_INLINE Floats add_products(Floats sums, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}

inline constexpr int kByteVectors = 1;
inline constexpr uint32_t kInt8CodeOffset = 128;

#if defined(__AVXVNNI__)
// Without {vex}, the assembler would choose AVX-512's encoding.
BUDWOOD_INLINE Words add_pair_products(Words sums, Pairs a, Pairs b) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}

inline constexpr int kByteCodeBits = 8;
BUDWOOD_INLINE Words add_quad_products(Words sums, Words codes, Words x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(x));
  return sums;
}
#else
// A sum that is known to start here needs no addition. The only constants among sums have equal lanes.
BUDWOOD_INLINE bool is_known_zero(Words sums) { return __builtin_constant_p(sums[0]) && sums[0] == 0; }

BUDWOOD_INLINE Words add_pair_products(Words sums, Pairs a, Pairs b) {
  const auto products = as<Words>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
  if (is_known_zero(sums)) return products;
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}

// vpmaddubsw saturates on wider codes, and avoiding that takes as many instructions as int16 does.
inline constexpr int kByteCodeBits = 4;
BUDWOOD_INLINE Words add_quad_products(Words sums, Words codes, Words x) {
  const auto products = as<Words>(_mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(x)));
  if (is_known_zero(sums)) return products;
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}
#endif

BUDWOOD_INLINE Words interleave_bytes(Words a, Words b, int64_t half) {
  const __m256i x = _mm256_permute4x64_epi64(as<__m256i>(a), 0b11'01'10'00);
  const __m256i y = _mm256_permute4x64_epi64(as<__m256i>(b), 0b11'01'10'00);
  return as<Words>(half == 0 ? _mm256_unpacklo_epi8(x, y) : _mm256_unpackhi_epi8(x, y));
}

BUDWOOD_INLINE Bytes low_bytes(Words x) {
  const __m256i fours = _mm256_shuffle_epi8(as<__m256i>(x), _mm256_set1_epi32(0x0c080400));
  const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
  return as<Bytes>(_mm_cvtsi128_si64(both));
}

// The mask stays in memory: in a register, it pushes one of a tile's sums out.
BUDWOOD_INLINE Words high_halves(Words x) {
  static constexpr Words kMask = Words{} + 0xffff0000;
  Words masked;
  asm("vpand %2, %1, %0" : "=x"(masked) : "x"(x), "m"(kMask));
  return masked;
}

BUDWOOD_INLINE Pairs load_int8_pairs(const void* source) {
  return as<Pairs>(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}
BUDWOOD_INLINE Words load_uint8(const void* source) {
  return as<Words>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
}
BUDWOOD_INLINE Words load_uint16(const void* source) {
  return as<Words>(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}
BUDWOOD_INLINE Floats load_f16(const void* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)));
}
BUDWOOD_INLINE Halves to_f16(Floats x) { return as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace budwood::BUDWOOD_ISA
