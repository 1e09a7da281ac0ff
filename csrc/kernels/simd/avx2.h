// AVX2 with FMA and F16C. portable.h says what each function means.
#pragma once

#include <immintrin.h>

#define BUDWOOD_VECTOR_BYTES 32
#include "kernels/simd/types.h"

namespace budwood::avx2 {

inline constexpr int kTileRows = 6;  // 12 sums, 2 weights, an activation and a temporary fill 16 registers

BUDWOOD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
BUDWOOD_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
BUDWOOD_INLINE bool any(Ints mask) { return _mm256_movemask_ps(as<__m256>(mask)) != 0; }

BUDWOOD_INLINE Words add_pair_products(Words sums, Pairs a, Pairs b) {
  sums += as<Words>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
  asm("" : "+x"(sums));  // or GCC regroups the additions, and spills the products that wait for them
  return sums;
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
