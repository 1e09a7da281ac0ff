// The fixed costs around the kernels, and the program's entry point.
#include <benchmark/benchmark.h>

#include <atomic>
#include <cstdlib>
#include <string>

#include "autograd/tape.h"
#include "limits.h"
#include "ops/tensor/elementwise.h"
#include "prefetch/prefetcher.h"
#include "runtime/buffer_pool.h"
#include "runtime/thread_pool.h"

namespace budwood::benchmarks {
namespace {

// A buffer is used, not only allocated: what malloc gives back to the system must be faulted in again.
void touch(char* data, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 4096) data[i] = 1;
  benchmark::DoNotOptimize(data);
  benchmark::ClobberMemory();
}

void allocate_from_pool(benchmark::State& state) {
  for ([[maybe_unused]] auto _ : state) touch(Buffer(state.range(0)).data<char>(), state.range(0));
}

void allocate_with_malloc(benchmark::State& state) {
  for ([[maybe_unused]] auto _ : state) {
    auto* data = static_cast<char*>(std::aligned_alloc(64, state.range(0)));
    touch(data, state.range(0));
    std::free(data);
  }
}
BENCHMARK(allocate_from_pool)->ArgName("bytes")->Arg(4 << 10)->Arg(1 << 20)->Arg(64 << 20);
BENCHMARK(allocate_with_malloc)->ArgName("bytes")->Arg(4 << 10)->Arg(1 << 20)->Arg(64 << 20);

// A chain of one-element additions. The difference between the two is the tape's cost, there and back.
void chain(benchmark::State& state, bool taped) {
  constexpr int kLength = 1000;
  const Tensor x = Tensor::zeros({1});
  set_requires_grad(x, taped);
  while (state.KeepRunningBatch(kLength)) {
    Tensor y = x;
    for (int i = 0; i < kLength; ++i) y = binary(Binary::kAdd, y, x);
    if (taped) backward({y}, {Tensor()}, false);
  }
}
BENCHMARK_CAPTURE(chain, without_tape, false);
BENCHMARK_CAPTURE(chain, with_tape_and_backward, true);

// No task ends until all have begun, so every thread must take part.
void barrier(benchmark::State& state) {
  for ([[maybe_unused]] auto _ : state) {
    std::atomic<int> arrived = 0;
    parallel_for(num_threads(), 1e9, [&](int64_t) {
      for (++arrived; arrived < num_threads();) {
      }
    });
  }
}
BENCHMARK(barrier)->UseRealTime();

void prefetch_hand_off(benchmark::State& state) {
  Prefetcher<int64_t> prefetcher([](int64_t i) { return i; }, INT64_MAX, state.range(0), 4);
  for ([[maybe_unused]] auto _ : state) benchmark::DoNotOptimize(prefetcher.next([] {}));
}
BENCHMARK(prefetch_hand_off)->ArgName("workers")->Arg(0)->Arg(2)->UseRealTime();

}  // namespace
}  // namespace budwood::benchmarks

int main(int argc, char** argv) {
  using namespace budwood;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  const auto giga = [](double rate) { return std::to_string(static_cast<int>(rate / 1e9)); };
  const benchmarks::Limits& limits = benchmarks::limits();
  benchmark::AddCustomContext("kernels",
                              kernels().name + (" on " + std::to_string(num_threads()) + " threads"));
  benchmark::AddCustomContext("limits", giga(limits.bytes_per_second) + " GB/s, " +
                                            giga(limits.floats_per_second) + " f32 GFLOP/s, " +
                                            giga(limits.integers_per_second) + " int16 GOP/s");
  benchmark::RunSpecifiedBenchmarks();
}
