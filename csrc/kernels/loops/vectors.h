// Single passes over an array, from which softmax, losses and sampling are composed.
#pragma once

#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

inline void scale(const float* x, float factor, int64_t count, float* y) {
  for_each_span(count, [=](auto span) { span.write(y, span.read(x) * factor); });
}

inline void add_scaled(const float* x, float factor, int64_t count, float* y) {
  for_each_span(count, [=](auto span) { span.write(y, fma(span.read(x), splat(factor), span.read(y))); });
}

inline float maximum(const float* x, int64_t count) {
  Floats peaks = splat(-kInfinity);
  Words magnitudes{};  // as bits, a NaN's is greater than infinity's
  for_each_span(count, [&](auto span) {
    const Floats v = span.pad(span.read(x), -kInfinity);
    peaks = max(peaks, v);
    magnitudes = max(magnitudes, as<Words>(abs(v)));
  });
  return any(magnitudes > 0x7f800000) ? __builtin_nanf("") : max_lanes(peaks);
}

// Sums term(span) over [0, count). Short runs are added in double, or a long tail of small terms would be
// lost.
template <class Term>
BUDWOOD_INLINE float sum_spans(int64_t count, Term term) {
  constexpr int64_t kRun = 64 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < count; start += kRun) {
    Floats sums{};
    for_each_span(min(kRun, count - start), [&](auto span) {
      span.start += start;
      sums += span.pad(term(span), 0);
    });
    total += sum_lanes(sums);
  }
  return static_cast<float>(total);
}

[[gnu::flatten]] inline float exponentiate(const float* x, float shift, float factor, int64_t count,
                                           float* y) {
  return sum_spans(count, [=](auto span) {
    const Floats v = exp((span.read(x) - shift) * factor);
    if (y != nullptr) span.write(y, v);
    return v;
  });
}

}  // namespace budwood::BUDWOOD_ISA
