#include "ops/layers/delta_rule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "ops/tensor/reduce.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

// Backward keeps the state before every block of so many tokens, and then finds a block's states again. Those
// of a panel of 128 rows take 256 KB, which stays in L2.
constexpr int64_t kDeltaBlock = 16;

constexpr float kLengthEps = 1e-6F;  // under the root of a query's or a key's length

float logistic(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Contiguous f32.
struct DeltaInputs {
  Tensor qkv;
  Tensor a;
  Tensor b;
  Tensor a_log;
  Tensor dt_bias;
  int64_t key_heads;
  int64_t key_dim;

  int64_t heads() const { return a.size(1); }
  int64_t group() const { return heads() / key_heads; }
  int64_t value_dim() const { return (qkv.size(1) - 2 * key_heads * key_dim) / heads(); }
  double nanoseconds() const {
    return static_cast<double>(a.numel() * key_dim * value_dim()) * 0.08 +
           static_cast<double>(a.numel()) * 100;
  }
};

// The gradients of qkv, a and b, and each token's share of a_log's. They start at zero.
struct DeltaInputGradients {
  Tensor qkv;
  Tensor a;
  Tensor b;
  Tensor a_log;
};

// One value head of one sequence, from position `first` on: the unit of work, forward and backward. Its
// state is cut into panels [key_dim][W], which never mix, so each runs through all the tokens in turn.
class DeltaHead {
 public:
  DeltaHead(const DeltaInputs& in, const Batch::Sequence& sequence, int64_t head, int64_t first)
      : in_(in),
        sequence_(sequence),
        head_(head),
        first_(first),
        tokens_(sequence.start + sequence.tokens - first),
        dim_(in.key_dim),
        value_dim_(in.value_dim()),
        width_(kernels().panel_width),
        scratch_(Buffer::of<float>((2 * tokens_ + 2) * dim_)),
        steps_(tokens_) {
    std::fill_n(unit(tokens_, 0), dim_, 1 / static_cast<float>(dim_));
    std::fill_n(unit(tokens_, 1), dim_, 1 / std::sqrt(static_cast<float>(dim_)));
    for (int64_t t = 0; t < tokens_; ++t) {
      for (const int part : {0, 1})
        kernels().normalize(norm(part), in.qkv.data() + key_at(t, part), unit(t, part));
      const float beta = logistic(in.b.data()[gate_at(t)]);
      steps_[t] = {unit(t, 0), unit(t, 1), in.qkv.data() + value_at(t), dim_, 0, std::exp(log_decay(t)),
                   beta,       0};
      kernels().dot_rows(unit(t, 0), unit(t, 1), 1, dim_, &steps_[t].overlap);
    }
  }

  // `offset` is that of the layer's matrices in a recurrent page, or negative without a cache.
  void forward(int64_t offset, const Tensor& y) const {
    const bool resumes = offset >= 0 && sequence_.pages.recurrent != nullptr;
    const Buffer own = Buffer::of<float>(resumes ? 0 : panel_size());
    for (int64_t column = 0; column < value_dim_; column += width_) {
      const int64_t at = offset + (head_ * round_up(value_dim_, kMaxPanelWidth) + column) * dim_ * 4;
      if (!resumes) std::fill_n(own.data<float>(), panel_size(), 0.0F);
      const float* before =
          resumes ? reinterpret_cast<const float*>(sequence_.pages.recurrent + at) : own.data<float>();
      for (int64_t t = 0; t < tokens_; ++t) {
        // Up to a checkpoint, the state is updated in place in that checkpoint's page.
        float* after =
            offset < 0
                ? own.data<float>()
                : reinterpret_cast<float*>(sequence_.pages.checkpoints.upper_bound(first_ + t)->second + at);
        kernels().delta_step(step(t, column), before, after, output(y, t, column));
        before = after;
      }
    }
  }

  void backward(const Tensor& dy, const DeltaInputGradients& d) const {
    const int64_t blocks = ceil_div(tokens_, kDeltaBlock);
    const Buffer states = Buffer::of<float>((blocks + kDeltaBlock + 1) * panel_size());
    const auto panel = [&](int64_t index) { return states.data<float>() + index * panel_size(); };
    float* dstate = panel(blocks + kDeltaBlock);
    std::vector<float> dunits(2 * tokens_ * dim_);
    std::vector<std::array<float, 2>> dgates(tokens_);  // of the decay and of beta

    for (int64_t column = 0; column < value_dim_; column += width_) {
      std::fill_n(panel(0), panel_size(), 0.0F);
      std::fill_n(dstate, panel_size(), 0.0F);
      for (int64_t t = 0; t < (blocks - 1) * kDeltaBlock; ++t)
        kernels().delta_step(step(t, column), panel(ceil_div(t, kDeltaBlock)), panel(t / kDeltaBlock + 1),
                             nullptr);
      for (int64_t block = blocks; block-- > 0;) {
        const int64_t begin = block * kDeltaBlock;
        const int64_t end = std::min(begin + kDeltaBlock, tokens_);
        const auto before = [&](int64_t t) { return panel(t == begin ? block : blocks + t - begin); };
        for (int64_t t = begin; t + 1 < end; ++t)
          kernels().delta_step(step(t, column), before(t), before(t + 1), nullptr);
        for (int64_t t = end; t-- > begin;) {
          kernels().delta_step_backward(
              step(t, column), before(t), output(dy, t, column), dstate,
              {&dunits[2 * t * dim_], &dunits[(2 * t + 1) * dim_], d.qkv.data() + value_at(t) + column,
               dgates[t].data(), &dgates[t][1]});
        }
      }
    }

    for (int64_t t = 0; t < tokens_; ++t) {
      for (const int part : {0, 1}) {
        kernels().normalize_backward(norm(part), in_.qkv.data() + key_at(t, part),
                                     &dunits[(2 * t + part) * dim_], dstate, nullptr, nullptr);
        kernels().add_scaled(dstate, 1, dim_, d.qkv.data() + key_at(t, part));
      }
      const float dlog_decay = dgates[t][0] * steps_[t].decay;
      d.a.data()[gate_at(t)] -= dlog_decay * rate() * logistic(interval(t));
      d.a_log.data()[gate_at(t)] += dlog_decay * log_decay(t);
      d.b.data()[gate_at(t)] += dgates[t][1] * steps_[t].beta * (1 - steps_[t].beta);
    }
  }

 private:
  int64_t panel_size() const { return dim_ * width_; }
  int64_t row(int64_t t) const { return sequence_.row_at(first_ + t); }

  // Part 0 is the query and 1 the key. After the tokens' come the weights of the two norms.
  float* unit(int64_t t, int part) const { return scratch_.data<float>() + (2 * t + part) * dim_; }
  Norm norm(int part) const {
    return {unit(tokens_, part), nullptr, dim_, kLengthEps / static_cast<float>(dim_), 0, false};
  }

  int64_t key_at(int64_t t, int part) const {
    return row(t) * in_.qkv.size(1) + (part * in_.key_heads + head_ / in_.group()) * dim_;
  }
  int64_t value_at(int64_t t) const {
    return row(t) * in_.qkv.size(1) + 2 * in_.key_heads * dim_ + head_ * value_dim_;
  }
  int64_t gate_at(int64_t t) const { return row(t) * in_.heads() + head_; }

  float rate() const { return std::exp(in_.a_log.data()[head_]); }
  float interval(int64_t t) const { return in_.a.data()[gate_at(t)] + in_.dt_bias.data()[head_]; }
  float log_decay(int64_t t) const { return -rate() * softplus(interval(t)); }

  DeltaStep step(int64_t t, int64_t column) const {
    DeltaStep step = steps_[t];
    step.value += column;
    step.columns = std::min(width_, value_dim_ - column);
    return step;
  }

  // Null for a token of a shared prefix, whose output belongs to the first sequence.
  float* output(const Tensor& y, int64_t t, int64_t column) const {
    return first_ + t < sequence_.start ? nullptr : y.data() + gate_at(t) * value_dim_ + column;
  }

  const DeltaInputs& in_;
  const Batch::Sequence& sequence_;
  int64_t head_;
  int64_t first_;
  int64_t tokens_;
  int64_t dim_;
  int64_t value_dim_;
  int64_t width_;
  Buffer scratch_;
  std::vector<DeltaStep> steps_;
};

// A task takes all that adds to one key head's gradient, in a fixed order.
Tensors delta_rule_backward(const DeltaInputs& in, std::span<const Batch::Sequence> sequences,
                            const Tensor& dy) {
  const auto by_gate = [&] { return Tensor::zeros(in.a.shape()); };
  const DeltaInputGradients d = {Tensor::zeros(in.qkv.shape()), by_gate(), by_gate(), by_gate()};
  parallel_for(in.key_heads, 6 * in.nanoseconds(), [&](int64_t key_head) {
    for (int64_t head = key_head * in.group(); head < (key_head + 1) * in.group(); ++head) {
      for (const Batch::Sequence& sequence : sequences) DeltaHead(in, sequence, head, 0).backward(dy, d);
    }
  });
  return {d.qkv, d.a, d.b, sum_to(d.a_log, {in.heads()}), sum_to(d.a, {in.heads()})};
}

void check_delta_shapes(const DeltaInputs& in, const Batch& batch) {
  require(in.qkv.ndim() == 2 && in.a.ndim() == 2 && in.qkv.size(0) == batch.size() &&
              in.a.size(0) == batch.size() && in.b.shape() == in.a.shape() &&
              in.a_log.shape() == in.a.shape().from(1) && in.dt_bias.shape() == in.a_log.shape(),
          Fault::kShape, "gated_delta_rule: shapes ", in.qkv.shape(), ", ", in.a.shape(), ", ", in.b.shape(),
          ", ", in.a_log.shape(), " and ", in.dt_bias.shape(), " do not fit ", batch.size(), " tokens");
  const int64_t width = in.qkv.size(1);
  require(in.key_heads >= 1 && in.key_heads <= in.heads() && in.heads() % in.key_heads == 0 &&
              in.key_dim >= 1 && in.key_dim <= (width - 1) / (2 * in.key_heads) &&
              (width - 2 * in.key_heads * in.key_dim) % in.heads() == 0,
          Fault::kShape, "gated_delta_rule: rows of ", width, " do not hold queries and keys for ",
          in.key_heads, " heads of ", in.key_dim, ", and values for ", in.heads(), " heads");
}

}  // namespace

