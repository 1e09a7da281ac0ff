#include "kv/cache.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "runtime/arithmetic.h"

namespace budwood {

KVSequence::KVSequence(std::shared_ptr<PageStore> store)
    : store_(std::move(store)), pages_(layout().groups().size()) {}

bool KVSequence::last_page_is_shared(size_t group) const {
  return length_ % kPageTokens != 0 && pages_[group][length_ / kPageTokens].use_count() > 1;
}

int64_t KVSequence::pages_needed(int64_t tokens, int64_t checkpoints) const {
  require(tokens >= 0 && tokens < INT32_MAX, Fault::kArgument, "cannot append ", tokens, " tokens");
  require(checkpoints >= 0 && checkpoints <= tokens, Fault::kArgument, tokens, " tokens cannot have ",
          checkpoints, " checkpoints");
  if (tokens == 0) return 0;
  // The first step also counts the second recurrent page, which every later one needs.
  __int128_t bytes =
      static_cast<__int128_t>(checkpoints + (length_ == 0 ? 2 : 1)) * layout().recurrent_bytes();
  for (size_t group = 0; group < pages_.size(); ++group) {
    const int64_t fresh = ceil_div(length_ + tokens, kPageTokens) - std::ssize(pages_[group]);
    bytes += static_cast<__int128_t>(std::max<int64_t>(fresh, 0) + (last_page_is_shared(group) ? 1 : 0)) *
             layout().groups()[group].page_bytes;
  }
  return static_cast<int64_t>((bytes + layout().page_bytes() - 1) / layout().page_bytes());
}

int64_t KVSequence::pages_to_reach(int64_t length, int64_t step) const {
  const int64_t peak = layout().peak_pages(length, step);
  int64_t held = recurrent_.empty() ? 0 : layout().recurrent_bytes();
  for (size_t group = 0; group < pages_.size(); ++group) {
    held += std::ranges::count_if(pages_[group], [](const Page& page) { return page != nullptr; }) *
            layout().groups()[group].page_bytes;
  }
  const int64_t at_once = pages_needed(std::max<int64_t>(length - length_, 0), 0);
  return std::min(at_once, std::max<int64_t>(peak - ceil_div(held, layout().page_bytes()), 0));
}

StepPages KVSequence::reserve(int64_t tokens, std::span<const int64_t> checkpoints) {
  require(restorable(length_) == length_, Fault::kState,
          "this sequence was given pages, but not the snapshot that goes with them");
  for (const int64_t length : checkpoints) {
    require(length > length_ && length <= length_ + tokens, Fault::kRange, "a checkpoint at ", length,
            " does not lie within a step from ", length_, " to ", length_ + tokens);
  }
  StepPages step;
  for (size_t group = 0; group < pages_.size(); ++group) {
    std::vector<Page>& pages = pages_[group];
    if (tokens > 0 && last_page_is_shared(group)) {
      Page copy = store_->kv_page(group);
      std::memcpy(copy.get(), pages[length_ / kPageTokens].get(), layout().groups()[group].page_bytes);
      pages[length_ / kPageTokens] = std::move(copy);
      ++version_;
    }
    while (std::ssize(pages) * kPageTokens < length_ + tokens) pages.push_back(store_->kv_page(group));
    std::ranges::transform(pages, step.page_tables.emplace_back(pages.size()).begin(), &Page::get);
  }
  if (layout().recurrent_bytes() == 0 || tokens == 0) return step;

  // Any later states belong to a step that was not committed.
  if (std::erase_if(recurrent_, [&](const auto& entry) { return entry.first > length_; }) > 0) ++version_;
  if (length_ > 0) step.recurrent = recurrent_.at(length_).get();
  step.checkpoints[length_ + tokens] = nullptr;
  for (const int64_t length : checkpoints) step.checkpoints[length] = nullptr;
  for (auto& [length, address] : step.checkpoints)
    address = recurrent_.emplace(length, store_->recurrent_page()).first->second.get();
  return step;
}

void KVSequence::advance(int64_t tokens) {
  length_ += tokens;
  ++version_;
}

// Pages are freed from the front, so if the first that is read is there, they all are.
bool KVSequence::has_windows_at(int64_t length) const {
  for (size_t group = 1; group < pages_.size(); ++group) {
    const int64_t first = layout().groups()[group].first_page(length);
    if (first * kPageTokens < length && pages_[group][first] == nullptr) return false;
  }
  return true;
}

int64_t KVSequence::restorable(int64_t length) const {
  require(length >= 0 && length <= length_, Fault::kRange, "cannot truncate a sequence of ", length_,
          " tokens to ", length);
  if (layout().recurrent_bytes() > 0) {
    const auto later = recurrent_.upper_bound(length);
    length = later == recurrent_.begin() ? 0 : std::prev(later)->first;
  }
  return has_windows_at(length) ? length : 0;
}

void KVSequence::truncate(int64_t length) {
  if (const int64_t nearest = length == length_ ? length : restorable(length); nearest != length) {
    fail(Fault::kState, "cannot truncate a sequence to ", length,
         " tokens, since its windowed or recurrent state there was not kept; the nearest is ", nearest);
  }
  cut(length);
}

void KVSequence::cut(int64_t length) {
  length_ = length;
  for (std::vector<Page>& pages : pages_) pages.resize(ceil_div(length, kPageTokens));
  recurrent_.erase(recurrent_.upper_bound(length), recurrent_.end());
  ++version_;
}

void KVSequence::release_history() {
  for (size_t group = 1; group < pages_.size(); ++group) {
    std::vector<Page>& pages = pages_[group];
    for (int64_t i = layout().groups()[group].first_page(length_); i-- > 0 && pages[i] != nullptr;)
      pages[i].reset();
  }
  release_checkpoints();
}

void KVSequence::release_checkpoints() {
  recurrent_.erase(recurrent_.begin(), recurrent_.lower_bound(length_));
}

std::shared_ptr<KVSequence> KVSequence::fork() const {
  auto copy = std::make_shared<KVSequence>(store_);
  copy->pages_ = pages_;
  copy->recurrent_ = recurrent_;
  copy->planned_length = planned_length;
  copy->cut(length_);
  return copy;
}

KVPage KVSequence::page(int64_t index) const {
  require(index >= 0 && index < length_ / kPageTokens, Fault::kRange, "a sequence of ", length_,
          " tokens has no full page ", index);
  return {pages_[0][index], store_};
}

std::optional<KVSnapshot> KVSequence::snapshot(int64_t length) const {
  require(length % kPageTokens == 0, Fault::kArgument, "a snapshot lies at the end of a page, not at ",
          length);
  if (restorable(length) != length) return std::nullopt;
  KVSnapshot snapshot = {length, {{}}, recurrent_.contains(length) ? recurrent_.at(length) : nullptr, store_};
  for (size_t group = 1; group < pages_.size(); ++group) {
    snapshot.windows.emplace_back(pages_[group].begin() + layout().groups()[group].first_page(length),
                                  pages_[group].begin() + length / kPageTokens);
  }
  return snapshot;
}

void KVSequence::append_page(const KVPage& page) {
  require(page.store == store_, Fault::kArgument, "this page belongs to another KV cache");
  require(length_ % kPageTokens == 0, Fault::kState, "a page cannot follow ", length_,
          " tokens, which is not a multiple of ", kPageTokens);
  cut(length_);
  for (std::vector<Page>& pages : std::span(pages_).subspan(1)) {
    if (!pages.empty() && pages.back() != nullptr) std::ranges::fill(pages, nullptr);
    pages.emplace_back();
  }
  pages_[0].push_back(page.memory);
  advance(kPageTokens);
}

void KVSequence::restore(const KVSnapshot& snapshot) {
  require(snapshot.store == store_, Fault::kArgument, "this snapshot belongs to another KV cache");
  require(snapshot.length == length_, Fault::kState, "a snapshot of ", snapshot.length,
          " tokens does not fit a sequence of ", length_);
  cut(length_);
  for (size_t group = 1; group < pages_.size(); ++group)
    std::ranges::copy_backward(snapshot.windows[group], pages_[group].end());
  if (snapshot.recurrent != nullptr) recurrent_[length_] = snapshot.recurrent;
}

int64_t KVCache::pages_used_without(const std::vector<const KVPage*>& pages,
                                    const std::vector<const KVSnapshot*>& snapshots) const {
  int64_t used = store_->used_bytes();
  std::unordered_map<const std::byte*, int64_t> dropped;
  const auto drop = [&](const Page& page, int64_t bytes) {
    if (bytes > 0 && page != nullptr && ++dropped[page.get()] == page.use_count()) used -= bytes;
  };
  const auto check = [&](const auto* held) {
    require(held != nullptr && held->store == store_, Fault::kArgument,
            "these pages are not of this KV cache");
  };
  for (const KVPage* page : pages) {
    check(page);
    drop(page->memory, layout().groups()[0].page_bytes);
  }
  for (const KVSnapshot* snapshot : snapshots) {
    check(snapshot);
    drop(snapshot->recurrent, layout().recurrent_bytes());
    for (size_t group = 1; group < snapshot->windows.size(); ++group) {
      for (const Page& page : snapshot->windows[group]) drop(page, layout().groups()[group].page_bytes);
    }
  }
  return ceil_div(used, page_bytes());
}

PagedHead KVCache::head(const StepPages& pages, const CacheLayout::Layer& layer, int64_t kv_head) const {
  return {pages.page_tables[layer.group].data(), layer.offset + kv_head * layer.head_bytes, layout().format(),
          layer.head_dim, layer.padded_dim};
}

}  // namespace budwood
