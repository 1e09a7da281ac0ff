#include "ops/layers/attention.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "ops/tensor/softmax.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"
#include "tensor/product.h"

namespace budwood {
namespace {

// Queries are taken this many at a time, so memory grows with the length and not with its square.
constexpr int64_t kQueryBlock = 96;

// A sequence's keys are the batch's first `shared` rows, then its own.
struct SequenceRows {
  int64_t first_row;
  int64_t tokens;
  int64_t shared;
  int64_t first_key;  // among all the sequences' keys

  int64_t keys() const { return shared + tokens; }
  int64_t row_of_key(int64_t key) const { return key < shared ? key : first_row + key - shared; }
};

std::vector<SequenceRows> sequence_rows(const Batch& batch) {
  std::vector<SequenceRows> sequences;
  int64_t keys = 0;
  for (const Batch::Sequence& each : batch.sequences()) {
    const int64_t available = sequences.empty() ? 0 : sequences.front().tokens;
    require(each.start <= available, Fault::kArgument,
            "attention: without a KV cache, a sequence cannot start at ", each.start,
            ", since the batch holds only ", available, " tokens for it to continue");
    sequences.push_back({each.first_row, each.tokens, each.start, keys});
    keys += sequences.back().keys();
  }
  return sequences;
}

// A head's position bias at distance 0, or null if there is none.
float* bias_of(const Tensor& bias, int64_t head) {
  return bias ? bias.data() + head * bias.size(1) + bias.size(1) / 2 : nullptr;
}

// One head of one sequence: the unit of work, forward and backward.
class Head {
 public:
  Head(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionShape& shape,
       const SequenceRows& sequence, int64_t head, const float* bias = nullptr)
      : shape_(shape),
        sequence_(sequence),
        bias_(bias),
        scratch_(Buffer::of<float>(2 * sequence.keys() * (shape.head_dim + kQueryBlock))),
        queries_(shape.head_of(q, head, sequence.first_row, sequence.tokens)),
        keys_(gather(k, head / shape.group(), 0)),
        values_(gather(v, head / shape.group(), 1)) {}

  // out = P V
  void forward(float* out, int64_t stride) const {
    for_each_block([&](const Block& block) {
      multiply(block.weights, block.of(values_), {out + block.first * stride, stride});
    });
  }

  // dV = P^T dO;  dS = P (dO V^T - rowsum(P dO V^T));  dQ = dS K;  dK = dS^T Q.  dk and dv start at zero.
  // dS is also added to dbias[key - query], unless that is null.
  void backward(const MatrixView& dout, float* dq, float* dk, float* dv, float* dbias) const {
    const int64_t dim = shape_.head_dim;
    for_each_block([&](const Block& block) {
      const MatrixView& p = block.weights;
      const MatrixView grad = row_range(dout, block.first, p.rows);
      float* ds = scores() + kQueryBlock * sequence_.keys();
      multiply(transposed(p), grad, adding_to(dv + block.first_key * dim, dim));
      multiply(grad, transposed(block.of(values_)), {ds, p.columns});
      for (int64_t start = 0; start < p.rows * p.columns; start += p.columns) {
        float mean = 0;
        kernels().dot_rows(p.data + start, ds + start, 1, p.columns, &mean);
        for (int64_t i = start; i < start + p.columns; ++i) ds[i] = p.data[i] * (ds[i] - mean);
        if (dbias != nullptr) {
          const int64_t query = block.first + start / p.columns;
          kernels().add_scaled(ds + start, 1, p.columns, dbias + block.first_key - query);
        }
        kernels().scale(ds + start, shape_.scale, p.columns, ds + start);
      }
      const MatrixView dscores = {ds, p.rows, p.columns, p.columns, 1};
      multiply(dscores, block.of(keys_), {dq + block.first * dout.row_stride, dout.row_stride});
      multiply(transposed(dscores), row_range(queries_, block.first, p.rows),
               adding_to(dk + block.first_key * dim, dim));
    });
  }

 private:
  // The attention weights P of some queries, over the keys that any of them sees.
  struct Block {
    int64_t first;
    int64_t first_key;
    MatrixView weights;