// Saves only its inputs. Without a cache, a sequence that shares a prefix runs through that prefix again,
// which costs little beside the projections that it does share.
Tensor gated_delta_rule(const Tensor& qkv, const Tensor& a, const Tensor& b, const Tensor& a_log,
                        const Tensor& dt_bias, int64_t key_heads, int64_t key_dim, const Batch& batch,
                        const KVCache* cache, int64_t layer) {
  const auto input = [](const Tensor& x) { return float_input("gated_delta_rule", x); };
  const DeltaInputs in = {input(qkv), input(a), input(b), input(a_log), input(dt_bias), key_heads, key_dim};
  check_delta_shapes(in, batch);
  batch.check_state("gated_delta_rule", cache);
  const bool tracked = any_tracked(qkv, a, b, a_log, dt_bias);
  int64_t offset = -1;
  if (cache != nullptr) {
    require(!tracked, Fault::kAutograd,
            "gated_delta_rule over a cache has no gradient; run it under no_grad()");
    const CacheLayout::Layer& state = cache->layout().layer("gated_delta_rule", layer);
    require(state.matrix_rows == in.heads() * key_dim && state.matrix_columns == in.value_dim(),
            Fault::kShape, "gated_delta_rule keeps ", in.heads() * key_dim, " by ", in.value_dim(),
            " numbers, but layer ", layer, " of the cache has room for ", state.matrix_rows, " by ",
            state.matrix_columns);
    offset = state.offset;
  }

  Tensor y = Tensor::empty({batch.size(), in.heads() * in.value_dim()});
  const int64_t count = std::ssize(batch.sequences());
  parallel_for(
      count * in.heads(), (cache != nullptr && count == batch.size() ? 8 : 1) * in.nanoseconds(),
      [&](int64_t task) {
        const Batch::Sequence& sequence = batch.sequences()[task % count];
        DeltaHead(in, sequence, task / count, cache != nullptr ? sequence.start : 0).forward(offset, y);
      });
  if (tracked) {
    record("gated_delta_rule", {y}, {qkv, a, b, a_log, dt_bias},
           [key_heads, key_dim, sequences = std::vector(batch.sequences().begin(), batch.sequences().end()),
            saved = std::array{SavedTensor(in.qkv), SavedTensor(in.a), SavedTensor(in.b),
                               SavedTensor(in.a_log), SavedTensor(in.dt_bias)}](Gradients& g) {
             g.of_inputs = delta_rule_backward({saved[0].get(), saved[1].get(), saved[2].get(),
                                                saved[3].get(), saved[4].get(), key_heads, key_dim},
                                               sequences, dense(g.incoming()));
           });
  }
  return y;
}

}  // namespace budwood
