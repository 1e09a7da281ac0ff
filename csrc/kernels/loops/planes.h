// Passes over one channel of one image, from which convolutions, pooling and channel norms are composed.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops/vectors.h"
#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

inline void transpose_matrix(const float* x, int64_t rows, int64_t columns, float* out) {
  for_each_span(rows, [=](auto down) {
    for_each_span(columns, [=](auto across) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        square[i] = i < down.count ? across.read(x + (down.start + i) * columns) : Floats{};
      }
      transpose(square);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        if (i < across.count) down.write(out + (across.start + i) * rows, square[i]);
      }
    });
  });
}

inline void add_products_of(const float* a, const float* b, int64_t count, float* y) {
  for_each_span(count, [=](auto span) { span.write(y, fma(span.read(a), span.read(b), span.read(y))); });
}

inline void keep_greater(const float* x, int32_t index, bool starts, int64_t count, float* best,
                         float* where) {
  const auto here = as<Floats>(Ints{} + index);
  for_each_span(count, [=](auto span) {
    const Floats v = span.read(x);
    const Floats old = starts ? v : span.read(best);
    const auto wins = (v > old) | (v != v);
    span.write(best, wins ? v : old);
    span.write(where, starts ? here : (wins ? here : span.read(where)));
  });
}

inline float sum(const float* x, int64_t count) {
  return sum_spans(count, [=](auto span) { return span.read(x); });
}

inline float centered_dot(const float* a, float a_mean, const float* b, float b_mean, int64_t count) {
  return sum_spans(count, [=](auto span) { return (span.read(a) - a_mean) * (span.read(b) - b_mean); });
}

inline void rescale(const float* x, float mean, float gain, float shift, int64_t count, float* y) {
  for_each_span(count,
                [=](auto span) { span.write(y, fma(span.read(x) - mean, splat(gain), splat(shift))); });
}

}  // namespace budwood::BUDWOOD_ISA
