#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

// A function's value and derivative. The forward pass inlines it too, and the compiler drops the slope.
struct Tangent {
  Floats value;
  Floats slope;
};

BUDWOOD_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

BUDWOOD_INLINE Floats tanh(Floats x) {
  // Near zero, 2 sigmoid(2x) - 1 cancels; Taylor's series does not.
  const Floats square = x * x;
  Floats series = fma(square, splat(62.0F / 2835), splat(-17.0F / 315));
  series = fma(series, square, splat(2.0F / 15));
  series = fma(series, square, splat(-1.0F / 3));
  return abs(x) < 0.3F ? fma(series * square, x, x) : fma(sigmoid(2 * x), splat(2), splat(-1));
}

// The normal distribution function, within 1e-7: formula 7.1.26 of Abramowitz and Stegun.
BUDWOOD_INLINE Floats normal_cdf(Floats x, Floats gaussian) {
  const Floats t = 1 / fma(abs(x), splat(0.3275911F * 0.70710678F), splat(1));
  Floats series = fma(t, splat(1.061405429F), splat(-1.453152027F));
  series = fma(series, t, splat(1.421413741F));
  series = fma(series, t, splat(-0.284496736F));
  series = fma(series, t, splat(0.254829592F));
  const Floats tail = 0.5F * series * t * gaussian;
  return x < 0 ? tail : 1 - tail;
}

template <Activation kFunction>
BUDWOOD_INLINE Tangent evaluate(Floats x) {
  if constexpr (kFunction == Activation::kExp) {
    const Floats y = exp(x);
    return {y, y};
  } else if constexpr (kFunction == Activation::kTanh) {
    const Floats y = tanh(x);
    return {y, 1 - y * y};
  } else if constexpr (kFunction == Activation::kSigmoid) {
    const Floats y = sigmoid(x);
    return {y, y * (1 - y)};
  } else if constexpr (kFunction == Activation::kRelu) {
    return {max(x, Floats{}), x > 0 ? splat(1) : Floats{}};
  } else if constexpr (kFunction == Activation::kSilu) {
    const Floats s = sigmoid(x);
    return {x * s, s * fma(x, 1 - s, splat(1))};
  } else if constexpr (kFunction == Activation::kGelu) {
    const Floats gaussian = exp(-0.5F * x * x);
    const Floats cdf = normal_cdf(x, gaussian);
    return {x * cdf, fma(x * 0.39894228F, gaussian, cdf)};
  } else {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 2 * 0.79788456F;
    constexpr float kCubic = kLinear * 0.044715F;
    const Floats s = sigmoid(x * fma(x * x, splat(kCubic), splat(kLinear)));
    return {x * s, fma(x * s * (1 - s), fma(x * x, splat(3 * kCubic), splat(kLinear)), s)};
  }
}

// Calls body(span, tangent) along x.
template <class Body>
BUDWOOD_INLINE void for_each_tangent(Activation function, const float* x, int64_t count, Body body) {
  const auto run = [&]<Activation kFunction>() {
    for_each_span(count, [x, body](auto span) { body(span, evaluate<kFunction>(span.read(x))); });
  };
  // clang-format off
  switch (function) {
    case Activation::kExp: return run.template operator()<Activation::kExp>();
    case Activation::kTanh: return run.template operator()<Activation::kTanh>();
    case Activation::kSigmoid: return run.template operator()<Activation::kSigmoid>();
    case Activation::kRelu: return run.template operator()<Activation::kRelu>();
    case Activation::kSilu: return run.template operator()<Activation::kSilu>();
    case Activation::kGelu: return run.template operator()<Activation::kGelu>();
    case Activation::kGeluTanh: return run.template operator()<Activation::kGeluTanh>();
  }
  // clang-format on
}

[[gnu::flatten]] inline void activate(Activation f, const float* x, const float* up, int64_t count,
                                      float* y) {
  for_each_tangent(f, x, count, [=](auto span, Tangent t) {
    span.fetch_ahead(x);
    span.fetch_ahead(y);
    if (up != nullptr) span.fetch_ahead(up);
    span.write(y, up != nullptr ? t.value * span.read(up) : t.value);
  });
}

[[gnu::flatten]] inline void activate_backward(Activation f, const float* x, const float* up, const float* dy,
                                               int64_t count, float* dx, float* dup) {
  for_each_tangent(f, x, count, [=](auto span, Tangent t) {
    const Floats grad = span.read(dy);
    if (up != nullptr) span.write(dup, grad * t.value);
    // A flat stretch stops even an infinite gradient, as in PyTorch's ReLU.
    span.write(dx, t.slope == 0 ? Floats{} : (up != nullptr ? grad * span.read(up) : grad) * t.slope);
  });
}

}  // namespace budwood::BUDWOOD_ISA
