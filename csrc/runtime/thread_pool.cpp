#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "runtime/arithmetic.h"
#include "runtime/cpu.h"
#include "runtime/error.h"
#include "runtime/host_lock.h"

namespace budwood {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxThreads = 256;
constexpr double kGrainNanoseconds = 1'500;    // the least work that repays handing it to another core
constexpr double kRangeNanoseconds = 4'000;    // a range long enough to hide the cost of claiming it
constexpr double kUnlockNanoseconds = 20'000;  // shorter jobs keep the GIL, which is slow to win back
constexpr auto kSpinTime = 50us;               // covers the gap between two launches of a step
constexpr auto kYieldTime = 500us;             // covers the Python between two steps

constexpr int64_t kPrefetchBytes = 384 << 10;  // fits L2

thread_local int thread_limit = 0;
thread_local std::vector<TracedLaunch>* trace = nullptr;

// Spins, then yields. Returns false if `ready` still does not hold when it would be better to sleep.
template <class Ready, class Idle>
bool wait_briefly(const Ready& ready, const Idle& idle) {
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    for (int spin = 0; spin < 32; ++spin) {
      if (ready()) return true;
      idle();
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kYieldTime) return false;
    if (waited > kSpinTime) std::this_thread::yield();
  }
}

// Work stealing. Each thread queues consecutive tasks, so that it streams consecutive memory, and then steals
// from the others. A launch ends when its tasks do: a worker that never wakes delays no one.
class ThreadPool {
 public:
  // False if another launch has the pool.
  bool try_run(int64_t tasks, int width, FunctionRef<void(int64_t)> body) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    width = start_workers(width);
    unfinished_.store(tasks, std::memory_order_relaxed);
    body_ = body;
    width_ = width;
    for (int first = 0; first < width; first += 64) {
      occupied_[first / 64].store(~uint64_t{0} >> std::max(0, first + 64 - width), std::memory_order_relaxed);
    }
    for (int i = width - 1; i >= 0; --i) {
      WorkQueue& queue = queues_[i];
      queue.end = ceil_div(tasks * (i + 1), width);
      queue.unclaimed.store(queue.end - ceil_div(tasks * i, width));
      if (queue.asleep.load()) {
        const std::scoped_lock lock(queue.mutex);
        queue.wake.notify_one();
      }
    }
    steal(0, drain(queues_[0]));
    while (!wait_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; }, cpu_relax)) {
      std::this_thread::sleep_for(50us);  // frees this core for the descheduled worker that holds a task
    }
    const std::exception_ptr error = std::exchange(error_, nullptr);
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

  void set_prefetch_hint(int queue, const std::byte* address) {
    queues_[queue].prefetch_hint.store(reinterpret_cast<uintptr_t>(address), std::memory_order_relaxed);
  }

 private:
  struct alignas(128) WorkQueue {
    std::atomic<int64_t> unclaimed{0};
    int64_t end = 0;
    std::atomic<uintptr_t> prefetch_hint{0};  // only ever prefetched, so it may dangle
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;
  };

  int start_workers(int width) {
    try {
      for (; started_ < width; ++started_) std::thread(&ThreadPool::worker_loop, this, started_).detach();
    } catch (const std::system_error&) {
      return started_;  // out of threads: carry on with those we have
    }
    return width;
  }

  [[noreturn]] void worker_loop(int index) {
    const KernelFloatMode mode;
    thread_limit = 1;
    WorkQueue& queue = queues_[index];
    const auto has_work = [&] { return queue.unclaimed.load() > 0; };
    uintptr_t prefetch_hint = 0;
    int64_t fetched = 0;
    const auto prefetch_next = [&] {
      const uintptr_t latest = queue.prefetch_hint.load(std::memory_order_relaxed);
      if (std::exchange(prefetch_hint, latest) != latest) fetched = 0;
      if (prefetch_hint == 0 || fetched >= kPrefetchBytes) return cpu_relax();
      for (int line = 0; line < 8; ++line, fetched += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch_hint + fetched), 0, 3);
      }
      cpu_relax();
    };
    while (true) {
      if (!wait_briefly(has_work, prefetch_next)) {
        std::unique_lock lock(queue.mutex);
        queue.asleep.store(true);
        // One wait, not a loop: even if its tasks have been stolen, more launches are likely to follow.
        if (!has_work()) queue.wake.wait(lock);
        queue.asleep.store(false);
      }
      if (const int64_t finished = drain(queue); finished > 0) steal(index, finished);
    }
  }

  // A claimed task keeps its launch open until it is reported, so only then may the launch's fields be read.
  int64_t drain(WorkQueue& queue) {
    int64_t finished = 0;
    while (queue.unclaimed.load(std::memory_order_relaxed) > 0) {
      const int64_t left = queue.unclaimed.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) break;
      if (left == 1) {
        const auto index = &queue - queues_.data();
        occupied_[index / 64].fetch_and(~(uint64_t{1} << index % 64), std::memory_order_relaxed);
      }
      try {
        body_(queue.end - left);
      } catch (...) {
        const std::scoped_lock lock(error_mutex_);
        error_ = std::current_exception();
      }
      ++finished;
    }
    return finished;
  }

  // The first queue in [from, to) that has unclaimed tasks, or `to`.
  int next_occupied(int from, int to) const {
    for (; from < to; from = (from / 64 + 1) * 64) {
      const uint64_t bits = occupied_[from / 64].load(std::memory_order_relaxed) >> from % 64;
      if (bits != 0) return std::min(from + std::countr_zero(bits), to);
    }
    return to;
  }

  // Steals from the other queues, then reports how many tasks it ran. It never touches those that are empty.
  void steal(int index, int64_t finished) {
    for (const auto& [from, to] : {std::pair(index + 1, width_), std::pair(0, index)}) {
      for (int i = next_occupied(from, to); i < to; i = next_occupied(i + 1, to))
        finished += drain(queues_[i]);
    }
    unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  std::array<WorkQueue, kMaxThreads> queues_;
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::array<std::atomic<uint64_t>, kMaxThreads / 64> occupied_{};  // a bit for each queue
  alignas(128) FunctionRef<void(int64_t)> body_;
  int width_ = 0;
  alignas(128) std::atomic<bool> busy_{false};
  int started_ = 1;  // queue 0 is the caller's
  std::mutex error_mutex_;
  std::exception_ptr error_;
};

