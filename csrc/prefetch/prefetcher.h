#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/error.h"
#include "runtime/host_lock.h"
#include "runtime/thread_pool.h"

namespace budwood {

// Yields fetch(0) to fetch(count - 1) in order, while workers compute at most `depth` of them ahead.
// Idle workers sleep. With none, each item is fetched when it is asked for.
template <class Item>
class Prefetcher {
 public:
  Prefetcher(std::function<Item(int64_t)> fetch, int64_t count, int64_t workers, int64_t depth)
      : shared_(std::make_shared<Shared>()) {
    require(count >= 0 && workers >= 0 && workers <= 1024 && depth >= (workers > 0 ? 1 : 0), Fault::kArgument,
            "a prefetcher needs from 0 to 1024 workers and a depth of 1 or more, not ", workers, " and ",
            depth);
    shared_->fetch = std::move(fetch);
    shared_->count = count;
    shared_->slots.resize(std::clamp<int64_t>(std::min(depth, count), 1, kMaxDepth));
    try {
      while (std::ssize(workers_) < workers) workers_.emplace_back([shared = shared_] { work(*shared); });
    } catch (...) {
      close();
      throw;
    }
  }

  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher() { close(); }

  // The next item, or nothing at the end; a fetch's exception is thrown in its turn.
  // `poll` is called every so often during a wait, and may throw to abandon it.
  std::optional<Item> next(const std::function<void()>& poll) {
    Shared& s = *shared_;
    std::unique_lock lock(s.mutex);
    if (workers_.empty() && !s.ended()) {
      const int64_t index = s.delivered++;
      lock.unlock();
      return s.fetch(index);
    }
    while (!s.ended() && !s.head().ready()) {
      lock.unlock();  // never wait for the GIL while holding ours
      wait_for_item();
      poll();
      lock.lock();
    }
    if (s.ended()) return std::nullopt;
    Slot slot = std::exchange(s.head(), {});
    ++s.delivered;
    // Waking a thread costs more than a quick fetch does, so then wait until half of the queue is free.
    const int64_t depth = std::ssize(s.slots);
    const bool wake = !s.fetches_are_quick || 2 * (s.claimed - s.delivered) <= depth;
    lock.unlock();
    if (wake) s.not_full.notify_one();
    if (slot.error) std::rethrow_exception(slot.error);
    return std::move(slot.item);
  }

  // Waits for the fetches in progress, and drops what was fetched.
  void close() {
    std::unique_lock lock(shared_->mutex);
    shared_->closed = true;
    std::vector<std::thread> workers = std::exchange(workers_, {});
    lock.unlock();
    shared_->not_full.notify_all();
    shared_->not_empty.notify_all();
    {
      const HostUnlocked unlocked(!workers.empty());
      // A worker may itself drop the last reference, by running Python's garbage collector.
      for (std::thread& worker : workers)
        worker.get_id() == std::this_thread::get_id() ? worker.detach() : worker.join();
    }
    std::vector<Slot> dropped(shared_->slots.size());
    lock.lock();
    dropped.swap(shared_->slots);
    lock.unlock();
  }

 private:
  static constexpr int64_t kMaxDepth = 1 << 16;  // a larger one only means "no limit"

  struct Slot {
    std::optional<Item> item;
    std::exception_ptr error;

    bool ready() const { return item || error; }
  };

  struct Shared {
    std::function<Item(int64_t)> fetch;
    int64_t count = 0;
    std::mutex mutex;
    std::condition_variable not_full;
    std::condition_variable not_empty;
    std::vector<Slot> slots;  // item i waits in slot i % depth
    int64_t claimed = 0;
    int64_t delivered = 0;
    bool fetches_are_quick = false;
    bool closed = false;

    bool ended() const { return closed || delivered == count; }
    Slot& head() { return slots[delivered % slots.size()]; }
  };

  void wait_for_item() {
    const HostUnlocked unlocked;
    Shared& s = *shared_;
    std::unique_lock lock(s.mutex);
    s.not_empty.wait_for(lock, std::chrono::milliseconds(50), [&] { return s.ended() || s.head().ready(); });
  }

  static void work(Shared& s) {
    using Clock = std::chrono::steady_clock;
    set_thread_limit(1);  // the compute pool is the consumer's
    std::unique_lock lock(s.mutex);
    const auto has_room = [&] { return s.claimed - s.delivered < std::ssize(s.slots); };
    while (true) {
      s.not_full.wait(lock, [&] { return s.closed || has_room(); });
      if (s.closed || s.claimed == s.count) return;
      const int64_t index = s.claimed++;
      if (has_room() && !s.fetches_are_quick) s.not_full.notify_one();
      lock.unlock();
      const auto start = Clock::now();
      Slot slot;
      try {
        slot.item = s.fetch(index);
      } catch (const std::exception&) {
        slot.error = std::current_exception();
      }
      lock.lock();
      s.fetches_are_quick = Clock::now() - start < std::chrono::microseconds(20);
      s.slots[index % s.slots.size()] = std::move(slot);
      if (index == s.delivered) s.not_empty.notify_all();
    }
  }

  std::shared_ptr<Shared> shared_;
  std::vector<std::thread> workers_;
};

}  // namespace budwood
