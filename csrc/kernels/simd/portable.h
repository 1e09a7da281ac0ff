// Any CPU: four lanes, in whatever instructions the compiler's baseline has. Also the reference for what each
// function of an instruction set's header means.
#pragma once

#define BUDWOOD_VECTOR_BYTES 16
#include "kernels/simd/types.h"
#include "runtime/minifloat.h"  // safe to share: this unit is built for the baseline

namespace budwood::portable {

inline constexpr int kTileRows = 4;  // 8 sums, 2 weights and the temporaries fit 16 registers

// a * b + c. Two roundings here; one where the CPU has the instruction.
BUDWOOD_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

BUDWOOD_INLINE Floats sqrt(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

BUDWOOD_INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

// The same as fma, for sums that must stay in their registers.
BUDWOOD_INLINE Floats add_products(Floats sums, Floats a, Floats b) { return fma(a, b, sums); }

// Adds to each lane the dot product of its two pairs of int16.
BUDWOOD_INLINE Words add_pair_products(Words sums, Pairs a, Pairs b) {
#if defined(__SSE2__)
  using Shorts = int16_t __attribute__((vector_size(16)));
  return sums + as<Words>(__builtin_ia32_pmaddwd128(as<Shorts>(a), as<Shorts>(b)));
#else
  const auto first = [](Pairs p) { return as<Ints>(as<Words>(p) << 16) >> 16; };
  const auto second = [](Pairs p) { return as<Ints>(p) >> 16; };
  return sums + as<Words>(first(a) * first(b)) + as<Words>(second(a) * second(b));
#endif
}

// The widest weight codes for which byte products beat those of int16: 8, 4, or 0 for none.
inline constexpr int kByteCodeBits = 0;
inline constexpr int kByteVectors = 1;          // how many vectors of a block's codes the registers hold
inline constexpr uint32_t kInt8CodeOffset = 0;  // 128 where the instruction takes its codes unsigned

// Adds to each lane the dot product of its four codes and four int8. Where kByteCodeBits is 4, a lane holds
// two int16 sums of two products each.
BUDWOOD_INLINE Words add_quad_products(Words sums, Words codes, Words x) {
  for (int shift = 0; shift < 32; shift += 8) {
    sums += as<Words>((as<Ints>(codes << shift) >> 24) * (as<Ints>(x << shift) >> 24));
  }
  return sums;
}

// The bytes of half `half` of a and b, alternately.
BUDWOOD_INLINE Words interleave_bytes(Words a, Words b, int64_t half) {
  using Octets = uint8_t __attribute__((vector_size(16)));
  Octets mixed{};
  for (int i = 0; i < 16; ++i) mixed[i] = as<Octets>(i % 2 == 0 ? a : b)[8 * half + i / 2];
  return as<Words>(mixed);
}

BUDWOOD_INLINE Bytes low_bytes(Words x) { return __builtin_convertvector(x, Bytes); }

BUDWOOD_INLINE Words high_halves(Words x) { return x & 0xffff0000; }

// Two int8 for each lane, sign-extended.
BUDWOOD_INLINE Pairs load_int8_pairs(const void* source) {
  using Codes = int8_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load<Codes>(source), Pairs);
}

// One unsigned integer for each lane, zero-extended.
BUDWOOD_INLINE Words load_uint8(const void* source) {
  return __builtin_convertvector(load<Bytes>(source), Words);
}
BUDWOOD_INLINE Words load_uint16(const void* source) {
  return __builtin_convertvector(load<Halves>(source), Words);
}

BUDWOOD_INLINE Floats load_f16(const void* source) {
  const Words bits = load_uint16(source);
  const Words magnitude = (bits & 0x7fff) << 13;
  const Words normal = magnitude + ((magnitude >= 0x0f800000) ? Words{} + 0x70000000 : Words{} + 0x38000000);
  const Floats subnormal = __builtin_convertvector(as<Ints>(bits & 0x3ff), Floats) * 0x1p-24F;
  return as<Floats>((magnitude < 0x00800000 ? as<Words>(subnormal) : normal) | (bits & 0x8000) << 16);
}

BUDWOOD_INLINE Halves to_f16(Floats x) {
  Halves halves{};
  for (int i = 0; i < kLanes; ++i) halves[i] = Float16::from(x[i]).bits;
  return halves;
}

}  // namespace budwood::portable
