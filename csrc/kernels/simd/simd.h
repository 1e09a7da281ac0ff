// The vector vocabulary of the loops: an instruction set's thin header, and what is built on it.
#pragma once

#include <utility>

#include BUDWOOD_SIMD

namespace budwood::BUDWOOD_ISA {

inline constexpr int64_t kWidth = 2 * kLanes;  // of a panel
inline constexpr float kInfinity = __builtin_inff();

#if defined(BUDWOOD_SPLITS_INT16)
inline constexpr bool kSplitsInt16 = true;
#else
inline constexpr bool kSplitsInt16 = false;
#endif

#if defined(BUDWOOD_BF16_DOT)
inline constexpr bool kHasBF16Dot = true;
#else
inline constexpr bool kHasBF16Dot = false;
#endif

inline constexpr int64_t kCacheLine = 64;

inline constexpr int kFirstLevel = 3;  // of the caches, as __builtin_prefetch numbers them
inline constexpr int kSecondLevel = 2;

// The address is a number, since it may lie past the end of everything.
template <int kLevel = kFirstLevel>
BUDWOOD_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLevel);
}

template <class T>
BUDWOOD_INLINE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
BUDWOOD_INLINE T max(T a, T b) {
  return b > a ? b : a;
}

// NaN passes through.
template <class T>
BUDWOOD_INLINE T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}

BUDWOOD_INLINE Floats splat(float value) { return value - Floats{}; }  // x - 0 is x, even for -0
BUDWOOD_INLINE Floats abs(Floats x) { return as<Floats>(as<Words>(x) & 0x7fffffff); }
BUDWOOD_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Adding this leaves the nearest integer in a float's low bits, for |x| < 2^22.
inline constexpr float kRoundingBias = 0x1.8p23F;
BUDWOOD_INLINE Floats round(Floats x) { return (x + kRoundingBias) - kRoundingBias; }
BUDWOOD_INLINE Words round_to_words(Floats x) {
  return as<Words>(x + kRoundingBias) - as<uint32_t>(kRoundingBias);
}

inline constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};

template <int... kLane>
BUDWOOD_INLINE Ints lane_indices(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
BUDWOOD_INLINE Ints lanes_from(int64_t first) {
  return lane_indices(kEachLane) + static_cast<int32_t>(first);
}

// Lane i of the result is lane kIndex[i] of a followed by b.
template <int... kIndex>
BUDWOOD_INLINE Floats shuffle(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Ints{kIndex...});
#endif
}

template <int kFrom, int... kLane>
BUDWOOD_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kFrom + kLane / 2 + kLane % 2 * kLanes)...>(a, b);
}

template <int kDistance, int... kLane>
BUDWOOD_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(x, x);
}

template <int kDistance = kLanes / 2, class Vector, class Combine>
BUDWOOD_INLINE auto fold_lanes(Vector x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const auto swapped = as<Vector>(swap_lanes<kDistance>(as<Floats>(x), kEachLane));
    return fold_lanes<kDistance / 2>(combine(x, swapped), combine);
  }
}

template <int kFirst, int... kLane>
BUDWOOD_INLINE Floats alternate_lanes(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kFirst + 2 * kLane)...>(a, b);
}

// Lane i of the result is the fold of vectors[i], which are used up. It takes a third of the instructions of
// folding each alone.
template <int kCount = kLanes, class Vector, class Combine>
BUDWOOD_INLINE Vector fold_each(Vector (&vectors)[kLanes], Combine combine) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kCount / 2; ++i) {
      const auto a = as<Floats>(vectors[2 * i]);
      const auto b = as<Floats>(vectors[2 * i + 1]);
      vectors[i] = combine(as<Vector>(alternate_lanes<0>(a, b, kEachLane)),
                           as<Vector>(alternate_lanes<1>(a, b, kEachLane)));
    }
    return fold_each<kCount / 2>(vectors, combine);
  }
}

BUDWOOD_INLINE float sum_lanes(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return a + b; });
}
BUDWOOD_INLINE float max_lanes(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return max(a, b); });
}

// log2(kLanes) perfect shuffles transpose a square.
BUDWOOD_INLINE void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats mixed[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], kEachLane);
      mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEachLane);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

#if !defined(BUDWOOD_MASKED_MEMORY)
// The first `count` lanes, from 0 to all; a load zeroes the rest.
BUDWOOD_INLINE Floats load_first(const float* source, int64_t count) {
  if (count == kLanes) return load(source);
  float lanes[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) lanes[i] = source[i];
  return load(lanes);
}
BUDWOOD_INLINE void store_first(float* target, Floats v, int64_t count) {
  if (count == kLanes) return store(target, v);
  for (int64_t i = 0; i < count; ++i) target[i] = v[i];
}
#endif

inline constexpr int64_t kStreamDistance = 2048;  // bytes

// One vector's place in an array. A tail goes through the same arithmetic as a whole vector.
template <bool kWhole>
struct Span {
  int64_t start;
  int64_t count;

  BUDWOOD_INLINE Floats read(const float* array) const {
    return kWhole ? load(array + start) : load_first(array + start, count);
  }
  BUDWOOD_INLINE void write(float* array, Floats v) const {
    kWhole ? store(array + start, v) : store_first(array + start, v, count);
  }
  // Asks for what lies further along. The CPU's own prefetcher starts afresh every 4 KiB.
  BUDWOOD_INLINE void fetch_ahead(const float* array) const {
    prefetch(reinterpret_cast<uintptr_t>(array) + start * sizeof(float) + kStreamDistance);
  }
  // Replaces the lanes past the array's end.
  BUDWOOD_INLINE Floats pad(Floats v, float filler) const {
    return kWhole ? v : (lanes_from(0) < static_cast<int32_t>(count) ? v : splat(filler));
  }
};

template <class Body>
BUDWOOD_INLINE void for_each_span(int64_t count, Body body) {
  int64_t start = 0;
  for (; start + kLanes <= count; start += kLanes) body(Span<true>{start, kLanes});
  if (start < count) body(Span<false>{start, count - start});
}

// Within 2 ulp. It is exactly 1 at 0, and exactly 0 below -87.
BUDWOOD_INLINE Floats exp(Floats x) {
  const Floats bounded = min(x, splat(89));
  const Floats biased = fma(bounded, splat(1.44269504F), splat(kRoundingBias));
  const Floats n = biased - kRoundingBias;
  const Floats r =
      fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), bounded));  // ln 2, in two parts
  // 2 e^r by Taylor's series, times 2^(n - 1): 2^n itself would overflow before the result does.
  Floats series = splat(2.0F / 5040);
  series = fma(series, r, splat(2.0F / 720));
  series = fma(series, r, splat(2.0F / 120));
  series = fma(series, r, splat(2.0F / 24));
  series = fma(series, r, splat(2.0F / 6));
  series = fma(series, r, splat(1));
  series = fma(series, r, splat(2));
  series = fma(series, r, splat(2));
  return x < -87.0F ? Floats{} : series * as<Floats>((as<Words>(biased) + 126) << 23);
}

}  // namespace budwood::BUDWOOD_ISA
