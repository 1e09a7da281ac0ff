// Row-wise layers, and the optimiser's update.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

struct Moments {
  float mean;
  float inverse_deviation;
};

BUDWOOD_INLINE Moments moments_of(const Norm& norm, const float* x) {
  const auto size = static_cast<float>(norm.size);
  Floats sums{};
  if (norm.centered) for_each_span(norm.size, [&](auto span) { sums += span.read(x); });
  const float mean = sum_lanes(sums) / size;
  Floats squares{};
  for_each_span(norm.size, [&](auto span) {
    const Floats v = span.pad(span.read(x) - mean, 0);
    squares = fma(v, v, squares);
  });
  return {mean, 1 / __builtin_sqrtf(sum_lanes(squares) / size + norm.eps)};
}

inline void normalize(const Norm& norm, const float* x, float* y) {
  const Moments m = moments_of(norm, x);
  for_each_span(norm.size, [=](auto span) {
    const Floats v = (span.read(x) - m.mean) * m.inverse_deviation * (span.read(norm.weight) + norm.offset);
    span.fetch_ahead(x);
    span.fetch_ahead(y);
    span.write(y, norm.bias != nullptr ? v + span.read(norm.bias) : v);
  });
}

// With u the normalised input and g = dy * weight: dx = (g - mean(g) - u * mean(g * u)) / deviation.
inline void normalize_backward(const Norm& norm, const float* x, const float* dy, float* dx, float* dweight,
                               float* dbias) {
  const Moments m = moments_of(norm, x);
  const auto unit = [=](auto span) { return (span.read(x) - m.mean) * m.inverse_deviation; };
  const auto grad = [=](auto span) { return span.read(dy) * (span.read(norm.weight) + norm.offset); };
  Floats sums{};
  Floats products{};
  for_each_span(norm.size, [&](auto span) {
    sums += grad(span);
    products = fma(grad(span), unit(span), products);
  });
  const float mean_grad = norm.centered ? sum_lanes(sums) / static_cast<float>(norm.size) : 0;
  const float mean_product = sum_lanes(products) / static_cast<float>(norm.size);
  for_each_span(norm.size, [=](auto span) {
    span.write(dx, (grad(span) - mean_grad - unit(span) * mean_product) * m.inverse_deviation);
    if (dweight != nullptr) span.write(dweight, fma(span.read(dy), unit(span), span.read(dweight)));
    if (dbias != nullptr) span.write(dbias, span.read(dbias) + span.read(dy));
  });
}

// `table` holds `half` cosines, then as many sines. A sign of -1 rotates back, which is also the gradient.
inline void rotate(const float* x, const float* table, int64_t heads, int64_t half, float sign, float* y) {
  for_each_span(half, [=](auto span) {
    const Floats cos = span.read(table);
    const Floats sin = span.read(table + half) * sign;
    for (int64_t start = 0; start < 2 * half * heads; start += 2 * half) {
      const Floats first = span.read(x + start);
      const Floats second = span.read(x + start + half);
      span.write(y + start, first * cos - second * sin);
      span.write(y + start + half, second * cos + first * sin);
    }
  });
}

inline void adam(const AdamUpdate& update, const float* grad, int64_t count, float* parameter, float* mean,
                 float* square) {
  for_each_span(count, [=](auto span) {
    const Floats p = span.read(parameter);
    const Floats g = fma(p, splat(update.coupled_decay), span.read(grad));
    const Floats m = fma(span.read(mean), splat(update.beta1), g * update.one_minus_beta1);
    const Floats v = fma(span.read(square), splat(update.beta2), g * g * update.one_minus_beta2);
    span.write(mean, m);
    span.write(square, v);
    span.write(parameter,
               p * update.shrink - m * update.step_size / (sqrt(v) / update.root_correction + update.eps));
  });
}

}  // namespace budwood::BUDWOOD_ISA