    MatrixView of(const MatrixView& keys) const { return row_range(keys, first_key, weights.columns); }
  };

  template <class Body>
  void for_each_block(const Body& body) const {
    const auto first_seen = [&](int64_t query) {
      return shape_.window > 0 ? std::max<int64_t>(0, sequence_.shared + query + 1 - shape_.window) : 0;
    };
    const auto end_seen = [&](int64_t query) {
      if (shape_.causal) return sequence_.shared + query + 1;
      return shape_.window > 0 ? query + std::min(shape_.window, sequence_.tokens - query) : sequence_.tokens;
    };
    for (int64_t first = 0; first < sequence_.tokens; first += kQueryBlock) {
      const int64_t rows = std::min(kQueryBlock, sequence_.tokens - first);
      const int64_t count = end_seen(first + rows - 1) - first_seen(first);
      const Block block = {first, first_seen(first), {scores(), rows, count, count, 1}};
      multiply(row_range(queries_, first, rows), transposed(block.of(keys_)),
               {scores(), count, shape_.scale});
      for (int64_t row = 0; row < rows; ++row) {
        float* p = scores() + row * count;
        const int64_t begin = first_seen(first + row) - block.first_key;
        const int64_t end = end_seen(first + row) - block.first_key;
        if (bias_ != nullptr) kernels().add_scaled(bias_ + block.first_key - first - row, 1, count, p);
        softmax_row(p + begin, end - begin, 1, p + begin);
        std::fill(p, p + begin, 0);
        std::fill(p + end, p + count, 0);
      }
      body(block);
    }
  }

  MatrixView gather(const Tensor& x, int64_t kv_head, int64_t slot) const {
    const int64_t dim = shape_.head_dim;
    float* out = scratch_.data<float>() + slot * sequence_.keys() * dim;
    for (int64_t key = 0; key < sequence_.keys(); ++key) {
      std::memcpy(out + key * dim, shape_.head_of(x, kv_head, sequence_.row_of_key(key), 1).data,
                  dim * sizeof(float));
    }
    return {out, sequence_.keys(), dim, dim, 1};
  }

  float* scores() const { return scratch_.data<float>() + 2 * sequence_.keys() * shape_.head_dim; }

  AttentionShape shape_;
  SequenceRows sequence_;
  const float* bias_;
  Buffer scratch_;  // keys, values, then two blocks of scores
  MatrixView queries_;
  MatrixView keys_;
  MatrixView values_;
};

double attention_nanoseconds(const std::vector<SequenceRows>& sequences, const AttentionShape& shape) {
  double pairs = 0;
  for (const SequenceRows& sequence : sequences)
    pairs += static_cast<double>(sequence.tokens * sequence.keys());
  return 0.04 * pairs * static_cast<double>(shape.heads * shape.head_dim);
}

// The forward pass through generation's kernel, on scratch pages. A token then has the same bits in training
// as it had when it was sampled with an f32 cache.
class ScratchPages {
 public:
  ScratchPages(const Tensor& k, const Tensor& v, const AttentionShape& shape,
               const std::vector<SequenceRows>& sequences)
      : shape_(shape), sequences_(sequences), padded_dim_(round_up(shape.head_dim, kMaxPanelWidth)) {
    for (const SequenceRows& sequence : sequences)
      first_pages_.push_back(first_pages_.back() + ceil_div(sequence.keys(), kPageTokens));
    memory_ = Buffer::of<std::byte>(first_pages_.back() * shape.kv_heads * head_bytes());
    for (int64_t page = 0; page < first_pages_.back(); ++page)
      pages_.push_back(memory_.data<std::byte>() + page * shape.kv_heads * head_bytes());
    parallel_for(std::ssize(sequences) * shape.kv_heads, 2.0 * static_cast<double>(k.numel()),
                 [&](int64_t task) { store(k, v, task / shape.kv_heads, task % shape.kv_heads); });
  }

