#include "ops/layers/short_conv.h"

#include <algorithm>
#include <array>
#include <vector>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "ops/tensor/views.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

// A task takes so many channels of every token: its taps and latest inputs stay in L1.
constexpr int64_t kConvChannels = 512;

// Contiguous f32. The bias may be undefined.
struct ConvInputs {
  Tensor x;
  Tensor weight;
  Tensor bias;
  bool silu;
};

// One task's channels.
class ConvBlock {
 public:
  ConvBlock(const ConvInputs& in, int64_t index)
      : in_(in),
        channels_(in.x.size(1)),
        taps_(in.weight.size(2)),
        first_(index * kConvChannels),
        count_(std::min(kConvChannels, channels_ - first_)),
        by_tap_(Buffer::of<float>(taps_ * count_)) {
    const float* weight = in.weight.data() + first_ * taps_;
    for (int64_t tap = 0; tap < taps_; ++tap) {
      for (int64_t i = 0; i < count_; ++i) weights(tap)[i] = weight[i * taps_ + tap];
    }
  }

  // `offset` is that of the layer's inputs in a recurrent page, or negative without a cache.
  void forward(const Batch::Sequence& sequence, int64_t offset, const Tensor& y) const {
    for (int64_t position = sequence.start; position < sequence.start + sequence.tokens; ++position) {
      float* out = row(y, sequence.row_at(position));
      convolve(sequence, offset, position, out);
      if (in_.silu) kernels().activate(Activation::kSilu, out, nullptr, count_, out);
    }
    if (offset < 0) return;
    for (const auto& [length, page] : sequence.pages.checkpoints) {
      for (int64_t slot = std::max<int64_t>(0, taps_ - 1 - length); slot < taps_ - 1; ++slot) {
        std::copy_n(input(sequence, offset, length - (taps_ - 1) + slot), count_,
                    reinterpret_cast<float*>(page + offset) + slot * channels_ + first_);
      }
    }
  }

  // Adds to dx, and to dweight [taps, channels] and dbias unless they are undefined.
  void backward(const Batch::Sequence& sequence, const Tensor& dy, const Tensor& dx, const Tensor& dweight,
                const Tensor& dbias) const {
    const Kernels& k = kernels();
    std::array<float, kConvChannels> sums;
    std::array<float, kConvChannels> dsums;
    for (int64_t position = sequence.start; position < sequence.start + sequence.tokens; ++position) {
      const float* grad = row(dy, sequence.row_at(position));
      if (in_.silu) {
        convolve(sequence, -1, position, sums.data());
        k.activate_backward(Activation::kSilu, sums.data(), nullptr, grad, count_, dsums.data(), nullptr);
        grad = dsums.data();
      }
      if (dbias) k.add_scaled(grad, 1, count_, dbias.data() + first_);
      for (int64_t tap = first_tap(position); tap < taps_; ++tap) {
        const int64_t source = sequence.row_at(position - (taps_ - 1) + tap);
        k.add_products(grad, weights(tap), count_, row(dx, source));
        if (dweight) k.add_products(grad, row(in_.x, source), count_, row(dweight, tap));
      }
    }
  }

 private:
  float* weights(int64_t tap) const { return by_tap_.data<float>() + tap * count_; }
  float* row(const Tensor& x, int64_t index) const { return x.data() + index * channels_ + first_; }

  // Earlier taps would read before the sequence's start.
  int64_t first_tap(int64_t position) const { return std::max<int64_t>(0, taps_ - 1 - position); }

  const float* input(const Batch::Sequence& sequence, int64_t offset, int64_t position) const {
    if (offset < 0 || position >= sequence.start) return row(in_.x, sequence.row_at(position));
    const int64_t slot = position - sequence.start + taps_ - 1;
    return reinterpret_cast<const float*>(sequence.pages.recurrent + offset) + slot * channels_ + first_;
  }

