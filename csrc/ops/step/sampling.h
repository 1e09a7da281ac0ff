// Passes over the vocabulary, on logits [rows, vocabulary].
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "tensor/tensor.h"

namespace budwood {

// The filters apply in this order, as in transformers. Tokens that tie at a filter's edge all stay.
struct Sampler {
  Sampler(double temperature, int64_t top_k, double top_p, double min_p, uint64_t seed, uint64_t stream);

  float temperature;  // 0: greedy
  int64_t top_k;      // 0: all
  float top_p;
  float min_p;
  uint64_t key;
};

// A token for each (row, sampler, position), or -1 for a row with a NaN, +inf or nothing finite.
std::vector<int64_t> choose_tokens(const Tensor& logits,
                                   const std::vector<std::tuple<int64_t, Sampler, int64_t>>& samples);

Tensor token_probabilities(const Tensor& logits, int64_t row, const Sampler& sampler);
std::vector<double> log_normalizers(const Tensor& logits, const std::vector<int64_t>& rows);
std::vector<int64_t> top_tokens(const Tensor& logits, int64_t row, int64_t count);

}  // namespace budwood