  void attend(const Tensor& q, const Tensor& out) const {
    std::vector<std::pair<int64_t, int64_t>> tiles;  // a sequence, and the first of its queries
    for (int64_t index = 0; index < std::ssize(sequences_); ++index) {
      for (int64_t first = 0; first < sequences_[index].tokens * shape_.group(); first += kernels().tile_rows)
        tiles.emplace_back(index, first);
    }
    const int64_t count = std::ssize(tiles);
    parallel_for(count * shape_.kv_heads, attention_nanoseconds(sequences_, shape_), [&](int64_t task) {
      attend_tile(q, out, tiles[task % count].first, task / count, tiles[task % count].second);
    });
  }

 private:
  int64_t head_bytes() const { return 2 * kPageTokens * padded_dim_ * size_of(DType::kFloat32); }

  PagedHead head(int64_t index, int64_t kv_head) const {
    return {pages_.data() + first_pages_[index], kv_head * head_bytes(), Format::kF32, shape_.head_dim,
            padded_dim_};
  }

  void store(const Tensor& k, const Tensor& v, int64_t index, int64_t kv_head) const {
    for (int64_t page = first_pages_[index]; page < first_pages_[index + 1]; ++page)
      std::memset(pages_[page] + kv_head * head_bytes(), 0, head_bytes());
    const auto append = [&](int64_t position, int64_t first_row, int64_t rows) {
      if (rows == 0) return;
      kernels().store_kv(head(index, kv_head), position, shape_.head_of(k, kv_head, first_row, rows),
                         shape_.head_of(v, kv_head, first_row, rows));
    };
    const SequenceRows& sequence = sequences_[index];
    append(0, 0, sequence.shared);
    append(sequence.shared, sequence.first_row, sequence.tokens);
  }

  void attend_tile(const Tensor& q, const Tensor& out, int64_t index, int64_t kv_head, int64_t first) const {
    const SequenceRows& sequence = sequences_[index];
    const int64_t group = shape_.group();
    const int64_t query = sequence.first_row * group + first;
    const int64_t rows = std::min<int64_t>(kernels().tile_rows, sequence.tokens * group - first);
    QueryTile tile = {{}, {}, rows, shape_.window, shape_.scale};
    for (int64_t row = 0; row < rows; ++row) {
      tile.queries[row] = q.data() + shape_.offset_of(kv_head, query + row);
      tile.positions[row] = sequence.shared + (first + row) / group;
    }
    alignas(64) std::array<float, kMaxTileRows*(kMaxHeadDim + kAttentionStateTail)> states;
    kernels().attend(head(index, kv_head), tile, shape_.first_partition(tile.positions[0]),
                     tile.positions[rows - 1] / kAttentionPartition + 1, states.data());
    shape_.write_outputs(states.data(), padded_dim_, kv_head, query, rows, out);
  }

