#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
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
constexpr double kShareNanoseconds = 1'500;    // the least work that repays handing it to another core
constexpr double kRangeNanoseconds = 4'000;    // a range long enough to hide the cost of claiming it
constexpr double kUnlockNanoseconds = 20'000;  // shorter jobs keep the GIL, which is slow to win back
constexpr auto kSpinTime = 50us;               // covers the gap between two launches of a step
constexpr auto kYieldTime = 500us;             // covers the Python between two steps

constexpr int64_t kFetchAheadBytes = 384 << 10;  // fits L2

thread_local int thread_limit = 0;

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

// Each thread owns a run of consecutive tasks, so that it streams consecutive memory, and then takes what
// is left of the others' runs. A launch ends when its tasks do: a worker that never wakes delays no one.
class ThreadPool {
 public:
  // False if another launch has the pool.
  bool try_run(int64_t tasks, int width, FunctionRef<void(int64_t)> body) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    width = start_workers(width);
    unfinished_.store(tasks, std::memory_order_relaxed);
    body_ = body;
    width_ = width;
    for (int i = width - 1; i >= 0; --i) {
      Lane& lane = lanes_[i];
      lane.end = ceil_div(tasks * (i + 1), width);
      lane.unclaimed.store(lane.end - ceil_div(tasks * i, width));
      if (lane.asleep.load()) {
        const std::scoped_lock lock(lane.mutex);
        lane.wake.notify_one();
      }
    }
    work(0, drain(lanes_[0]));
    while (!wait_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; }, cpu_relax)) {
      std::this_thread::sleep_for(50us);  // frees this core for the descheduled worker that holds a task
    }
    const std::exception_ptr error = std::exchange(error_, nullptr);
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

  void expect(int lane, const std::byte* address) {
    lanes_[lane].expected.store(reinterpret_cast<uintptr_t>(address), std::memory_order_relaxed);
  }

 private:
  struct alignas(128) Lane {
    std::atomic<int64_t> unclaimed{0};
    int64_t end = 0;
    std::atomic<uintptr_t> expected{0};  // only ever prefetched, so it may dangle
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;
  };

  int start_workers(int width) {
    try {
      for (; started_ < width; ++started_) std::thread(&ThreadPool::serve, this, started_).detach();
    } catch (const std::system_error&) {
      return started_;  // out of threads: carry on with those we have
    }
    return width;
  }

  [[noreturn]] void serve(int index) {
    const KernelFloatMode mode;
    thread_limit = 1;
    Lane& lane = lanes_[index];
    const auto has_work = [&] { return lane.unclaimed.load() > 0; };
    uintptr_t expected = 0;
    int64_t fetched = 0;
    const auto fetch_ahead = [&] {
      const uintptr_t latest = lane.expected.load(std::memory_order_relaxed);
      if (std::exchange(expected, latest) != latest) fetched = 0;
      if (expected == 0 || fetched >= kFetchAheadBytes) return cpu_relax();
      for (int line = 0; line < 8; ++line, fetched += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(expected + fetched), 0, 3);
      }
      cpu_relax();
    };
    while (true) {
      if (!wait_briefly(has_work, fetch_ahead)) {
        std::unique_lock lock(lane.mutex);
        lane.asleep.store(true);
        // One wait, not a loop: even if the run has been taken, more launches are likely to follow.
        if (!has_work()) lane.wake.wait(lock);
        lane.asleep.store(false);
      }
      if (const int64_t finished = drain(lane); finished > 0) work(index, finished);
    }
  }

  // A claimed task keeps its launch open until it is reported, so only then may the launch's fields be read.
  int64_t drain(Lane& lane) {
    int64_t finished = 0;
    while (lane.unclaimed.load(std::memory_order_relaxed) > 0) {
      const int64_t left = lane.unclaimed.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) break;
      try {
        body_(lane.end - left);
      } catch (...) {
        const std::scoped_lock lock(error_mutex_);
        error_ = std::current_exception();
      }
      ++finished;
    }
    return finished;
  }

  // Helps the other lanes, then reports.
  void work(int index, int64_t finished) {
    for (int step = 1; step < width_; ++step) finished += drain(lanes_[(index + step) % width_]);
    unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  std::array<Lane, kMaxThreads> lanes_;
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) FunctionRef<void(int64_t)> body_;
  int width_ = 0;
  alignas(128) std::atomic<bool> busy_{false};
  int started_ = 1;  // lane 0 is the caller's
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

}  // namespace

void parallel_for(int64_t tasks, double nanoseconds, FunctionRef<void(int64_t)> body) {
  if (tasks <= 0) return;
  const HostUnlocked unlocked(nanoseconds >= kUnlockNanoseconds);
  const KernelFloatMode mode;
  const double worthwhile = std::min(nanoseconds / kShareNanoseconds, static_cast<double>(tasks));
  const auto width = static_cast<int>(std::min<double>(worthwhile, launch_width()));
  if (width > 1 && shared_pool().try_run(tasks, width, body)) return;
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

void parallel_ranges(int64_t count, double nanoseconds_each, FunctionRef<void(int64_t, int64_t)> body) {
  const auto length = static_cast<int64_t>(kRangeNanoseconds / std::max(nanoseconds_each, 0.01)) + 1;
  parallel_for(ceil_div(count, length), static_cast<double>(count) * nanoseconds_each,
               [&](int64_t task) { body(task * length, std::min(count, (task + 1) * length)); });
}

void expect_streams(std::span<const std::span<const std::byte>> regions, int streams) {
  size_t total = 0;
  for (const auto& region : regions) total += region.size() / streams;
  const int width = launch_width();
  size_t passed = 0;
  int lane = 1;
  for (const auto& region : regions) {
    for (; lane < width && total * lane / width < passed + region.size(); ++lane) {
      shared_pool().expect(lane, region.data() + (total * lane / width - passed));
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
