// The memory behind a cache: a pool for each kind of page, under one limit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <set>

#include "kv/layout.h"
#include "runtime/mapping.h"

namespace budwood {

// Returns to its pool when the last holder drops it.
using Page = std::shared_ptr<std::byte>;

class PageStore : public std::enable_shared_from_this<PageStore> {
 public:
  PageStore(CacheLayout layout, int64_t max_bytes);

  const CacheLayout& layout() const { return layout_; }
  int64_t total_bytes() const { return total_bytes_; }
  int64_t used_bytes() const;

  Page kv_page(size_t group) { return allocate(pools_[group]); }
  Page recurrent_page() { return allocate(pools_.back()); }

  // Gives the memory of free pages back to the system.
  void trim();

 private:
  // Address space for the whole limit, of which the system commits only what has been used.
  struct Pool {
    Pool(int64_t page_bytes, int64_t bytes) : page_bytes(page_bytes), memory(bytes, true) {}

    int64_t page_bytes;
    Mapping memory;
    int64_t touched = 0;          // pages from here on have never been allocated
    std::set<int64_t> free;       // and still committed
    std::set<int64_t> discarded;  // free, and no longer committed
  };

  Page allocate(Pool& pool);
  void discard_free_pages(int64_t committed_limit);

  CacheLayout layout_;
  int64_t total_bytes_;
  mutable std::mutex mutex_;
  std::deque<Pool> pools_;  // by group, then the recurrent one
  int64_t used_bytes_ = 0;
  int64_t committed_bytes_ = 0;
};

}  // namespace budwood
