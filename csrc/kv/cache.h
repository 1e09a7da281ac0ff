// The paged cache of sequences' state. Pages are reference-counted, so none can leak: sequences, forks and
// the prefix cache just hold them. A KV page that is shared is copied before it is written. A recurrent page
// is written once: a step reads the state from one page and leaves it in another.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "kv/page_store.h"

namespace budwood {

// A full page of the layers that have no window.
struct KVPage {
  Page memory;
  std::shared_ptr<const PageStore> store;
};

// What else a sequence needs in order to go on from the end of a page.
struct KVSnapshot {
  int64_t length;
  std::vector<std::vector<Page>> windows;  // by group, from its first page that is still read
  Page recurrent;
  std::shared_ptr<const PageStore> store;
};

// Where one step reads and writes a sequence's state.
struct StepPages {
  std::vector<std::vector<std::byte*>> page_tables;  // by group; null where a window has passed
  const std::byte* recurrent = nullptr;              // before the step; null at a sequence's start
  std::map<int64_t, std::byte*> checkpoints;         // the recurrent state after so many tokens in all
};

class KVSequence {
 public:
  explicit KVSequence(std::shared_ptr<PageStore> store);

  int64_t length() const { return length_; }
  const std::shared_ptr<PageStore>& store() const { return store_; }

  // Changes whenever a Batch that was built on this sequence becomes out of date.
  int64_t version() const { return version_; }

  // For a step of so many tokens, with so many checkpoints before its end.
  int64_t pages_needed(int64_t tokens, int64_t checkpoints) const;

  // For steps of at most `step` tokens, with the history released after each.
  int64_t pages_to_reach(int64_t length, int64_t step) const;

  // Makes room for more tokens, and for the recurrent state at their end and at each length in `checkpoints`.
  StepPages reserve(int64_t tokens, std::span<const int64_t> checkpoints = {});
  void advance(int64_t tokens);

  // The greatest length up to this one that `truncate` can return to.
  int64_t restorable(int64_t length) const;
  void truncate(int64_t length);

  // Frees what only a rollback would need: earlier recurrent states, or those and the pages behind windows.
  void release_checkpoints();
  void release_history();

  // How long the sequence is known to become. LongRoPE turns all of a long sequence's tokens another way.
  int64_t planned_length = 0;

  std::shared_ptr<KVSequence> fork() const;

  // The prefix cache takes pages and a snapshot from one sequence, and hands them to an empty one.
  KVPage page(int64_t index) const;
  std::optional<KVSnapshot> snapshot(int64_t length) const;
  void append_page(const KVPage& page);
  void restore(const KVSnapshot& snapshot);

 private:
  const CacheLayout& layout() const { return store_->layout(); }
  bool last_page_is_shared(size_t group) const;
  bool has_windows_at(int64_t length) const;
  void cut(int64_t length);

  std::shared_ptr<PageStore> store_;
  std::vector<std::vector<Page>> pages_;  // by group
  std::map<int64_t, Page> recurrent_;     // by length
  int64_t length_ = 0;
  std::atomic<int64_t> version_ = 0;
};

// A handle: copies refer to the same pages.
class KVCache {
 public:
  KVCache(const CacheLayout& layout, int64_t max_bytes)
      : store_(std::make_shared<PageStore>(layout, max_bytes)) {}

  // For layers that are all alike.
  KVCache(int64_t layers, int64_t kv_heads, int64_t head_dim, DType dtype, int64_t max_bytes)
      : KVCache({std::vector<LayerState>(layers, {kv_heads, head_dim}), dtype}, max_bytes) {}

  const PageStore* store() const { return store_.get(); }
  const CacheLayout& layout() const { return store_->layout(); }

  int64_t page_bytes() const { return layout().page_bytes(); }
  int64_t total_pages() const { return store_->total_bytes() / page_bytes(); }
  int64_t free_pages() const { return (store_->total_bytes() - store_->used_bytes()) / page_bytes(); }
  void trim() const { store_->trim(); }

  // The pages that would still be in use if these were dropped.
  int64_t pages_used_without(const std::vector<const KVPage*>& pages,
                             const std::vector<const KVSnapshot*>& snapshots) const;

  std::shared_ptr<KVSequence> sequence() const { return std::make_shared<KVSequence>(store_); }
  PagedHead head(const StepPages& pages, const CacheLayout::Layer& layer, int64_t kv_head) const;

 private:
  std::shared_ptr<PageStore> store_;
};

}  // namespace budwood