  void convolve(const Batch::Sequence& sequence, int64_t offset, int64_t position, float* out) const {
    in_.bias ? std::copy_n(in_.bias.data() + first_, count_, out) : std::fill_n(out, count_, 0.0F);
    for (int64_t tap = first_tap(position); tap < taps_; ++tap)
      kernels().add_products(input(sequence, offset, position - (taps_ - 1) + tap), weights(tap), count_,
                             out);
  }

  const ConvInputs& in_;
  int64_t channels_;
  int64_t taps_;
  int64_t first_;
  int64_t count_;
  Buffer by_tap_;
};

template <class Body>
void for_each_conv_block(const ConvInputs& in, std::span<const Batch::Sequence> sequences, const Body& body) {
  const double nanoseconds =
      static_cast<double>(in.weight.numel()) * (1 + 0.2 * static_cast<double>(in.x.size(0)));
  parallel_for(ceil_div(in.x.size(1), kConvChannels), nanoseconds, [&](int64_t index) {
    const ConvBlock block(in, index);
    for (const Batch::Sequence& sequence : sequences) body(block, sequence);
  });
}

void short_conv_backward(const ConvInputs& in, std::span<const Batch::Sequence> sequences, Gradients& g) {
  const int64_t channels = in.x.size(1);
  const Tensor dy = dense(g.incoming());
  const Tensor dx = Tensor::zeros(in.x.shape());
  const Tensor dweight = g.wanted[1] ? Tensor::zeros({in.weight.size(2), 1, channels}) : Tensor();
  const Tensor dbias = g.wanted[2] ? Tensor::zeros({channels}) : Tensor();
  for_each_conv_block(in, sequences, [&](const ConvBlock& block, const Batch::Sequence& sequence) {
    block.backward(sequence, dy, dx, dweight, dbias);
  });
  g.of_inputs = {dx, dweight ? swap_axes(dweight, 0, 2) : Tensor(), dbias};
}

}  // namespace

// Saves its inputs, and finds the sums again for SiLU's slope.
Tensor short_conv(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, bool silu,
                  const Batch& batch, const KVCache* cache, int64_t layer) {
  require(x.ndim() == 2 && x.size(0) == batch.size() && weight.ndim() == 3 && weight.size(0) == x.size(1) &&
              weight.size(1) == 1 && weight.size(2) >= 1,
          Fault::kShape, "short_conv: an input of shape ", x.shape(), " and a weight of shape ",
          weight.shape(), " are not [", batch.size(), " tokens, channels] and [channels, 1, taps]");
  const Tensor shift = bias.value_or(Tensor());
  if (shift) {
    require(shift.shape() == weight.shape().first(1), Fault::kShape, "short_conv: a bias of shape ",
            shift.shape(), " does not fit a weight of shape ", weight.shape());
  }
  batch.check_state("short_conv", cache);
  const bool tracked = any_tracked(x, weight, shift);
  int64_t offset = -1;
  if (cache != nullptr) {
    require(!tracked, Fault::kAutograd, "short_conv over a cache has no gradient; run it under no_grad()");
    const CacheLayout::Layer& state = cache->layout().layer("short_conv", layer);
    const int64_t floats = (weight.size(2) - 1) * x.size(1);
    require(state.conv_floats == floats, Fault::kShape, "short_conv keeps ", floats, " numbers, but layer ",
            layer, " of the cache has room for ", state.conv_floats);
    offset = state.conv_offset;
  }

  const ConvInputs in = {float_input("short_conv", x), float_input("short_conv", weight),
                         float_input("short_conv", shift), silu};
  Tensor y = Tensor::empty(x.shape());
  for_each_conv_block(in, batch.sequences(), [&](const ConvBlock& block, const Batch::Sequence& sequence) {
    block.forward(sequence, offset, y);
  });
  if (tracked) {
    record(
        "short_conv", {y}, {x, weight, shift},
        [silu, sequences = std::vector(batch.sequences().begin(), batch.sequences().end()),
         saved = std::array{SavedTensor(in.x), SavedTensor(in.weight), SavedTensor(in.bias)}](Gradients& g) {
          short_conv_backward({saved[0].get(), saved[1].get(), saved[2].get(), silu}, sequences, g);
        });
  }
  return y;
}

}  // namespace budwood
