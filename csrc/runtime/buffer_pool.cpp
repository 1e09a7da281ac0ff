#include "runtime/buffer_pool.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <new>

#include "runtime/error.h"
#include "runtime/mapping.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes)
#endif

namespace budwood {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kLargestBuffer = int64_t{1} << 48;
constexpr int64_t kMappedFrom = int64_t{4} << 20;  // smaller buffers would waste too much of a huge page
constexpr int64_t kSlackBytes = int64_t{2} << 20;  // small programs may cache this much beyond their peak
constexpr int kClassesAbove = 2;                   // a ragged batch may borrow a slightly larger buffer

// Sizes are 64, 128, 192 and 256, then four to each doubling: at most a fifth of a buffer is unused.
constexpr int class_of(int64_t bytes) {
  const auto lines = static_cast<uint64_t>((bytes - 1) / kAlignment);
  const int shift = std::max(0, static_cast<int>(std::bit_width(lines)) - 3);
  return 4 * shift + static_cast<int>(lines >> shift);
}

constexpr int64_t bytes_of(int size_class) {
  const int shift = std::max(0, size_class / 4 - 1);
  return kAlignment * (size_class - 4 * shift + 1) << shift;
}

constexpr int kClasses = class_of(kLargestBuffer) + 1 + kClassesAbove;
static_assert(bytes_of(class_of(1)) == 64 && bytes_of(class_of(512)) == 512 &&
              bytes_of(class_of(513)) == 640);

// Aligned by hand, with malloc's own pointer just before the data. glibc's aligned_alloc does not reuse a
// freed block for the same size, so with it the heap grows at every eviction.
void* system_allocate(int64_t bytes) {
  if (bytes >= kMappedFrom) return map_memory(bytes);
  auto* block = static_cast<std::byte*>(std::malloc(bytes + kAlignment));
  if (block == nullptr) return nullptr;
  void* data = block + kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment;
  static_cast<void**>(data)[-1] = block;
  return data;
}

void system_free(void* data, int64_t bytes) {
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
  if (bytes >= kMappedFrom) return unmap_memory(static_cast<std::byte*>(data), bytes);
  std::free(static_cast<void**>(data)[-1]);
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A cached buffer holds its own bookkeeping, so returning one never allocates.
struct Cached {
  struct Links {
    Cached* older = nullptr;
    Cached* newer = nullptr;
  };
  Links in_pool;
  Links in_class;
  int size_class = 0;
  double since = 0;
};
static_assert(sizeof(Cached) <= kAlignment);

template <Cached::Links Cached::* kLinks>
struct AgeList {
  Cached* oldest = nullptr;
  Cached* newest = nullptr;

  void push(Cached* item) {
    item->*kLinks = {newest, nullptr};
    (newest != nullptr ? (newest->*kLinks).newer : oldest) = item;
    newest = item;
  }

  void remove(Cached* item) {
    const auto [older, newer] = item->*kLinks;
    (older != nullptr ? (older->*kLinks).newer : oldest) = newer;
    (newer != nullptr ? (newer->*kLinks).older : newest) = older;
  }
};

// Every method needs `mutex` held.
struct Pool {
  struct SizeClass : PoolStats::SizeClass {
    AgeList<&Cached::in_class> buffers;
  };

  std::mutex mutex;
  PoolSettings settings;
  PoolStats stats;
  AgeList<&Cached::in_pool> buffers;
  std::array<SizeClass, kClasses> classes;
  double last_collection = seconds_now();

  // The newest buffer that fits, since it is the likeliest to be in the CPU's cache.
  Cached* reuse(int wanted) {
    const int last = wanted + (bytes_of(wanted) >= 4096 ? kClassesAbove : 0);
    for (int size_class = wanted; size_class <= last; ++size_class) {
      if (Cached* item = classes[size_class].buffers.newest) {
        unlink(item);
        return item;
      }
    }
    return nullptr;
  }

  // Evicts until live plus cached bytes stay within a sixteenth above the live peak.
  void* allocate(int64_t bytes) {
    const int64_t live = stats.live_bytes + bytes;
    const int64_t peak = std::max(stats.peak_bytes, live);
    evict_while([&] { return live + stats.cached_bytes > peak + peak / 16 + kSlackBytes; });
    if (void* data = system_allocate(bytes)) return data;
    evict_while([] { return true; });
    return system_allocate(bytes);
  }

  void cache(void* data, int size_class, double now) {
    auto* item = new (data) Cached{{}, {}, size_class, now};
    buffers.push(item);
    classes[size_class].buffers.push(item);
    ++classes[size_class].cached;
    ++stats.cached_buffers;
    stats.cached_bytes += bytes_of(size_class);
    if (bytes_of(size_class) > settings.max_bytes) evict(item);  // rather than everything else first
    enforce_limits(classes[size_class]);
    if (now - last_collection >= settings.collect_seconds) collect(now);
  }

  void enforce_limits(SizeClass& size_class) {
    while (size_class.cached > settings.max_per_class) evict(size_class.buffers.oldest);
    evict_while([&] {
      return stats.cached_bytes > settings.max_bytes || stats.cached_buffers > settings.max_buffers;
    });
  }

  int64_t collect(double now) {
    last_collection = now;
    ++stats.collections;
    return evict_while([&] { return now - buffers.oldest->since >= settings.idle_seconds; });
  }

  template <class Condition>
  int64_t evict_while(const Condition& condition) {
    const int64_t before = stats.cached_bytes;
    while (buffers.oldest != nullptr && condition()) evict(buffers.oldest);
    return before - stats.cached_bytes;
  }

  void evict(Cached* item) {
    unlink(item);
    ++stats.releases;
    system_free(item, bytes_of(item->size_class));
  }

  void unlink(Cached* item) {
    buffers.remove(item);
    classes[item->size_class].buffers.remove(item);
    --classes[item->size_class].cached;
    --stats.cached_buffers;
    stats.cached_bytes -= bytes_of(item->size_class);
  }
};

// Never destroyed: tensors may die after static destructors have run.
Pool& pool() {
  static Pool* const instance = [] {
    const auto unlock = [] { pool().mutex.unlock(); };
    auto* created = new Pool;
    pthread_atfork([] { pool().mutex.lock(); }, unlock, unlock);
    return created;
  }();
  return *instance;
}

}  // namespace

Buffer::Buffer(int64_t bytes) : bytes_(bytes) {
  require(bytes >= 0 && bytes <= kLargestBuffer, Fault::kMemory, "cannot allocate ", bytes, " bytes");
  Pool& p = pool();
  const int wanted = class_of(std::max<int64_t>(bytes, 1));
  const std::scoped_lock lock(p.mutex);
  if (Cached* item = p.reuse(wanted)) {
    data_ = item;
    size_class_ = item->size_class;
    ++p.stats.hits;
    ++p.classes[wanted].hits;
  } else {
    data_ = p.allocate(bytes_of(wanted));
    require(data_ != nullptr, Fault::kMemory, "cannot allocate ", bytes, " bytes");
    size_class_ = wanted;
    ++p.stats.misses;
    ++p.classes[wanted].misses;
  }
  ++p.stats.live_buffers;
  p.stats.requested_bytes += bytes;
  p.stats.live_bytes += bytes_of(size_class_);
  p.stats.peak_bytes = std::max(p.stats.peak_bytes, p.stats.live_bytes);
  ASAN_POISON_MEMORY_REGION(data_, bytes_of(size_class_));
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
}

Buffer::~Buffer() {
  if (data_ == nullptr) return;
  ASAN_POISON_MEMORY_REGION(data_, bytes_of(size_class_));
  ASAN_UNPOISON_MEMORY_REGION(data_, sizeof(Cached));
  Pool& p = pool();
  const double now = seconds_now();
  const std::scoped_lock lock(p.mutex);
  --p.stats.live_buffers;
  p.stats.requested_bytes -= bytes_;
  p.stats.live_bytes -= bytes_of(size_class_);
  p.cache(data_, size_class_, now);
}

PoolSettings pool_settings() {
  const std::scoped_lock lock(pool().mutex);
  return pool().settings;
}

void pool_configure(const PoolSettings& settings) {
  require(settings.max_bytes >= 0 && settings.max_buffers >= 0 && settings.max_per_class >= 0 &&
              settings.idle_seconds >= 0 && settings.collect_seconds >= 0,
          Fault::kArgument, "the pool's limits and times must be zero or more");
  Pool& p = pool();
  const std::scoped_lock lock(p.mutex);
  p.settings = settings;
  for (Pool::SizeClass& size_class : p.classes) p.enforce_limits(size_class);
}

PoolStats pool_stats() {
  Pool& p = pool();
  const std::scoped_lock lock(p.mutex);
  PoolStats stats = p.stats;
  for (int i = 0; i < kClasses; ++i) {
    const Pool::SizeClass& c = p.classes[i];
    if (c.hits + c.misses + c.cached > 0) stats.classes.push_back({bytes_of(i), c.hits, c.misses, c.cached});
  }
  return stats;
}

void pool_reset_stats() {
  Pool& p = pool();
  const std::scoped_lock lock(p.mutex);
  p.stats.hits = p.stats.misses = p.stats.collections = p.stats.releases = 0;
  p.stats.peak_bytes = p.stats.live_bytes;
  for (Pool::SizeClass& size_class : p.classes) size_class.hits = size_class.misses = 0;
}

int64_t pool_collect() {
  const std::scoped_lock lock(pool().mutex);
  return pool().collect(seconds_now());
}

int64_t pool_clear() {
  const std::scoped_lock lock(pool().mutex);
  return pool().evict_while([] { return true; });
}

}  // namespace budwood
