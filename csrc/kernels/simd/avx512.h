// AVX-512 (F, BW, DQ, VL), compiled plain, with VNNI, and with BF16 too. portable.h says what each function
// means.
#pragma once

// GCC 12 warns of the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define BUDWOOD_VECTOR_BYTES 64
#define BUDWOOD_MASKED_MEMORY
#include "kernels/simd/types.h"

namespace budwood::BUDWOOD_ISA {

inline constexpr int kTileRows = 12;  // 24 sums leave 8 of 32 registers for weights and their decoding

BUDWOOD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
BUDWOOD_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
BUDWOOD_INLINE bool any(Ints mask) { return _mm512_movepi32_mask(as<__m512i>(mask)) != 0; }

BUDWOOD_INLINE Floats add_products(Floats sums, Floats a, Floats b) { return fma(a, b, sums); }
BUDWOOD_INLINE Words add_pair_products(Words sums, Pairs a, Pairs b) {
#if defined(__AVX512VNNI__)
  // With the intrinsic, GCC copies every sum to another register and back.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
  sums += as<Words>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
  asm("" : "+v"(sums));  // or GCC regroups the additions, and spills the products that wait for them
#endif
  return sums;
}

#if defined(__AVX512BF16__)
#define BUDWOOD_BF16_DOT
// Adds to each lane the dot product of its two pairs of bf16.
BUDWOOD_INLINE Floats add_bf16_products(Floats sums, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#endif

inline constexpr int kByteVectors = 2;
inline constexpr uint32_t kInt8CodeOffset = 128;

#if defined(__AVX512VNNI__)
inline constexpr int kByteCodeBits = 8;
BUDWOOD_INLINE Words add_quad_products(Words sums, Words codes, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
  return sums;
}
#else
inline constexpr int kByteCodeBits = 4;  // vpmaddubsw saturates on wider codes
BUDWOOD_INLINE Words add_quad_products(Words sums, Words codes, Words x) {
  asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(_mm512_maddubs_epi16(as<__m512i>(codes), as<__m512i>(x))));
  return sums;
}
#endif

// The unpacking instructions work within 16 bytes, so the halves are first spread over those.
BUDWOOD_INLINE Words interleave_bytes(Words a, Words b, int64_t half) {
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
  const __m512i x = _mm512_permutexvar_epi64(order, as<__m512i>(a));
  const __m512i y = _mm512_permutexvar_epi64(order, as<__m512i>(b));
  return as<Words>(half == 0 ? _mm512_unpacklo_epi8(x, y) : _mm512_unpackhi_epi8(x, y));
}

BUDWOOD_INLINE Bytes low_bytes(Words x) { return as<Bytes>(_mm512_cvtepi32_epi8(as<__m512i>(x))); }

BUDWOOD_INLINE Words high_halves(Words x) { return x & 0xffff0000; }

BUDWOOD_INLINE Pairs load_int8_pairs(const void* source) {
  return as<Pairs>(_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i*>(source))));
}
BUDWOOD_INLINE Words load_uint8(const void* source) {
  return as<Words>(_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}
BUDWOOD_INLINE Words load_uint16(const void* source) {
  return as<Words>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(source))));
}
BUDWOOD_INLINE Floats load_f16(const void* source) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(source)));
}
BUDWOOD_INLINE Halves to_f16(Floats x) { return as<Halves>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

BUDWOOD_INLINE Floats load_first(const float* source, int64_t count) {
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), source);
}
BUDWOOD_INLINE void store_first(float* target, Floats v, int64_t count) {
  _mm512_mask_storeu_ps(target, static_cast<__mmask16>((1U << count) - 1), v);
}

}  // namespace budwood::BUDWOOD_ISA
