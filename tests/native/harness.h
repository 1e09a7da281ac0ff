// Tests of the core without Python, so that they can be cross-compiled and run under ThreadSanitizer.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "ops/tensor/create.h"
#include "runtime/error.h"
#include "tensor/tensor.h"

namespace budwood::testing {

inline std::vector<std::pair<const char*, void (*)()>> all_tests;

inline bool list_test(const char* name, void (*test)()) noexcept {
  all_tests.emplace_back(name, test);
  return true;
}

#define TEST(name)                                                    \
  void name();                                                        \
  [[maybe_unused]] const bool name##_listed = list_test(#name, name); \
  void name()

#define EXPECT(condition, ...)                                              \
  require(condition, Fault::kState, __FILE__, ":", __LINE__, ": expected ", \
          #condition __VA_OPT__(, "; ", ) __VA_ARGS__)

#define EXPECT_NEAR(actual, wanted, tolerance) \
  EXPECT(std::abs((actual) - (wanted)) <= (tolerance), actual, " is not ", wanted)

inline Tensor normal(const Dims& shape, uint64_t seed) { return random(shape, seed, "normal"); }

inline double at(const Tensor& x, int64_t row, int64_t column) {
  return x.data()[row * x.strides()[0] + column * x.strides()[1]];
}

inline bool same_bits(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && std::memcmp(a.data(), b.data(), a.numel() * sizeof(float)) == 0;
}

}  // namespace budwood::testing
