// These check results, and give ThreadSanitizer every hand-off between threads to look at.
#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <thread>

#include "harness.h"
#include "ops/layers/attention.h"
#include "ops/layers/linear.h"
#include "ops/layers/loss.h"
#include "ops/tensor/optimizers.h"
#include "prefetch/prefetcher.h"
#include "runtime/thread_pool.h"

namespace budwood::testing {
namespace {

// Runs body(0) to body(3) at once; true if all of them return true.
template <class Body>
bool on_four_threads(const Body& body) {
  std::atomic<int> good = 0;
  std::array<std::thread, 4> threads;
  for (int i = 0; i < 4; ++i) threads[i] = std::thread([&, i] { good += body(i) ? 1 : 0; });
  for (std::thread& thread : threads) thread.join();
  return good == 4;
}

TEST(threads_run_each_task_once_whoever_launches) {
  EXPECT(on_four_threads([](int caller) {
    for (int launch = 0; launch < 300; ++launch) {
      std::vector<int> runs(1 + (launch + caller) % 17);
      parallel_for(std::ssize(runs), 1e6, [&](int64_t task) { ++runs[task]; });
      if (std::ranges::count(runs, 1) != std::ssize(runs)) return false;
      if (launch % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));  // lets workers sleep
    }
    return true;
  }));
}

TEST(threads_pass_a_tasks_error_to_the_caller) {
  bool caught = false;
  try {
    parallel_for(64, 1e6, [](int64_t task) { require(task != 60, Fault::kRange, "sixty"); });
  } catch (const Error& error) {
    caught = error.fault() == Fault::kRange;
  }
  EXPECT(caught);
}

TEST(threads_never_share_a_buffer_and_the_counters_stay_true) {
  const PoolStats before = pool_stats();
  EXPECT(on_four_threads([](int owner) {
    for (int i = 0; i < 500; ++i) {
      const int bytes = 1 + i * 37 % 5000;
      const Buffer buffer(bytes);
      std::fill_n(buffer.data<char>(), bytes, owner);
      if (i % 97 == 0) pool_clear();
      if (std::count(buffer.data<char>(), buffer.data<char>() + bytes, owner) != bytes) return false;
    }
    return true;
  }));
  const PoolStats after = pool_stats();
  EXPECT(after.live_bytes == before.live_bytes &&
         after.hits + after.misses == before.hits + before.misses + 2000);
}

TEST(threads_prefetch_in_order_and_within_the_depth) {
  for (const int64_t workers : {0, 1, 3}) {
    std::atomic<int64_t> fetched = 0;
    const auto fetch = [&](int64_t i) {
      ++fetched;
      require(i != 150, Fault::kRange, "a bad item");
      return i * i;
    };
    Prefetcher<int64_t> prefetcher(fetch, 300, workers, 4);
    for (int64_t i = 0; i < 200; ++i) {
      try {
        EXPECT(prefetcher.next([] {}) == i * i && i != 150 && fetched <= i + 5, i);
      } catch (const Error& error) {
        EXPECT(i == 150 && error.fault() == Fault::kRange, error.what());
      }
    }
    prefetcher.close();
    EXPECT(!prefetcher.next([] {}));
  }
}

TEST(threads_share_a_cache_and_a_prefix) {
  const KVCache cache(1, 1, 16, DType::kFloat16, 1 << 20);
  const auto append = [&](const std::shared_ptr<KVSequence>& sequence, int64_t tokens) {
    const Tensor x = normal({tokens, 16}, sequence->length());
    const Batch batch({std::vector<int64_t>(tokens)}, std::vector{sequence}, {}, {}, {});
    Tensor out = attention(x, x, x, batch, &cache, 0, 16, 0.25F, 0);
    batch.commit();
    return out;
  };
  auto prefix = cache.sequence();
  append(prefix, 530);
  const Tensor alone = append(prefix->fork(), 9);
  EXPECT(on_four_threads([&](int) {
    for (int i = 0; i < 10; ++i) {
      if (!same_bits(append(prefix->fork(), 9), alone)) return false;
    }
    return true;
  }));
  prefix.reset();
  EXPECT(cache.free_pages() == cache.total_pages());
}

TEST(threads_train_separate_models_to_the_same_bits) {
  const auto train = [] {
    const Tensor w = normal({40, 64}, 1);
    set_requires_grad(w, true);
    for (int step = 0; step < 5; ++step) {
      set_grad(w, {});
      backward({mse_loss(linear(normal({64, 64}, step), w, {}), normal({64, 40}, 9))}, {Tensor()}, false);
      sgd_step({w}, {}, 0.1F, 0, 0, 0, false);
    }
    return w.detached();
  };
  const Tensor alone = train();
  EXPECT(!same_bits(alone, normal({40, 64}, 1)));
  EXPECT(on_four_threads([&](int) { return same_bits(train(), alone); }));
}

}  // namespace
}  // namespace budwood::testing
