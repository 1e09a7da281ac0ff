// Products and attention at SmolLM2-135M's sizes, cycling through more memory than any cache holds, as a
// model does. `of_limit` is the share reached of whichever limit binds: arithmetic or memory bandwidth.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "limits.h"
#include "ops/layers/attention.h"
#include "ops/layers/linear.h"
#include "ops/tensor/create.h"

namespace budwood::benchmarks {
namespace {

constexpr int64_t kColdBytes = int64_t{256} << 20;

// Times body(iteration), which does so many operations and reads so many bytes.
template <class Body>
void run_against_limits(benchmark::State& state, double operations, double bytes, bool integer,
                        const Body& body) {
  const double rate = integer ? limits().integers_per_second : limits().floats_per_second;
  const double best_seconds = std::max(operations / rate, bytes / limits().bytes_per_second);
  const auto start = std::chrono::steady_clock::now();
  int64_t iteration = 0;
  for ([[maybe_unused]] auto _ : state) benchmark::DoNotOptimize(body(iteration++));
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const double seconds = elapsed.count() / static_cast<double>(iteration);
  state.counters["GOP/s"] = operations / seconds / 1e9;
  state.counters["GB/s"] = bytes / seconds / 1e9;
  state.counters["of_limit"] = best_seconds / seconds;
}

void product(benchmark::State& state, Format format) {
  constexpr int64_t kInputs = 576;
  constexpr int64_t kOutputs = 3072;  // gate and up
  const int64_t rows = state.range(0);
  const Tensor x = random({rows, kInputs}, 1, "normal");
  const Tensor plain = random({kOutputs, kInputs}, 2, "normal");
  std::vector<PackedWeight> weights = {PackedWeight(plain, format)};
  while (std::ssize(weights) * weights[0].bytes() < kColdBytes) weights.emplace_back(plain, format);
  run_against_limits(state, 2.0 * static_cast<double>(rows * plain.numel()),
                     static_cast<double>(weights[0].bytes()), is_quantized(format),
                     [&](int64_t i) { return linear(x, weights[i % weights.size()], {}); });
}

void by_rows(benchmark::internal::Benchmark* b) {
  b->ArgName("rows")->Arg(1)->Arg(4)->Arg(16)->Arg(512)->UseRealTime()->Unit(benchmark::kMicrosecond);
}
BENCHMARK_CAPTURE(product, f32, Format::kF32)->Apply(by_rows);
BENCHMARK_CAPTURE(product, bf16, Format::kBF16)->Apply(by_rows);
BENCHMARK_CAPTURE(product, f16, Format::kF16)->Apply(by_rows);
BENCHMARK_CAPTURE(product, int8, Format::kInt8)->Apply(by_rows);
BENCHMARK_CAPTURE(product, int4, Format::kInt4)->Apply(by_rows);

void attention_over_cache(benchmark::State& state) {
  constexpr int64_t kHeads = 9;
  constexpr int64_t kKvHeads = 3;
  constexpr int64_t kDim = 64;
  const int64_t context = state.range(0);
  const int64_t tokens = state.range(1);
  const int64_t bytes = context * kKvHeads * kDim * 4;
  const int64_t layers = kColdBytes / bytes;
  const KVCache cache(layers, kKvHeads, kDim, DType::kFloat16, 2 * kColdBytes);
  const auto sequence = cache.sequence();
  const StepPages pages = sequence->reserve(context);
  for (std::byte* page : pages.page_tables[0]) std::fill_n(page, cache.page_bytes(), std::byte{0x2c});
  sequence->advance(context - tokens);

  const Batch batch({std::vector<int64_t>(tokens)}, std::vector{sequence}, {}, {}, {});
  const Tensor q = random({tokens, kHeads * kDim}, 1, "normal");
  const Tensor kv = random({tokens, kKvHeads * kDim}, 2, "normal");
  const double keys_seen = static_cast<double>(context) - static_cast<double>(tokens - 1) / 2;
  run_against_limits(
      state, 4 * keys_seen * static_cast<double>(q.numel()), static_cast<double>(bytes), false,
      [&](int64_t i) { return attention(q, kv, kv, batch, &cache, i % layers, kDim, 0.125F, 0); });
}
BENCHMARK(attention_over_cache)
    ->ArgNames({"context", "tokens"})
    ->ArgsProduct({{128, 512, 4096}, {1, 128}})
    ->UseRealTime()
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace budwood::benchmarks
