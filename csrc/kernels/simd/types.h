// Vector types of BUDWOOD_VECTOR_BYTES. The compiler supplies their operators; each instruction set's header
// adds only what has no operator.
#pragma once

#include <cstdint>

#define BUDWOOD_INLINE [[gnu::always_inline]] inline

namespace budwood::BUDWOOD_ISA {

inline constexpr int64_t kLanes = BUDWOOD_VECTOR_BYTES / 4;

using Floats = float __attribute__((vector_size(BUDWOOD_VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(BUDWOOD_VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(BUDWOOD_VECTOR_BYTES)));
using Pairs = uint16_t __attribute__((vector_size(BUDWOOD_VECTOR_BYTES)));  // two to a lane

// One narrower element for each lane.
using Halves = uint16_t __attribute__((vector_size(BUDWOOD_VECTOR_BYTES / 2)));
using Bytes = uint8_t __attribute__((vector_size(BUDWOOD_VECTOR_BYTES / 4)));

template <class To, class From>
BUDWOOD_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

// No load or store assumes alignment.
template <class Vector = Floats>
BUDWOOD_INLINE Vector load(const void* source) {
  Vector v;
  __builtin_memcpy(&v, source, sizeof v);
  return v;
}

template <class Vector>
BUDWOOD_INLINE void store(void* target, Vector v) {
  __builtin_memcpy(target, &v, sizeof v);
}

}  // namespace budwood::BUDWOOD_ISA
