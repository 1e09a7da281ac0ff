// AVX2 with FMA and F16C. portable.h says what each function means.
#pragma once

#include <immintrin.h>

#define BUDWOOD_VECTOR_BYTES 32
#include "kernels/simd/types.h"

namespace budwood::avx2 {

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
BUDWOOD_INLINE Words add_pair_products(Words sums, Pairs a, Pairs b) {
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b))));
  return sums;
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

}  // namespace budwood::avx2
