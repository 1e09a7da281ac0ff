// Splits paged attention into tasks. A long prompt gives each tile of queries to one thread; a few new tokens
// give each partition of keys to one, as in flash-decoding. The online softmax merges partitions in order
// either way, so the bits are the same.
#include <algorithm>
#include <atomic>
#include <vector>

#include "autograd/tape.h"
#include "ops/layers/attention.h"
#include "ops/tensor/checks.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

// A sequence with more tiles than this for each head already has enough tasks.
constexpr int64_t kSplitUpToTiles = 4;

// Rows [first, first + rows) of the queries for one KV head, numbered token by token, head by head. They
// belong to one sequence.
struct Tile {
  const Batch::Sequence* sequence;
  int64_t kv_head;
  int64_t first;
  int64_t rows;
  int64_t first_partition;
  int64_t partitions;
  int64_t first_state;  // in rows of the shared buffer; -1 if one task takes all the partitions
  int64_t unfinished;
};

struct Task {
  int64_t tile;
  int64_t partition;
};

class PagedAttention {
 public:
  PagedAttention(const Tensor& q, const AttentionShape& shape, const Batch& batch, const KVCache& cache,
                 const CacheLayout::Layer& layer, Rows rows)
      : q_(q),
        shape_(shape),
        batch_(batch),
        cache_(cache),
        layer_(layer),
        rows_(rows),
        out_(Tensor::empty(q.shape())) {}

  void store(const Tensor& k, const Tensor& v) const {
    // A task stores one head's part of one page.
    std::vector<std::pair<const Batch::Sequence*, int64_t>> runs;  // with the first position
    for (const Batch::Sequence& sequence : batch_.sequences()) {
      for (int64_t at = sequence.start; at < sequence.start + sequence.tokens;
           at = round_up(at + 1, kPageTokens))
        runs.emplace_back(&sequence, at);
    }
    parallel_for(std::ssize(runs) * shape_.kv_heads, 2.0 * static_cast<double>(k.numel()), [&](int64_t task) {
      const Batch::Sequence& sequence = *runs[task / shape_.kv_heads].first;
      const int64_t start = runs[task / shape_.kv_heads].second;
      const int64_t tokens =
          std::min(round_up(start + 1, kPageTokens), sequence.start + sequence.tokens) - start;
      const int64_t row = sequence.first_row + start - sequence.start;
      const int64_t head = task % shape_.kv_heads;
      kernels().store_kv(cache_.head(sequence.pages, layer_, head), start,
                         shape_.head_of(k, head, row, tokens), shape_.head_of(v, head, row, tokens));
    });
  }

  Tensor attend() {
    const std::span<const int64_t> ids = batch_.sequence_ids(rows_);
    for (auto first = ids.begin(); first != ids.end();) {
      const auto last = std::upper_bound(first, ids.end(), *first);
      plan(batch_.sequences()[*first], first - ids.begin(), last - first);
      first = last;
    }
    states_ = Buffer::of<float>(state_rows_ * state_size());
    parallel_for(std::ssize(tasks_), nanoseconds_, [&](int64_t task) { run(tasks_[task]); });
    return out_;
  }

 private:
  int64_t state_size() const { return layer_.padded_dim + kAttentionStateTail; }

  int64_t position_of(int64_t query) const {
    const int64_t token = query / shape_.group();
    return batch_.positions()[rows_ == Rows::kTokens ? token : batch_.logit_rows()[token]];
  }

  void plan(const Batch::Sequence& sequence, int64_t first_token, int64_t tokens) {
    const int64_t rows = tokens * shape_.group();
    const int64_t tiles = ceil_div(rows, kernels().tile_rows);
    for (int64_t kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
      for (int64_t index = 0; index < tiles; ++index) {
        const int64_t first = first_token * shape_.group() + rows * index / tiles;
        const int64_t count = rows * (index + 1) / tiles - rows * index / tiles;
        const int64_t end = position_of(first + count - 1) + 1;
        const int64_t first_partition = shape_.first_partition(position_of(first));
        const int64_t partitions = ceil_div(end, kAttentionPartition) - first_partition;
        const int64_t keys = shape_.window > 0 ? std::min(end, shape_.window + count) : end;
        const bool split = tiles <= kSplitUpToTiles && partitions > 1;
        for (int64_t partition = 0; partition < (split ? partitions : 1); ++partition)
          tasks_.push_back({std::ssize(tiles_), partition});
        tiles_.push_back({&sequence, kv_head, first, count, first_partition, partitions,
                          split ? state_rows_ : -1, partitions});
        if (split) state_rows_ += partitions * count;
        nanoseconds_ +=
            300 + static_cast<double>(keys * shape_.head_dim) * (0.15 + 0.03 * static_cast<double>(count));
      }
    }
  }

