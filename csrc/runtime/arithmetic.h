#pragma once

#include <cstdint>

namespace budwood {

// Always inlined, so that the units built for one instruction set leave no copy for others to link to.
[[gnu::always_inline]] constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
[[gnu::always_inline]] constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The index-th word of the random stream `key`: SplitMix64's output function, applied to both.
constexpr uint64_t random_word(uint64_t key, uint64_t index) {
  const auto mix = [](uint64_t z) {
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  };
  return mix(mix(key) + (index + 1) * 0x9e3779b97f4a7c15);
}

}  // namespace budwood
