#include "ops/step/batch.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>

namespace budwood {

Batch::Batch(const std::vector<std::vector<int64_t>>& tokens,
             const std::optional<std::vector<std::shared_ptr<KVSequence>>>& sequences,
             const std::optional<std::vector<int64_t>>& starts,
             const std::optional<std::vector<int64_t>>& logit_rows,
             const std::optional<std::vector<std::shared_ptr<Adapter>>>& adapters,
             const std::optional<std::vector<std::vector<int64_t>>>& checkpoints)
    : sequences_(tokens.size()), keeps_checkpoints_(checkpoints.has_value()) {
  const auto check_count = [&](const auto& list, const char* name) {
    if (list) {
      require(list->size() == tokens.size(), Fault::kArgument, "Batch: ", tokens.size(),
              " lists of tokens but ", list->size(), " ", name);
    }
  };
  check_count(sequences, "sequences");
  check_count(starts, "starts");
  check_count(adapters, "adapters");
  check_count(checkpoints, "lists of checkpoints");
  require(sequences || !checkpoints, Fault::kArgument, "Batch: checkpoints need `sequences`");
  require(!(sequences && starts), Fault::kArgument,
          "Batch: sequences know where they start; leave out `starts`");
  if (sequences) {
    const std::set distinct(sequences->begin(), sequences->end());
    require(distinct.size() == tokens.size() && !distinct.contains(nullptr), Fault::kArgument,
            "Batch: each list of tokens needs a KV sequence of its own");
  }

  for (size_t i = 0; i < tokens.size(); ++i) {
    Sequence& sequence = sequences_[i];
    sequence.first_row = size();
    sequence.tokens = std::ssize(tokens[i]);
    sequence.start = sequences ? (*sequences)[i]->length() : starts ? (*starts)[i] : 0;
    require(sequence.start >= 0 && sequence.start < INT32_MAX, Fault::kRange,
            "Batch: a sequence cannot start at ", sequence.start);
    if (adapters) sequence.adapter = (*adapters)[i];
    offsets_.push_back(size());
    tokens_.insert(tokens_.end(), tokens[i].begin(), tokens[i].end());
    for (int64_t t = 0; t < sequence.tokens; ++t) positions_.push_back(sequence.start + t);
    sequence_ids_[0].resize(tokens_.size(), static_cast<int64_t>(i));
  }
  offsets_.push_back(size());

  if (logit_rows) {
    logit_rows_ = *logit_rows;
    require(std::ranges::adjacent_find(logit_rows_, std::greater_equal()) == logit_rows_.end() &&
                (logit_rows_.empty() || (logit_rows_.front() >= 0 && logit_rows_.back() < size())),
            Fault::kRange, "Batch: logit_rows must ascend, and lie among the batch's ", size(), " tokens");
  } else {
    logit_rows_.resize(tokens_.size());
    std::iota(logit_rows_.begin(), logit_rows_.end(), 0);
  }
  for (const int64_t row : logit_rows_) sequence_ids_[1].push_back(sequence_ids_[0][row]);
  find_lengths(sequences);
  if (sequences && !tokens.empty())
    reserve_pages(*sequences, checkpoints.value_or(std::vector<std::vector<int64_t>>(tokens.size())));
}

// Sequences that share rows must treat them alike, so each takes the greatest of their lengths.
void Batch::find_lengths(const std::optional<std::vector<std::shared_ptr<KVSequence>>>& sequences) {
  int64_t shared = 0;
  for (size_t i = 0; i < sequences_.size(); ++i) {
    Sequence& each = sequences_[i];
    each.length = std::max(each.start + each.tokens, sequences ? (*sequences)[i]->planned_length : 0);
    if (!sequences && (i == 0 || each.start > 0)) shared = std::max(shared, each.length);
  }
  for (size_t i = 0; !sequences && i < sequences_.size(); ++i) {
    if (i == 0 || sequences_[i].start > 0) sequences_[i].length = shared;
  }
}

void Batch::reserve_pages(const std::vector<std::shared_ptr<KVSequence>>& sequences,
                          const std::vector<std::vector<int64_t>>& checkpoints) {
  store_ = sequences.front()->store();
  try {
    for (size_t i = 0; i < sequences.size(); ++i) {
      require(sequences[i]->store() == store_, Fault::kArgument,
              "Batch: the sequences are in different KV caches");
      sequences_[i].pages = sequences[i]->reserve(sequences_[i].tokens, checkpoints[i]);
      sequences_[i].kv = sequences[i];
      sequences_[i].version = sequences[i]->version();
    }
  } catch (...) {
    for (const auto& sequence : sequences) sequence->truncate(sequence->length());
    throw;
  }
}

bool Batch::adapts(int64_t site) const {
  return std::ranges::any_of(sequences_,
                             [&](const Sequence& s) { return s.adapter && s.adapter->find(site); });
}

std::vector<const LowRank*> Batch::changes_by_row(int64_t site, int64_t count,
                                                  std::optional<Rows> rows) const {
  if (!adapts(site)) return {};
  const auto ids = sequence_ids(rows.value_or(count == size() ? Rows::kTokens : Rows::kLogits));
  require(count == std::ssize(ids), Fault::kShape, "an adapted layer got ", count,
          " rows, but its batch has ", size(), " tokens and ", logit_rows_.size(), " logit rows");
  std::vector<const LowRank*> changes(count);
  for (int64_t row = 0; row < count; ++row) {
    if (const auto& adapter = sequences_[ids[row]].adapter) changes[row] = adapter->find(site);
  }
  return changes;
}

void Batch::check_current() const {
  for (const Sequence& sequence : sequences_) {
    const auto kv = sequence.kv.lock();
    require(kv != nullptr && kv->version() == sequence.version, Fault::kState,
            "this batch is out of date: one of its KV sequences has since been changed, or is no longer "
            "referred to");
  }
}

void Batch::check_state(const char* operation, const KVCache* cache) const {
  if (cache != nullptr) {
    require(sequences_.empty() || store_.get() == cache->store(), Fault::kArgument, operation,
            ": the batch was not built on sequences of this KV cache");
    return check_current();
  }
  for (const Sequence& each : sequences_) {
    const int64_t available = &each == &sequences_.front() ? 0 : sequences_.front().tokens;
    require(each.start <= available, Fault::kArgument, operation,
            ": without a KV cache, a sequence cannot start at ", each.start, ", since the batch holds only ",
            available, " tokens for it to continue");
  }
}

void Batch::commit() const {
  if (store_ == nullptr) return;
  check_current();
  for (const Sequence& sequence : sequences_) {
    const auto kv = sequence.kv.lock();
    kv->advance(sequence.tokens);
    if (!keeps_checkpoints_) kv->release_checkpoints();
  }
}

}  // namespace budwood
