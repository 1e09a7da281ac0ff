// Passes over the vocabulary that need no sorting.
#pragma once

#include "kernels/loops/vectors.h"
#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

inline int64_t find_first(const float* x, int64_t count, float floor) {
  int64_t i = 0;
  while (i + kLanes <= count && !any(load(x + i) >= floor)) i += kLanes;
  while (i < count && !(x[i] >= floor)) ++i;
  return i;
}

inline float weigh(const float* x, int64_t count, float floor, bool by_count) {
  return sum_spans(count, [=](auto span) {
    const Floats v = span.read(x);
    return v >= floor ? (by_count ? splat(1) : v) : Floats{};
  });
}

// Two rounds of MurmurHash3's finaliser, each keyed by half of the key.
BUDWOOD_INLINE Words hash_tokens(Words tokens, uint64_t key) {
  const auto mix = [](Words h) {
    h = (h ^ h >> 16) * 0x85ebca6b;
    h = (h ^ h >> 13) * 0xc2b2ae35;
    return h ^ h >> 16;
  };
  return mix(mix(tokens ^ static_cast<uint32_t>(key)) + static_cast<uint32_t>(key >> 32));
}

// Gumbel-max as a race: token t arrives at -log(1 - u) / weight, and the first wins. Since -log(1 - u) >= u,
// a comparison rules out nearly every token without taking a logarithm. `floor` must be above zero.
inline int64_t draw(const float* weights, int64_t count, float floor, uint64_t key) {
  int64_t winner = -1;
  double earliest = 1e300;
  for_each_span(count, [&](auto span) {
    const Floats weight = span.read(weights);
    if (!any(weight >= floor)) return;
    const auto noise = as<Ints>(hash_tokens(as<Words>(lanes_from(span.start)), key) >> 1);
    const auto bound = static_cast<float>(min(earliest * 0x1.01p31, 1e38));
    const Ints contender = (weight >= floor) & (to_floats(noise) <= weight * bound + 1);
    if (!any(contender)) return;
    for (int64_t lane = 0; lane < span.count; ++lane) {
      if (contender[lane] == 0) continue;
      const double arrival = -__builtin_log1p((noise[lane] + 0.5) * -0x1p-31) / weight[lane];
      if (arrival < earliest) {
        earliest = arrival;
        winner = span.start + lane;
      }
    }
  });
  return winner;
}

}  // namespace budwood::BUDWOOD_ISA
