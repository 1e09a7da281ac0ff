// Everything about a forward pass that changes from step to step. Operations take it whole, so that a
// recorded pass can be replayed on the next one.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kv/cache.h"
#include "ops/step/adapter.h"

namespace budwood {

// What the rows of a tensor stand for: every token of a batch, or those whose logits it asks for.
enum class Rows : uint8_t { kTokens, kLogits };

class Batch {
 public:
  struct Sequence {
    int64_t first_row = 0;
    int64_t tokens = 0;
    int64_t start = 0;   // the position of its first token
    int64_t length = 0;  // of the whole sequence, as far as it is known
    std::shared_ptr<const Adapter> adapter;

    // Weak, so that dropping a sequence frees its pages at once; the batch is then out of date.
    std::weak_ptr<KVSequence> kv;
    int64_t version = 0;
    StepPages pages;

    // Without a cache, the tokens before `start` are the batch's first rows.
    int64_t row_at(int64_t position) const {
      return position < start ? position : first_row + position - start;
    }
  };

  Batch(const std::vector<std::vector<int64_t>>& tokens,
        const std::optional<std::vector<std::shared_ptr<KVSequence>>>& sequences,
        const std::optional<std::vector<int64_t>>& starts,
        const std::optional<std::vector<int64_t>>& logit_rows,
        const std::optional<std::vector<std::shared_ptr<Adapter>>>& adapters,
        const std::optional<std::vector<std::vector<int64_t>>>& checkpoints = {});

  int64_t size() const { return std::ssize(tokens_); }
  std::span<const Sequence> sequences() const { return sequences_; }
  std::span<const int64_t> tokens() const { return tokens_; }
  std::span<const int64_t> positions() const { return positions_; }
  std::span<const int64_t> offsets() const { return offsets_; }
  std::span<const int64_t> logit_rows() const { return logit_rows_; }

  // The index of each row's sequence.
  std::span<const int64_t> sequence_ids(Rows rows) const { return sequence_ids_[static_cast<int>(rows)]; }

  bool adapts(int64_t site) const;

  // The change at `site` for each of a tensor's `count` rows; empty if none has one. A caller that does not
  // say what they are has a row for each token, or else for each logit row.
  std::vector<const LowRank*> changes_by_row(int64_t site, int64_t count, std::optional<Rows> rows) const;

  // Fails unless the sequences live in `cache` and are as they were when the batch was built. Without a
  // cache, the batch must hold every token that its sequences continue.
  void check_state(const char* operation, const KVCache* cache) const;

  void commit() const;

 private:
  void find_lengths(const std::optional<std::vector<std::shared_ptr<KVSequence>>>& sequences);
  void reserve_pages(const std::vector<std::shared_ptr<KVSequence>>& sequences,
                     const std::vector<std::vector<int64_t>>& checkpoints);
  void check_current() const;

  std::vector<Sequence> sequences_;
  std::vector<int64_t> tokens_;
  std::vector<int64_t> positions_;
  std::vector<int64_t> offsets_;
  std::vector<int64_t> logit_rows_;
  std::array<std::vector<int64_t>, 2> sequence_ids_;  // by Rows
  bool keeps_checkpoints_;
  std::shared_ptr<PageStore> store_;  // keeps the pages' addresses valid
};

}  // namespace budwood
