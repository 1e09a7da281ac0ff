#include "kv/cache.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>

#include "runtime/arithmetic.h"
#include "runtime/mapping.h"

namespace budwood {

// Address space for every page, of which the system commits only what has been used.
class PageStore : public std::enable_shared_from_this<PageStore> {
 public:
  PageStore(int64_t page_bytes, int64_t pages)
      : page_bytes_(page_bytes), pages_(pages), memory_(page_bytes * pages, true) {}

  int64_t page_bytes() const { return page_bytes_; }
  int64_t total_pages() const { return pages_; }

  int64_t free_pages() const {
    const std::scoped_lock lock(mutex_);
    return pages_ - touched_ + static_cast<int64_t>(free_list_.size());
  }

  // The lowest free page, which keeps the committed part small.
  std::shared_ptr<std::byte> allocate() {
    std::unique_lock lock(mutex_);
    require(!free_list_.empty() || touched_ < pages_, Fault::kMemory, "the KV cache is full: all ", pages_,
            " pages of ", kPageTokens, " tokens are in use");
    const int64_t index = free_list_.empty() ? touched_++ : free_list_.extract(free_list_.begin()).value();
    lock.unlock();
    return {memory_.data() + index * page_bytes_, [store = shared_from_this(), index](std::byte*) {
              const std::scoped_lock relock(store->mutex_);
              store->free_list_.insert(index);
            }};
  }

  void trim() const {
    const std::scoped_lock lock(mutex_);
    for (const int64_t index : free_list_) memory_.discard(index * page_bytes_, page_bytes_);
  }

 private:
  int64_t page_bytes_;
  int64_t pages_;
  Mapping memory_;
  mutable std::mutex mutex_;
  int64_t touched_ = 0;  // pages from here on have never been allocated
  std::set<int64_t> free_list_;
};

bool KVSequence::last_page_is_shared() const {
  return length_ % kPageTokens != 0 && pages_[length_ / kPageTokens].use_count() > 1;
}

int64_t KVSequence::pages_needed(int64_t tokens) const {
  require(tokens >= 0 && tokens < INT32_MAX, Fault::kArgument, "cannot append ", tokens, " tokens");
  const int64_t fresh = ceil_div(length_ + tokens, kPageTokens) - std::ssize(pages_);
  return std::max<int64_t>(fresh, 0) + (tokens > 0 && last_page_is_shared() ? 1 : 0);
}

std::vector<std::byte*> KVSequence::reserve(int64_t tokens) {
  if (tokens > 0 && last_page_is_shared()) {
    std::shared_ptr<std::byte>& last = pages_[length_ / kPageTokens];
    std::shared_ptr<std::byte> copy = store_->allocate();
    std::memcpy(copy.get(), last.get(), store_->page_bytes());
    last = std::move(copy);
    ++version_;
  }
  while (std::ssize(pages_) * kPageTokens < length_ + tokens) pages_.push_back(store_->allocate());
  std::vector<std::byte*> addresses(pages_.size());
  std::ranges::transform(pages_, addresses.begin(), [](const auto& page) { return page.get(); });
  return addresses;
}

void KVSequence::advance(int64_t tokens) {
  length_ += tokens;
  ++version_;
}

void KVSequence::truncate(int64_t length) {
  require(length >= 0 && length <= length_, Fault::kRange, "cannot truncate a sequence of ", length_,
          " tokens to ", length);
  length_ = length;
  pages_.resize(ceil_div(length, kPageTokens));
  ++version_;
}

std::shared_ptr<KVSequence> KVSequence::fork() const {
  auto copy = std::make_shared<KVSequence>(store_);
  copy->pages_.assign(pages_.begin(), pages_.begin() + ceil_div(length_, kPageTokens));
  copy->length_ = length_;
  return copy;
}

KVPage KVSequence::page(int64_t index) const {
  require(index >= 0 && index < length_ / kPageTokens, Fault::kRange, "a sequence of ", length_,
          " tokens has no full page ", index);
  return {pages_[index], store_.get()};
}

void KVSequence::append_page(const KVPage& page) {
  require(page.store == store_.get(), Fault::kArgument, "this page belongs to another KV cache");
  require(length_ % kPageTokens == 0, Fault::kState, "a page cannot follow ", length_,
          " tokens, which is not a multiple of ", kPageTokens);
  truncate(length_);
  pages_.push_back(page.memory);
  advance(kPageTokens);
}

KVCache::KVCache(int64_t layers, int64_t kv_heads, int64_t head_dim, DType dtype, int64_t max_bytes)
    : layers_(layers), kv_heads_(kv_heads), head_dim_(head_dim), dtype_(dtype) {
  constexpr int64_t kMost = 1 << 16;
  require(layers >= 1 && layers <= kMost && kv_heads >= 1 && kv_heads <= kMost && head_dim >= 1 &&
              head_dim <= kMaxHeadDim,
          Fault::kArgument, "a KV cache needs from 1 to ", kMost,
          " layers and heads, and a head_dim from 1 to ", kMaxHeadDim, ", not ", layers, ", ", kv_heads,
          " and ", head_dim);
  require(dtype == DType::kFloat16 || dtype == DType::kFloat32, Fault::kDType,
          "a KV cache holds float16 or float32, not ", dtype);
  require(max_bytes >= page_bytes(), Fault::kArgument, "a KV cache of ", max_bytes,
          " bytes cannot hold one page of ", page_bytes(), " bytes");
  store_ = std::make_shared<PageStore>(page_bytes(), max_bytes / page_bytes());
}

int64_t KVCache::padded_dim() const { return round_up(head_dim_, kMaxPanelWidth); }
int64_t KVCache::head_bytes() const { return 2 * kPageTokens * padded_dim() * size_of(dtype_); }
int64_t KVCache::total_pages() const { return store_->total_pages(); }
int64_t KVCache::free_pages() const { return store_->free_pages(); }
void KVCache::trim() const { store_->trim(); }

PagedHead KVCache::head(std::span<std::byte* const> pages, int64_t layer, int64_t kv_head) const {
  return {pages.data(), (layer * kv_heads_ + kv_head) * head_bytes(),
          dtype_ == DType::kFloat16 ? Format::kF16 : Format::kF32, head_dim_, padded_dim()};
}

}  // namespace budwood
