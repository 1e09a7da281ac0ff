#include <algorithm>
#include <numbers>

#include "autograd/tape.h"
#include "harness.h"
#include "ops/layers/norm.h"
#include "ops/layers/rope.h"
#include "ops/step/sampling.h"
#include "ops/tensor/elementwise.h"
#include "ops/tensor/optimizers.h"

namespace budwood::testing {
namespace {

TEST(activations_and_their_slopes_match_libm) {
  using Function = double (*)(double);
  const std::vector<std::pair<Unary, Function>> cases = {
      {Unary::kExp, [](double x) { return std::exp(x); }},
      {Unary::kTanh, [](double x) { return std::tanh(x); }},
      {Unary::kSigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
      {Unary::kRelu, [](double x) { return std::max(x, 0.0); }},
      {Unary::kSilu, [](double x) { return x / (1 + std::exp(-x)); }},
      {Unary::kGelu, [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }},
      {Unary::kGeluTanh, [](double x) {
         return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
       }}};
  for (const auto& [op, plain] : cases) {
    const Tensor x = Tensor::empty({1001});
    for (int i = 0; i < 1001; ++i) x.data()[i] = std::sinh(static_cast<float>(i - 500) / 100 + 0.001F);
    set_requires_grad(x, true);
    const Tensor y = unary(op, x);
    backward({y}, {full(x.shape(), 1.0, DType::kFloat32)}, false);
    for (int i = 0; i < 1001; ++i) {
      const double v = x.data()[i];
      const double slope = (plain(v + 1e-6) - plain(v - 1e-6)) / 2e-6;
      EXPECT_NEAR(y.data()[i], plain(v), 5e-7 * (1 + std::abs(plain(v))));
      EXPECT_NEAR(x.history().grad.data()[i], slope, 3e-6 * (1 + std::abs(slope)));
    }
  }
}

TEST(layer_norm_and_its_gradient_match_finite_differences) {
  constexpr int kSize = 21;
  const Tensor x = normal({1, kSize}, 1);
  const Tensor weight = normal({kSize}, 2);
  const Tensor dy = normal({1, kSize}, 3);
  const auto plain = [&](int nudged, double nudge) {
    std::vector<double> v(x.data(), x.data() + kSize);
    v[nudged] += nudge;
    double mean = 0;
    double variance = 1e-5;
    double loss = 0;
    for (const double each : v) mean += each / kSize;
    for (const double each : v) variance += (each - mean) * (each - mean) / kSize;
    for (int i = 0; i < kSize; ++i)
      loss += (v[i] - mean) / std::sqrt(variance) * weight.data()[i] * dy.data()[i];
    return loss;
  };
  set_requires_grad(x, true);
  const Tensor y = layer_norm(x, weight, {}, 1e-5F);
  backward({y}, {dy}, false);
  double loss = 0;
  for (int i = 0; i < kSize; ++i) {
    loss += at(y, 0, i) * at(dy, 0, i);
    EXPECT_NEAR(x.history().grad.data()[i], (plain(i, 1e-6) - plain(i, -1e-6)) / 2e-6, 1e-5);
  }
  EXPECT_NEAR(loss, plain(0, 0), 1e-5);
}

TEST(rope_turns_each_pair_by_its_angle) {
  const Tensor x = normal({3, 20}, 4);
  const Tensor frequencies = normal({5}, 5);
  const Tensor y = rope(x, rotary_table(frequencies, Batch({{0, 0, 0}}, {}, {}, {}, {}), 1));
  for (int i = 0; i < 5; ++i) {
    const double angle = 2.0 * frequencies.data()[i];
    EXPECT_NEAR(at(y, 2, 10 + i), at(x, 2, 10 + i) * std::cos(angle) - at(x, 2, 15 + i) * std::sin(angle),
                1e-6);
    EXPECT_NEAR(at(y, 2, 15 + i), at(x, 2, 15 + i) * std::cos(angle) + at(x, 2, 10 + i) * std::sin(angle),
                1e-6);
  }
}

TEST(adams_first_step_is_the_learning_rate_against_the_gradient) {
  const Tensor p = Tensor::zeros({19});
  const Tensor grad = normal({19}, 6);
  set_grad(p, grad);
  adam_step({p}, {Tensor::zeros({19})}, {Tensor::zeros({19})}, 1, 0.5, 0.9, 0.999, 0, 0, true);
  for (int i = 0; i < 19; ++i) EXPECT_NEAR(p.data()[i], grad.data()[i] > 0 ? -0.5 : 0.5, 1e-6);
}

TEST(draws_follow_the_filtered_distribution) {
  const Tensor logits = full({1, 37}, -9.0, DType::kFloat32);
  logits.data()[3] = std::log(0.5F);
  logits.data()[20] = std::log(0.2F);
  logits.data()[36] = std::log(0.3F);
  constexpr int kDraws = 4000;
  std::vector<std::tuple<int64_t, Sampler, int64_t>> draws;
  draws.reserve(kDraws);
  for (int position = 0; position < kDraws; ++position)
    draws.emplace_back(0, Sampler(1, 3, 0.7, 0, 42, 0), position);
  const std::vector<int64_t> tokens = choose_tokens(logits, draws);
  EXPECT(std::ranges::count(tokens, 3) + std::ranges::count(tokens, 36) == kDraws);
  EXPECT_NEAR(static_cast<double>(std::ranges::count(tokens, 3)), 0.625 * kDraws,
              4 * std::sqrt(kDraws * 0.625 * 0.375));
  EXPECT(top_tokens(logits, 0, 4) == (std::vector<int64_t>{3, 36, 20, 0}));
}

}  // namespace
}  // namespace budwood::testing
