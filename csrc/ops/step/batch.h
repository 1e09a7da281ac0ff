// Everything about a forward pass that changes from step to step. Operations take it whole, so that a
// recorded pass can be replayed on the next one.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kv/cache.h"
#include "ops/step/adapter.h"

namespace budwood {

class Batch {
 public:
  struct Sequence {
    int64_t first_row = 0;
    int64_t tokens = 0;
    int64_t start = 0;  // the position of its first token
    std::shared_ptr<const Adapter> adapter;

    // Weak, so that dropping a sequence frees its pages at once; the batch is then out of date.
    std::weak_ptr<KVSequence> kv;
    int64_t version = 0;
    std::vector<std::byte*> page_table;
  };

  Batch(const std::vector<std::vector<int64_t>>& tokens,
        const std::optional<std::vector<std::shared_ptr<KVSequence>>>& sequences,
        const std::optional<std::vector<int64_t>>& starts,
        const std::optional<std::vector<int64_t>>& logit_rows,
        const std::optional<std::vector<std::shared_ptr<Adapter>>>& adapters);

  int64_t size() const { return std::ssize(tokens_); }
  std::span<const Sequence> sequences() const { return sequences_; }
  std::span<const int64_t> tokens() const { return tokens_; }
  std::span<const int64_t> positions() const { return positions_; }
  std::span<const int64_t> offsets() const { return offsets_; }
  std::span<const int64_t> logit_rows() const { return logit_rows_; }

  bool adapts(int64_t site) const;

  // The change at `site` for each of `rows` rows, which are the tokens or the logit rows; empty if none has
  // one.
  std::vector<const LowRank*> changes_by_row(int64_t site, int64_t rows) const;

  // Fails unless the sequences live in `cache` and are as they were when the batch was built.
  void check_cache(const KVCache& cache) const;

  void commit() const;

 private:
  void reserve_pages(const std::vector<std::shared_ptr<KVSequence>>& sequences);
  void check_current() const;

  std::vector<Sequence> sequences_;
  std::vector<int64_t> tokens_;
  std::vector<int64_t> positions_;
  std::vector<int64_t> offsets_;
  std::vector<int64_t> logit_rows_;
  std::shared_ptr<PageStore> store_;  // keeps the pages' addresses valid
};

}  // namespace budwood