  const AttentionShape& shape_;
  const std::vector<SequenceRows>& sequences_;
  int64_t padded_dim_;
  std::vector<int64_t> first_pages_ = {0};  // of each sequence, and then the count
  Buffer memory_;
  std::vector<std::byte*> pages_;
};

// Calls body(sequence, head) in parallel. Heads vary slowest, so each thread gets its share of long
// sequences.
template <class Body>
void for_each_head(const std::vector<SequenceRows>& sequences, const AttentionShape& shape,
                   const Body& body) {
  const int64_t count = std::ssize(sequences);
  parallel_for(count * shape.heads, attention_nanoseconds(sequences, shape),
               [&](int64_t task) { body(sequences[task % count], task / count); });
}

// Sums [heads, keys, head_dim] over the heads and the sequences that share each row of k or v, in a fixed
// order.
Tensor sum_over_heads(const Tensor& by_head, const std::vector<SequenceRows>& sequences,
                      const AttentionShape& shape, const Dims& to) {
  Tensor out = Tensor::zeros(to);
  const int64_t dim = shape.head_dim;
  parallel_for(shape.kv_heads, 0.2 * static_cast<double>(by_head.numel()), [&](int64_t kv_head) {
    for (int64_t head = kv_head * shape.group(); head < (kv_head + 1) * shape.group(); ++head) {
      for (const SequenceRows& sequence : sequences) {
        for (int64_t key = 0; key < sequence.keys(); ++key) {
          kernels().add_scaled(by_head.data() + (head * by_head.size(1) + sequence.first_key + key) * dim, 1,
                               dim, out.data() + sequence.row_of_key(key) * to[1] + kv_head * dim);
        }
      }
    }
  });
  return out;
}

// Sums [heads, 2 * keys], where each sequence has its own distances around its centre, over the sequences.
Tensor sum_over_sequences(const Tensor& by_sequence, const std::vector<SequenceRows>& sequences,
                          const Dims& to) {
  Tensor out = Tensor::zeros(to);
  for (int64_t head = 0; head < to[0]; ++head) {
    for (const SequenceRows& sequence : sequences) {
      if (sequence.tokens == 0) continue;
      kernels().add_scaled(by_sequence.data() + head * by_sequence.size(1) + 2 * sequence.first_key + 1, 1,
                           2 * sequence.tokens - 1, bias_of(out, head) + 1 - sequence.tokens);
    }
  }
  return out;
}

// `saved` holds q, k, v, and the position bias if there is one.
void attention_backward(const std::array<SavedTensor, 4>& saved, const AttentionShape& shape,
                        const std::vector<SequenceRows>& sequences, Gradients& g) {
  const Tensor& q = saved[0].get();
  const Tensor& k = saved[1].get();
  const Tensor& v = saved[2].get();
  const Tensor& bias = saved[3].get();
  const Tensor dout = dense(g.incoming());
  const int64_t keys = sequences.empty() ? 0 : sequences.back().first_key + sequences.back().keys();
  const Tensor dq = Tensor::empty(q.shape());
  const Tensor dk = Tensor::zeros({shape.heads, keys, shape.head_dim});
  const Tensor dv = Tensor::zeros(dk.shape());
  const Tensor dbias = g.wanted[3] ? Tensor::zeros({shape.heads, 2 * keys}) : Tensor();
  for_each_head(sequences, shape, [&](const SequenceRows& sequence, int64_t head) {
    const int64_t first_key = head * keys + sequence.first_key;
    Head(q, k, v, shape, sequence, head, bias_of(bias, head))
        .backward(shape.head_of(dout, head, sequence.first_row, sequence.tokens),
                  dq.data() + sequence.first_row * q.size(1) + head * shape.head_dim,
                  dk.data() + first_key * shape.head_dim, dv.data() + first_key * shape.head_dim,
                  dbias ? dbias.data() + 2 * first_key + sequence.tokens : nullptr);
  });
  g.of_inputs = {dq, sum_over_heads(dk, sequences, shape, k.shape()),
                 sum_over_heads(dv, sequences, shape, k.shape()),
                 dbias ? sum_over_sequences(dbias, sequences, bias.shape()) : Tensor()};
}

// Saves the inputs, as dense f32, and finds the attention weights again.
void record_attention(const Tensor& out, const Tensors& inputs, const Tensors& values,
                      const AttentionShape& shape, const std::vector<SequenceRows>& sequences) {
  const std::array saved = {SavedTensor(values[0]), SavedTensor(values[1]), SavedTensor(values[2]),
                            SavedTensor(values[3])};
  record("attention", {out}, inputs,
         [saved, shape, sequences](Gradients& g) { attention_backward(saved, shape, sequences, g); });
}

AttentionShape checked_shape(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch,
                             int64_t head_dim, float scale, int64_t window) {
  require(q.ndim() == 2 && k.ndim() == 2 && k.shape() == v.shape() && q.size(0) == batch.size() &&
              k.size(0) == batch.size() && head_dim > 0 && k.size(1) > 0 && k.size(1) % head_dim == 0 &&
              q.size(1) > 0 && q.size(1) % k.size(1) == 0,
          Fault::kShape, "attention: queries ", q.shape(), ", keys ", k.shape(), " and values ", v.shape(),
          " do not fit ", batch.size(), " tokens and heads of ", head_dim);
  require(window >= 0, Fault::kArgument, "attention: a window cannot be ", window);
  return {q.size(1) / head_dim, k.size(1) / head_dim, head_dim, scale, window};
}

}  // namespace
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch, const KVCache* cache,
                 int64_t layer, int64_t head_dim, float scale, int64_t window) {
  const AttentionShape shape = checked_shape(q, k, v, batch, head_dim, scale, window);
  const Tensor queries = float_input("attention", q);
  const Tensor keys = float_input("attention", k);
  const Tensor values = float_input("attention", v);
  const bool tracked = any_tracked(q, k, v);
  if (cache != nullptr) {
    require(!tracked, Fault::kAutograd, "attention over a KV cache has no gradient; run it under no_grad()");
    return paged_attention(queries, keys, values, shape, batch, *cache, layer);
  }

  const std::vector<SequenceRows> sequences = sequence_rows(batch);
  Tensor out = Tensor::empty(q.shape());
  if (head_dim <= kMaxHeadDim) {
    ScratchPages(keys, values, shape, sequences).attend(queries, out);
  } else {  // too wide for any page
    for_each_head(sequences, shape, [&](const SequenceRows& sequence, int64_t head) {
      Head(queries, keys, values, shape, sequence, head)
          .forward(out.data() + sequence.first_row * out.size(1) + head * head_dim, out.size(1));
    });
  }
  if (tracked) record_attention(out, {q, k, v, {}}, {queries, keys, values, {}}, shape, sequences);
  return out;
}

