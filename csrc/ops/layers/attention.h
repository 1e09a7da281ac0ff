// Grouped-query attention on ragged [tokens, heads * head_dim] tensors.
#pragma once

#include <cstdint>
#include <optional>

#include "kv/cache.h"
#include "ops/step/batch.h"
#include "tensor/tensor.h"

namespace budwood {

// With a cache: paged_attention.cpp, for generation. Without: attention.cpp, which has a gradient.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch, const KVCache* cache,
                 int64_t layer, int64_t head_dim, float scale, int64_t window);

// An encoder's: each token sees its whole sequence, or the tokens that are less than `window` away. `bias` is
// [heads, 2 R + 1], and its column R + key - query is added to a score.
Tensor bidirectional_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch,
                               int64_t head_dim, float scale, int64_t window,
                               const std::optional<Tensor>& bias);

struct AttentionShape {
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  float scale;
  int64_t window;  // counts the token itself; 0: none
  bool causal = true;

  int64_t group() const { return heads / kv_heads; }

  // Some rows of one head of a contiguous tensor.
  MatrixView head_of(const Tensor& x, int64_t head, int64_t first_row, int64_t rows) const {
    return column_range(row_range(rows_of(x), first_row, rows), head * head_dim, head_dim);
  }

  // Where a query lies in q and in the output. A KV head's are numbered token by token, head by head.
  int64_t offset_of(int64_t kv_head, int64_t query) const {
    return (query / group() * heads + kv_head * group() + query % group()) * head_dim;
  }

  // The partition of the first key that a token sees.
  int64_t first_partition(int64_t position) const {
    return window > 0 ? std::max<int64_t>(0, position + 1 - window) / kAttentionPartition : 0;
  }

  // Normalises the final states of consecutive queries into the output.
  void write_outputs(const float* states, int64_t padded_dim, int64_t kv_head, int64_t first, int64_t count,
                     const Tensor& out) const {
    for (int64_t query = first; query < first + count; ++query, states += padded_dim + kAttentionStateTail)
      kernels().scale(states, 1 / states[padded_dim + 1], head_dim, out.data() + offset_of(kv_head, query));
  }
};

// The tensors are contiguous f32, and fit the shape and the batch.
Tensor paged_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionShape& shape,
                       const Batch& batch, const KVCache& cache, int64_t layer);

// Over the keys and values that an earlier layer has stored in this pass. q may hold only the logit rows.
Tensor shared_attention(const Tensor& q, const Batch& batch, const KVCache* cache, int64_t layer, float scale,
                        Rows rows);

}  // namespace budwood
