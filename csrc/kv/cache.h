// The paged KV cache. Pages are reference-counted, so none can leak: sequences, forks and the prefix cache
// just hold them, and a page that is shared is copied before it is written.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/dtype.h"

namespace budwood {

class PageStore;

struct KVPage {
  std::shared_ptr<std::byte> memory;
  const PageStore* store;
};

class KVSequence {
 public:
  explicit KVSequence(std::shared_ptr<PageStore> store) : store_(std::move(store)) {}

  int64_t length() const { return length_; }
  const std::shared_ptr<PageStore>& store() const { return store_; }

  // Changes whenever a Batch that was built on this sequence becomes out of date.
  int64_t version() const { return version_; }

  int64_t pages_needed(int64_t tokens) const;

  // Makes room for more tokens, and returns the page table.
  std::vector<std::byte*> reserve(int64_t tokens);
  void advance(int64_t tokens);
  void truncate(int64_t length);

  std::shared_ptr<KVSequence> fork() const;
  KVPage page(int64_t index) const;
  void append_page(const KVPage& page);

 private:
  bool last_page_is_shared() const;

  std::shared_ptr<PageStore> store_;
  std::vector<std::shared_ptr<std::byte>> pages_;
  int64_t length_ = 0;
  std::atomic<int64_t> version_ = 0;
};

// A handle: copies refer to the same pages.
class KVCache {
 public:
  KVCache(int64_t layers, int64_t kv_heads, int64_t head_dim, DType dtype, int64_t max_bytes);

  int64_t layers() const { return layers_; }
  int64_t kv_heads() const { return kv_heads_; }
  int64_t head_dim() const { return head_dim_; }
  int64_t padded_dim() const;
  const PageStore* store() const { return store_.get(); }

  int64_t page_bytes() const { return layers_ * kv_heads_ * head_bytes(); }
  int64_t total_pages() const;
  int64_t free_pages() const;
  void trim() const;

  std::shared_ptr<KVSequence> sequence() const { return std::make_shared<KVSequence>(store_); }
  PagedHead head(std::span<std::byte* const> pages, int64_t layer, int64_t kv_head) const;

 private:
  int64_t head_bytes() const;

  int64_t layers_;
  int64_t kv_heads_;
  int64_t head_dim_;
  DType dtype_;
  std::shared_ptr<PageStore> store_;
};

}  // namespace budwood
