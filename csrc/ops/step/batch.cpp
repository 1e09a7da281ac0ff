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
             const std::optional<std::vector<std::shared_ptr<Adapter>>>& adapters)
    : sequences_(tokens.size()) {
  const auto check_count = [&](const auto& list, const char* name) {
    if (list) {
      require(list->size() == tokens.size(), Fault::kArgument, "Batch: ", tokens.size(),
              " lists of tokens but ", list->size(), " ", name);
    }
  };
  check_count(sequences, "sequences");
  check_count(starts, "starts");
  check_count(adapters, "adapters");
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
  if (sequences && !tokens.empty()) reserve_pages(*sequences);
}

void Batch::reserve_pages(const std::vector<std::shared_ptr<KVSequence>>& sequences) {
  store_ = sequences.front()->store();
  try {
    for (size_t i = 0; i < sequences.size(); ++i) {
      require(sequences[i]->store() == store_, Fault::kArgument,
              "Batch: the sequences are in different KV caches");
      sequences_[i].page_table = sequences[i]->reserve(sequences_[i].tokens);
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

std::vector<const LowRank*> Batch::changes_by_row(int64_t site, int64_t rows) const {
  if (!adapts(site)) return {};
  require(rows == size() || rows == std::ssize(logit_rows_), Fault::kShape, "an adapted layer got ", rows,
          " rows, but its batch has ", size(), " tokens and ", logit_rows_.size(), " logit rows");
  std::vector<const LowRank*> changes(rows);
  size_t index = 0;
  for (int64_t row = 0; row < rows; ++row) {
    while (offsets_[index + 1] <= (rows == size() ? row : logit_rows_[row])) ++index;
    if (const auto& adapter = sequences_[index].adapter) changes[row] = adapter->find(site);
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

void Batch::check_cache(const KVCache& cache) const {
  require(sequences_.empty() || store_.get() == cache.store(), Fault::kArgument,
          "attention: the batch was not built on sequences of this KV cache");
  check_current();
}

void Batch::commit() const {
  if (store_ == nullptr) return;
  check_current();
  for (const Sequence& sequence : sequences_) sequence.kv.lock()->advance(sequence.tokens);
}

}  // namespace budwood