Tensor bidirectional_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch,
                               int64_t head_dim, float scale, int64_t window,
                               const std::optional<Tensor>& bias) {
  AttentionShape shape = checked_shape(q, k, v, batch, head_dim, scale, window);
  shape.causal = false;
  int64_t longest = 0;
  for (const Batch::Sequence& sequence : batch.sequences()) {
    require(sequence.start == 0, Fault::kArgument,
            "bidirectional_attention: a sequence must be whole, and cannot start at ", sequence.start);
    longest = std::max(longest, sequence.tokens);
  }
  const Tensor given = bias.value_or(Tensor());
  if (given) {
    require(given.ndim() == 2 && given.size(0) == shape.heads && given.size(1) % 2 == 1 &&
                given.size(1) >= 2 * longest - 1,
            Fault::kShape, "bidirectional_attention: a bias of shape ", given.shape(), " does not give ",
            shape.heads, " heads an odd number of distances that covers ", longest, " tokens both ways");
  }
  const Tensor queries = float_input("attention", q);
  const Tensor keys = float_input("attention", k);
  const Tensor values = float_input("attention", v);
  const Tensor by_distance = float_input("attention", given);
  const std::vector<SequenceRows> sequences = sequence_rows(batch);
  Tensor out = Tensor::empty(q.shape());

  // A task is a run of one sequence's heads, so that short sequences share a scratch buffer and cache lines.
  const int64_t count = std::ssize(sequences);
  const int64_t runs =
      std::min(shape.heads, ceil_div(8 * int64_t{launch_width()}, std::max<int64_t>(count, 1)));
  parallel_for(count * runs, attention_nanoseconds(sequences, shape), [&](int64_t task) {
    const SequenceRows& sequence = sequences[task / runs];
    if (sequence.tokens == 0) return;
    const Buffer scratch = Buffer::of<float>(2 * (round_up(sequence.tokens, kMaxPanelWidth) + kMaxTileRows) *
                                             (round_up(head_dim, kMaxPanelWidth) + kMaxTileRows));
    const int64_t run = task % runs;
    for (int64_t head = run * shape.heads / runs; head < (run + 1) * shape.heads / runs; ++head) {
      const int64_t at = sequence.first_row * q.size(1) + head * head_dim;
      const int64_t kv_at = sequence.first_row * k.size(1) + head / shape.group() * head_dim;
      kernels().attend_both_ways({.queries = queries.data() + at,
                                  .keys = keys.data() + kv_at,
                                  .values = values.data() + kv_at,
                                  .out = out.data() + at,
                                  .stride = q.size(1),
                                  .kv_stride = k.size(1),
                                  .tokens = sequence.tokens,
                                  .head_dim = head_dim,
                                  .window = window,
                                  .scale = scale,
                                  .bias = bias_of(by_distance, head)},
                                 scratch.data<float>());
    }
  });
  if (any_tracked(q, k, v, given)) {
    record_attention(out, {q, k, v, given}, {queries, keys, values, by_distance}, shape, sequences);
  }
  return out;
}
}  // namespace budwood
