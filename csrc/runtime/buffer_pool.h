// The pool that every tensor and scratch buffer is drawn from. Safe to use from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace budwood {

// Uninitialised memory, aligned to a cache line, that returns to the pool by itself.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t bytes);
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(size_class_, other.size_class_);
    return *this;
  }
  ~Buffer();

  template <class T>
  static Buffer of(int64_t count) {
    return Buffer(count * static_cast<int64_t>(sizeof(T)));
  }

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  int64_t bytes_ = 0;
  int size_class_ = 0;
};

struct PoolSettings {
  int64_t max_bytes = int64_t{4} << 30;  // these three limit what is cached, never what is live
  int64_t max_buffers = 10'000;
  int64_t max_per_class = 100;
  double idle_seconds = 300;
  double collect_seconds = 60;  // checked whenever a buffer returns: the pool has no thread
};

struct PoolStats {
  struct SizeClass {
    int64_t bytes = 0;
    int64_t hits = 0;
    int64_t misses = 0;
    int64_t cached = 0;
  };

  int64_t hits = 0;
  int64_t misses = 0;
  int64_t live_bytes = 0;
  int64_t requested_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t cached_bytes = 0;
  int64_t live_buffers = 0;
  int64_t cached_buffers = 0;
  int64_t collections = 0;
  int64_t releases = 0;
  std::vector<SizeClass> classes;  // those that have been used
};

PoolSettings pool_settings();
void pool_configure(const PoolSettings& settings);
PoolStats pool_stats();
void pool_reset_stats();

// Release the idle buffers, or all cached ones, and return their bytes.
int64_t pool_collect();
int64_t pool_clear();

}  // namespace budwood