// Never destroyed, since its workers outlive main. A forked child has no workers, and starts afresh.
ThreadPool& shared_pool() {
  static ThreadPool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new ThreadPool; });
    return new ThreadPool;
  }();
  return *instance;
}

int checked_count(int count) {
  require(count >= 1 && count <= kMaxThreads, Fault::kArgument, "the number of threads must be from 1 to ",
          kMaxThreads, ", not ", count);
  return count;
}

int default_threads() {
  const char* setting = std::getenv("BUDWOOD_NUM_THREADS");
  const std::string_view text = setting != nullptr ? setting : "";
  if (text.empty()) return std::min(usable_cpus(), kMaxThreads);
  int count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  require(error == std::errc() && end == text.end(), Fault::kArgument,
          "BUDWOOD_NUM_THREADS must be a whole number, not '", text, "'");
  return checked_count(count);
}

std::atomic<int>& thread_count() {
  static std::atomic<int> count = default_threads();
  return count;
}

// Gives a variable another value for a scope.
template <class T>
class Override {
 public:
  Override(T& variable, T value) : variable_(variable), previous_(std::exchange(variable, value)) {}
  ~Override() { variable_ = previous_; }
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;

 private:
  T& variable_;
  T previous_;
};

void run_traced(int64_t tasks, int width, FunctionRef<void(int64_t)> body) {
  const Override nested_launches_run_inline(thread_limit, 1);
  TracedLaunch& launch = trace->emplace_back(TracedLaunch{width, std::vector<double>(tasks)});
  auto start = std::chrono::steady_clock::now();
  for (int64_t task = 0; task < tasks; ++task) {
    body(task);
    const auto end = std::chrono::steady_clock::now();
    launch.task_seconds[task] = std::chrono::duration<double>(end - std::exchange(start, end)).count();
  }
}

}  // namespace

std::vector<TracedLaunch> trace_launches(FunctionRef<void()> work) {
  std::vector<TracedLaunch> launches;
  const Override tracing(trace, &launches);
  work();
  return launches;
}

void parallel_for(int64_t tasks, double nanoseconds, FunctionRef<void(int64_t)> body) {
  if (tasks <= 0) return;
  const HostUnlocked unlocked(nanoseconds >= kUnlockNanoseconds);
  const KernelFloatMode mode;
  const double worthwhile = std::min(nanoseconds / kGrainNanoseconds, static_cast<double>(tasks));
  const auto width = static_cast<int>(std::min<double>(worthwhile, launch_width()));
  if (width > 1 && trace != nullptr) return run_traced(tasks, width, body);
  if (width > 1 && shared_pool().try_run(tasks, width, body)) return;
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

void parallel_ranges(int64_t count, double nanoseconds_each, FunctionRef<void(int64_t, int64_t)> body) {
  const auto length = static_cast<int64_t>(kRangeNanoseconds / std::max(nanoseconds_each, 0.01)) + 1;
  parallel_for(ceil_div(count, length), static_cast<double>(count) * nanoseconds_each,
               [&](int64_t task) { body(task * length, std::min(count, (task + 1) * length)); });
}

void prefetch_streams(std::span<const std::span<const std::byte>> regions) {
  size_t total = 0;
  for (const auto& region : regions) total += region.size();
  const int width = launch_width();
  size_t passed = 0;
  int queue = 1;
  for (const auto& region : regions) {
    for (; queue < width && total * queue / width < passed + region.size(); ++queue) {
      shared_pool().set_prefetch_hint(queue, region.data() + (total * queue / width - passed));
    }
    passed += region.size();
  }
}

int num_threads() { return thread_count().load(std::memory_order_relaxed); }

void set_num_threads(int count) { thread_count().store(checked_count(count), std::memory_order_relaxed); }

int set_thread_limit(int count) {
  require(count >= 0, Fault::kArgument, "a thread limit cannot be negative, as ", count, " is");
  return std::exchange(thread_limit, count);
}

int launch_width() { return thread_limit > 0 ? std::min(thread_limit, num_threads()) : num_threads(); }

}  // namespace budwood
