// Built for this very CPU (-march=native), on the widest of the kernels' instruction sets that it has.
#include "limits.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "runtime/mapping.h"
#include "runtime/thread_pool.h"

#if defined(__AVX512BW__)
#define BUDWOOD_ISA avx512
#define BUDWOOD_SIMD "kernels/simd/avx512.h"
#elif defined(__AVX2__)
#define BUDWOOD_ISA avx2
#define BUDWOOD_SIMD "kernels/simd/avx2.h"
#elif defined(__aarch64__)
#define BUDWOOD_ISA neon
#define BUDWOOD_SIMD "kernels/simd/neon.h"
#else
#define BUDWOOD_ISA portable
#define BUDWOOD_SIMD "kernels/simd/portable.h"
#endif
#include "kernels/simd/simd.h"

namespace budwood::benchmarks {
namespace {

using namespace BUDWOOD_ISA;

constexpr int64_t kChains = 12;
constexpr int64_t kRounds = 1 << 20;
constexpr int64_t kStreamBytes = int64_t{512} << 20;  // far beyond any cache

// The best of several runs of body(thread) on every thread, in runs per second.
template <class Body>
double best_rate(const Body& body) {
  double best = 0;
  for (int run = 0; run < 15; ++run) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(num_threads(), 1e9, body);
    best =
        std::max(best, 1 / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// Vector instructions a second, over independent chains that never leave the registers.
template <class Vector, class Step>
double instruction_rate(Step step) {
  return static_cast<double>(num_threads() * kChains * kRounds) * best_rate([step](int64_t) {
           Vector sums[kChains] = {};
           benchmark::DoNotOptimize(sums);
           for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
             for (Vector& sum : sums) sum = step(sum);
           }
           benchmark::DoNotOptimize(sums);
         });
}

double read_rate() {
  const Mapping memory(kStreamBytes);
  std::memset(memory.data(), 1, kStreamBytes);
  const int64_t share = kStreamBytes / num_threads() / 4096 * 4096;
  double best = 0;
  // CPUs differ in how many streams they read fastest, and in how far ahead prefetching helps.
  for (const auto& pattern : {std::pair{1, 4096}, {1, 0}, {2, 2048}, {2, 512}, {2, 0}, {4, 1024}, {4, 0}}) {
    const auto [streams, lead] = pattern;
    best = std::max(best, best_rate([&](int64_t thread) {
                      Words sum{};
                      for (int64_t i = 0; i < share / streams; i += 64) {
                        for (int64_t stream = 0; stream < streams; ++stream) {
                          const std::byte* line =
                              memory.data() + thread * share + stream * (share / streams) + i;
                          __builtin_prefetch(line + lead);
                          sum += load<Words>(line);
                        }
                      }
                      benchmark::DoNotOptimize(sum);
                    }));
  }
  return best * static_cast<double>(share * num_threads());
}

}  // namespace

const Limits& limits() {
  static const Limits measured = {
      read_rate(),
      2 * kLanes * instruction_rate<Floats>([](Floats x) { return fma(x, splat(0.5F), splat(1)); }),
      4 * kLanes *
          instruction_rate<Words>([](Words x) { return add_pair_products(x, as<Pairs>(x), Pairs{} + 3); })};
  return measured;
}

}  // namespace budwood::benchmarks