  void run(const Task& task) {
    Tile& tile = tiles_[task.tile];
    const PagedHead head = cache_.head(tile.sequence->pages, layer_, tile.kv_head);
    QueryTile queries = {{}, {}, tile.rows, shape_.window, shape_.scale};
    for (int64_t row = 0; row < tile.rows; ++row) {
      queries.queries[row] = q_.data() + shape_.offset_of(tile.kv_head, tile.first + row);
      queries.positions[row] = position_of(tile.first + row);
    }
    if (tile.first_state < 0) {
      alignas(64) std::array<float, kMaxTileRows*(kMaxHeadDim + kAttentionStateTail)> states;
      kernels().attend(head, queries, tile.first_partition, tile.first_partition + tile.partitions,
                       states.data());
      return finish(tile, states.data());
    }

    float* states = states_.data<float>() + tile.first_state * state_size();
    const int64_t partition = tile.first_partition + task.partition;
    kernels().attend(head, queries, partition, partition + 1,
                     states + task.partition * tile.rows * state_size());
    if (std::atomic_ref(tile.unfinished).fetch_sub(1, std::memory_order_acq_rel) > 1) return;
    for (int64_t later = tile.rows; later < tile.partitions * tile.rows; ++later) {
      kernels().merge_attention(states + later % tile.rows * state_size(), states + later * state_size(),
                                head.padded_dim);
    }
    finish(tile, states);
  }

  void finish(const Tile& tile, const float* states) const {
    shape_.write_outputs(states, layer_.padded_dim, tile.kv_head, tile.first, tile.rows, out_);
  }

  const Tensor& q_;
  const AttentionShape& shape_;
  const Batch& batch_;
  const KVCache& cache_;
  const CacheLayout::Layer& layer_;
  Rows rows_;
  Tensor out_;
  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
  int64_t state_rows_ = 0;
  Buffer states_;
  double nanoseconds_ = 0;
};

}  // namespace

Tensor paged_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionShape& shape,
                       const Batch& batch, const KVCache& cache, int64_t layer) {
  const CacheLayout::Layer& state = cache.layout().layer("attention", layer);
  require(shape.kv_heads == state.kv_heads && shape.head_dim == state.head_dim, Fault::kShape,
          "attention: ", shape.kv_heads, " KV heads of ", shape.head_dim, " do not fit a cache for ",
          state.kv_heads, " of ", state.head_dim);
  require(state.source == -1, Fault::kArgument, "attention: layer ", layer,
          " stores no keys, but reads those of layer ", state.source);
  require(state.window == 0 || (shape.window > 0 && shape.window <= state.window), Fault::kArgument,
          "attention: the cache keeps only a window of ", state.window, " tokens for layer ", layer);
  batch.check_state("attention", &cache);
  PagedAttention attention(q, shape, batch, cache, state, Rows::kTokens);
  attention.store(k, v);  // even new keys are read back from the cache, rounded as later steps will see them
  return attention.attend();
}

Tensor shared_attention(const Tensor& q, const Batch& batch, const KVCache* cache, int64_t layer, float scale,
                        Rows rows) {
  require(cache != nullptr, Fault::kArgument, "shared_attention needs a KV cache");
  const CacheLayout::Layer& state = cache->layout().layer("shared_attention", layer);
  require(state.source != -1, Fault::kArgument, "shared_attention: layer ", layer,
          " does not share another's keys");
  const int64_t count = std::ssize(batch.sequence_ids(rows));
  require(q.ndim() == 2 && q.size(0) == count && q.size(1) > 0 &&
              q.size(1) % (state.kv_heads * state.head_dim) == 0,
          Fault::kShape, "shared_attention: queries ", q.shape(), " do not fit ", count, " rows and ",
          state.kv_heads, " KV heads of ", state.head_dim);
  require(!is_tracked(q), Fault::kAutograd,
          "attention over a KV cache has no gradient; run it under no_grad()");
  batch.check_state("shared_attention", cache);
  const Tensor queries = float_input("shared_attention", q);
  const AttentionShape shape = {q.size(1) / state.head_dim, state.kv_heads, state.head_dim, scale,
                                state.window};
  return PagedAttention(queries, shape, batch, *cache, state, rows).attend();
}

}  // namespace budwood
