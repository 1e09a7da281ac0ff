#include "ops/step/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "ops/tensor/checks.h"
#include "ops/tensor/softmax.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"
#include "tensor/top_k.h"

namespace budwood {
namespace {

constexpr float kMinWeight = std::numeric_limits<float>::min();

struct Logits {
  Tensor values;

  explicit Logits(const Tensor& logits) : values(float_input("sampling", logits)) {
    require(logits.ndim() == 2 && logits.size(1) > 0 && logits.size(1) < INT32_MAX, Fault::kShape,
            "logits must have the shape [rows, vocabulary], not ", logits.shape());
  }

  std::span<const float> row(int64_t index) const {
    check_indices("logits row", {&index, 1}, values.size(0));
    return {values.data() + index * values.size(1), static_cast<size_t>(values.size(1))};
  }

  double nanoseconds(size_t rows) const {
    return static_cast<double>(rows) * static_cast<double>(values.size(1));
  }
};

// The greatest threshold, from `lowest` to 1, at or above which the weights' sum or count still reaches
// `needed`. Nothing is sorted: it drops until enough lie above it, and only those are then bisected.
float find_threshold(std::span<const float> weights, float lowest, float needed, bool by_count) {
  const Kernels& k = kernels();
  const int64_t count = std::ssize(weights);
  float too_high = 2;
  float low_enough = std::max(0x1p-6F, lowest);
  while (k.weigh(weights.data(), count, low_enough, by_count) < needed) {
    if (low_enough == lowest) return lowest;
    too_high = low_enough;
    low_enough = std::max(low_enough * 0x1p-4F, lowest);
  }
  const Buffer kept = Buffer::of<float>(count);
  int64_t size = 0;
  for (int64_t i = 0; (i += k.find_first(weights.data() + i, count - i, low_enough)) < count; ++i) {
    kept.data<float>()[size++] = weights[i];
  }
  // Positive floats are ordered as their bits are.
  auto low = std::bit_cast<uint32_t>(low_enough);
  for (auto high = std::bit_cast<uint32_t>(too_high); high - low > 1;) {
    const uint32_t middle = low + (high - low) / 2;
    (k.weigh(kept.data<float>(), size, std::bit_cast<float>(middle), by_count) >= needed ? low : high) =
        middle;
  }
  return std::bit_cast<float>(low);
}

// Writes weights that are 1 at the likeliest token, and returns the least weight that the filters keep.
float filter_tokens(std::span<const float> logits, float peak, const Sampler& sampler, float* out) {
  const int64_t count = std::ssize(logits);
  const std::span<const float> weights(out, count);
  float total = kernels().exponentiate(logits.data(), peak, 1 / sampler.temperature, count, out);
  float threshold = kMinWeight;
  if (sampler.top_k > 0 && sampler.top_k < count) {
    threshold = find_threshold(weights, threshold, static_cast<float>(sampler.top_k), true);
    total = kernels().weigh(out, count, threshold, false);
  }
  if (sampler.top_p < 1) {
    threshold = find_threshold(weights, threshold, std::max(sampler.top_p * total, 1.0F), false);
  }
  return std::max(threshold, sampler.min_p);
}

int64_t choose_token(std::span<const float> logits, const Sampler& sampler, int64_t position) {
  const Kernels& k = kernels();
  const int64_t count = std::ssize(logits);
  const float peak = k.maximum(logits.data(), count);
  if (!std::isfinite(peak)) return -1;
  if (sampler.temperature == 0) return k.find_first(logits.data(), count, peak);
  const Buffer weights = Buffer::of<float>(count);
  const float threshold = filter_tokens(logits, peak, sampler, weights.data<float>());
  return k.draw(weights.data<float>(), count, threshold, random_word(sampler.key, position));
}

}  // namespace

Sampler::Sampler(double temperature, int64_t top_k, double top_p, double min_p, uint64_t seed,
                 uint64_t stream)
    : temperature(temperature > 0 ? static_cast<float>(std::clamp(temperature, 1e-30, 1e30)) : 0),
      top_k(top_k),
      top_p(static_cast<float>(top_p)),
      min_p(static_cast<float>(min_p)),
      key(random_word(seed, stream)) {
  require(temperature >= 0 && top_k >= 0 && top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1,
          Fault::kArgument, "temperature and top_k must be zero or more, and top_p and min_p from 0 to 1");
}

std::vector<int64_t> choose_tokens(const Tensor& logits,
                                   const std::vector<std::tuple<int64_t, Sampler, int64_t>>& samples) {
  const Logits input(logits);
  std::vector<int64_t> tokens(samples.size());
  parallel_for(std::ssize(samples), 0.3 * input.nanoseconds(samples.size()), [&](int64_t i) {
    const auto& [row, sampler, position] = samples[i];
    tokens[i] = choose_token(input.row(row), sampler, position);
  });
  return tokens;
}

Tensor token_probabilities(const Tensor& logits, int64_t row, const Sampler& sampler) {
  const Logits input(logits);
  const std::span<const float> values = input.row(row);
  const int64_t count = std::ssize(values);
  Tensor out = Tensor::zeros({count});
  parallel_for(1, input.nanoseconds(1), [&, p = out.data()](int64_t) {
    const float peak = kernels().maximum(values.data(), count);
    require(std::isfinite(peak), Fault::kArgument, "these logits hold a NaN, +inf or nothing finite");
    if (sampler.temperature == 0) {
      p[choose_token(values, sampler, 0)] = 1;
      return;
    }
    const float threshold = filter_tokens(values, peak, sampler, p);
    const float total = kernels().weigh(p, count, threshold, false);
    for (int64_t i = 0; i < count; ++i) p[i] = p[i] >= threshold ? p[i] / total : 0;
  });
  return out;
}

std::vector<double> log_normalizers(const Tensor& logits, const std::vector<int64_t>& rows) {
  const Logits input(logits);
  std::vector<double> normalizers(rows.size());
  parallel_for(std::ssize(rows), 0.4 * input.nanoseconds(rows.size()), [&](int64_t i) {
    const auto [peak, rest] = softmax_row(input.row(rows[i]).data(), input.values.size(1), 1, nullptr);
    normalizers[i] = double{peak} + rest;
  });
  return normalizers;
}

std::vector<int64_t> top_tokens(const Tensor& logits, int64_t row, int64_t count) {
  return top_k(Logits(logits).row(row), count);
}

}  // namespace budwood
