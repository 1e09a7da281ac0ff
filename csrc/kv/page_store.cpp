#include "kv/page_store.h"

#include "kernels/layout.h"
#include "runtime/error.h"

namespace budwood {

PageStore::PageStore(CacheLayout layout, int64_t max_bytes)
    : layout_(std::move(layout)), total_bytes_(max_bytes / layout_.page_bytes() * layout_.page_bytes()) {
  require(total_bytes_ > 0, Fault::kArgument, "a KV cache of ", max_bytes, " bytes cannot hold one page of ",
          layout_.page_bytes(), " bytes");
  const auto add_pool = [&](int64_t bytes) { pools_.emplace_back(bytes, bytes > 0 ? total_bytes_ : 1); };
  for (const CacheLayout::Group& group : layout_.groups()) add_pool(group.page_bytes);
  add_pool(layout_.recurrent_bytes());
}

int64_t PageStore::used_bytes() const {
  const std::scoped_lock lock(mutex_);
  return used_bytes_;
}

// Takes the lowest page that is still committed, which keeps the committed part small.
Page PageStore::allocate(Pool& pool) {
  std::unique_lock lock(mutex_);
  require(used_bytes_ + pool.page_bytes <= total_bytes_, Fault::kMemory, "the KV cache is full: all ",
          total_bytes_ / layout_.page_bytes(), " pages of ", kPageTokens, " tokens are in use");
  if (pool.free.empty()) {
    discard_free_pages(total_bytes_ - pool.page_bytes);  // what other pools have freed makes way
    committed_bytes_ += pool.page_bytes;
  }
  std::set<int64_t>& reusable = pool.free.empty() ? pool.discarded : pool.free;
  const int64_t index = reusable.empty() ? pool.touched++ : reusable.extract(reusable.begin()).value();
  used_bytes_ += pool.page_bytes;
  lock.unlock();
  return {pool.memory.data() + index * pool.page_bytes,
          [store = shared_from_this(), &pool, index](std::byte*) {
            const std::scoped_lock relock(store->mutex_);
            pool.free.insert(index);
            store->used_bytes_ -= pool.page_bytes;
          }};
}

void PageStore::discard_free_pages(int64_t committed_limit) {
  for (Pool& pool : pools_) {
    while (committed_bytes_ > committed_limit && !pool.free.empty()) {
      const int64_t index = pool.free.extract(std::prev(pool.free.end())).value();
      pool.memory.discard(index * pool.page_bytes, pool.page_bytes);
      pool.discarded.insert(index);
      committed_bytes_ -= pool.page_bytes;
    }
  }
}

void PageStore::trim() {
  const std::scoped_lock lock(mutex_);
  discard_free_pages(0);
}

}  // namespace budwood
