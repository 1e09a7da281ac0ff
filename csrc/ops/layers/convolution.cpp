// A task turns a few images channels-last, where the pixels under a row of the kernel are one run of memory.
// It copies the *patch* under each output position to a row of a matrix, and multiplies that by the weights.
#include "ops/layers/convolution.h"

#include <algorithm>
#include <vector>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "ops/tensor/reduce.h"
#include "ops/tensor/views.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"
#include "tensor/product.h"

namespace budwood {
namespace {

constexpr int64_t kMaxConvolutionSetting = 1 << 20;  // of a stride, padding or dilation
constexpr int64_t kPatchBlockFloats = 48 << 10;      // patches and their tiles stay in L2, beside the weights
constexpr int64_t kPatchBlockRows = 48;              // whole tiles as rows, and whole blocks as depth
constexpr int64_t kSlabPositions = 192;              // small images go together, so that products are tall

// Each shard of the batch sums its own weight gradient, so the total does not depend on the threads.
constexpr int64_t kShardPositions = 512;
constexpr int64_t kMaxShards = 16;

// The kernel's places along one axis.
struct KernelAxis {
  // Taps [first, last) fall inside the image, the first of them on `pixel`.
  struct Place {
    int64_t pixel;
    int64_t first;
    int64_t last;
  };

  KernelAxis(int64_t size, int64_t taps, int64_t stride, int64_t padding, int64_t dilation)
      : size(size), taps(taps), dilation(dilation) {
    require(std::min(stride, dilation) >= 1 && padding >= 0 &&
                std::max({stride, padding, dilation}) <= kMaxConvolutionSetting,
            Fault::kArgument, "conv: stride ", stride, " and dilation ", dilation,
            " must be at least 1, padding ", padding, " at least 0, and all at most ",
            kMaxConvolutionSetting);
    require(taps - 1 <= (size + 2 * padding - 1) / dilation, Fault::kShape, "conv: a kernel of ", taps,
            " with dilation ", dilation, " is larger than the padded input of ", size + 2 * padding);
    for (int64_t start = -padding; start + (taps - 1) * dilation < size + padding; start += stride) {
      const int64_t first = ceil_div(std::max<int64_t>(-start, 0), dilation);
      const int64_t last = ceil_div(std::max<int64_t>(size - start, 0), dilation);
      places.push_back({start + first * dilation, first, std::min(last, taps)});
    }
  }

  int64_t size;
  int64_t taps;
  int64_t dilation;
  std::vector<Place> places;
};

// One group's channels of consecutive images.
struct Slab {
  int64_t first;
  int64_t images;
  int64_t group;
};

// The geometry of one call. A depthwise convolution is one group, with a weight for each tap and channel.
struct Convolution {
  KernelAxis down;
  KernelAxis across;
  bool depthwise;
  int64_t groups;
  int64_t inputs;   // channels of a group
  int64_t outputs;  // likewise

  int64_t pixels() const { return down.size * across.size; }
  int64_t positions() const { return std::ssize(down.places) * std::ssize(across.places); }
  int64_t depth() const { return down.taps * across.taps * inputs; }
  int64_t slab_images() const { return ceil_div(kSlabPositions, positions()); }
  int64_t block_rows() const { return round_up(ceil_div(kPatchBlockFloats, depth()), kPatchBlockRows); }

  double nanoseconds(int64_t images) const {
    return static_cast<double>(images * groups * positions()) * static_cast<double>(depth()) *
           (0.2 + (depthwise ? 0 : 0.012 * static_cast<double>(outputs)));
  }

  // Calls body(row, column, pixel, count) for each run of floats that the patches of positions [first,
  // first + rows) take from a slab: its row and column among them, its offset in the slab, and its length.
  template <class Body>
  void for_each_run(int64_t first, int64_t rows, const Body& body) const {
    const int64_t width = std::ssize(across.places);
    int64_t image = first / positions();
    int64_t y = first % positions() / width;
    int64_t x = first % width;
    for (int64_t row = 0; row < rows; ++row) {
      const KernelAxis::Place v = down.places[y];
      const KernelAxis::Place h = across.places[x];
      const int64_t together = across.dilation == 1 ? h.last - h.first : 1;
      for (int64_t i = v.first; i < v.last; ++i) {
        const int64_t line = image * pixels() + (v.pixel + (i - v.first) * down.dilation) * across.size;
        for (int64_t j = h.first; j < h.last; j += together) {
          body(row, (i * across.taps + j) * inputs,
               (line + h.pixel + (j - h.first) * across.dilation) * inputs, together * inputs);
        }
      }
      if (++x < width) continue;
      x = 0;
      if (++y < std::ssize(down.places)) continue;
      y = 0;
      ++image;
    }
  }

  // Calls body(position, tap, pixel), as offsets, wherever a depthwise kernel meets a slab.
  template <class Body>
  void for_each_tap(const Slab& slab, const Body& body) const {
    for_each_run(0, slab.images * positions(), [&](int64_t row, int64_t tap, int64_t pixel, int64_t count) {
      for (int64_t i = 0; i < count; i += inputs) body(row * inputs, tap + i, pixel + i);
    });
  }

  // Calls body(first, rows, patches) for blocks of a slab's positions, with room for their patches.
  template <class Body>
  void for_each_block(const Slab& slab, const Body& body) const {
    const int64_t total = slab.images * positions();
    const Buffer patches = Buffer::of<float>(std::min(total, block_rows()) * depth());
    for (int64_t first = 0; first < total; first += block_rows()) {
      body(first, std::min(block_rows(), total - first), patches.data<float>());
    }
  }

  MatrixView gather(const float* slab, int64_t first, int64_t rows, float* patches) const {
    float* written = patches;  // runs come in order, and the gaps between them are padding
    for_each_run(first, rows, [&](int64_t row, int64_t column, int64_t pixel, int64_t count) {
      float* start = patches + row * depth() + column;
      std::fill(written, start, 0.0F);
      written = std::copy_n(slab + pixel, count, start);
    });
    std::fill(written, patches + rows * depth(), 0.0F);
    return {patches, rows, depth(), depth(), 1};
  }

  void scatter(const float* patches, int64_t first, int64_t rows, float* slab) const {
    const Kernels& k = kernels();
    for_each_run(first, rows, [&](int64_t row, int64_t column, int64_t pixel, int64_t count) {
      k.add_scaled(patches + row * depth() + column, 1, count, slab + pixel);
    });
  }

  // [groups, outputs, depth], or if depthwise [1, 1, depth], with the channels innermost.
  Tensor arranged(const Tensor& weight) const {
    const NoGrad no_grad;
    const Tensor taps_first = permute(weight.detached(), depthwise ? Dims{1, 2, 3, 0} : Dims{0, 2, 3, 1});
    return dense(taps_first).with_shape({groups, depthwise ? 1 : outputs, depth()});
  }

  // The inverse of `arranged`.
  Tensor restored(const Tensor& weight) const {
    const Tensor taps_first = reshape(weight, {-1, down.taps, across.taps, inputs});
    return dense(permute(taps_first, depthwise ? Dims{3, 0, 1, 2} : Dims{0, 3, 1, 2}));
  }

  // Each group's matrix, for x W^T or, if `flipped`, for dy W.
  std::vector<PackedWeight> packed(const Tensor& weights, bool flipped) const {
    std::vector<PackedWeight> matrices;
    for (int64_t group = 0; group < groups && !depthwise; ++group) {
      const Tensor matrix = weights.restrided({outputs, depth()}, {depth(), 1}, group * outputs * depth());
      matrices.push_back(PackedWeight::temporary(flipped ? swap_axes(matrix, 0, 1) : matrix));
    }
    return matrices;
  }
};

float* planes_of(const Tensor& x, const Slab& slab, int64_t image, int64_t channels) {
  return x.data() + ((slab.first + image) * x.size(1) + slab.group * channels) * x.size(2) * x.size(3);
}

Buffer channels_last(const Tensor& x, const Slab& slab, int64_t channels) {
  const int64_t area = x.size(2) * x.size(3);
  Buffer out = Buffer::of<float>(slab.images * area * channels);
  for (int64_t image = 0; image < slab.images; ++image) {
    kernels().transpose(planes_of(x, slab, image, channels), channels, area,
                        out.data<float>() + image * area * channels);
  }
  return out;
}

void store_channels_first(const float* values, const Tensor& x, const Slab& slab, int64_t channels) {
  const int64_t area = x.size(2) * x.size(3);
  for (int64_t image = 0; image < slab.images; ++image) {
    kernels().transpose(values + image * area * channels, area, channels,
                        planes_of(x, slab, image, channels));
  }
}

void multiply_packed(const MatrixView& rows, const PackedWeight& weight, const Destination& destination) {
  const WeightProduct product = {&weight, destination};
  multiply_by_weights(rows, {&product, 1});
}

void convolve_forward(const Convolution& c, const Tensor& x, const Tensor& weights, const Tensor& bias,
                      const Tensor& y) {
  const std::vector<PackedWeight> packed = c.packed(weights, false);
  const int64_t batch = x.size(0);
  parallel_for(ceil_div(batch, c.slab_images()) * c.groups, c.nanoseconds(batch), [&](int64_t task) {
    const int64_t image = task / c.groups * c.slab_images();
    const Slab slab = {image, std::min(c.slab_images(), batch - image), task % c.groups};
    const Buffer input = channels_last(x, slab, c.inputs);
    const Buffer output = Buffer::of<float>(slab.images * c.positions() * c.outputs);
    const auto* in = input.data<float>();
    auto* out = output.data<float>();
    const float* shift = bias.data() + slab.group * c.outputs;
    if (c.depthwise) {
      const Kernels& k = kernels();
      for (int64_t row = 0; row < slab.images * c.positions(); ++row) {
        std::copy_n(shift, c.outputs, out + row * c.outputs);
      }
      c.for_each_tap(slab, [&](int64_t position, int64_t tap, int64_t pixel) {
        k.add_products(in + pixel, weights.data() + tap, c.inputs, out + position);
      });
    } else {
      c.for_each_block(slab, [&](int64_t first, int64_t rows, float* patches) {
        multiply_packed(c.gather(in, first, rows, patches), packed[slab.group],
                        {.out = out + first * c.outputs, .stride = c.outputs, .bias = shift});
      });
    }
    store_channels_first(out, y, slab, c.outputs);
  });
}

void convolve_backward(const Convolution& c, const Tensor& x, const Tensor& weights, Gradients& g) {
  const Kernels& k = kernels();
  const int64_t batch = x.size(0);
  const int64_t shards =
      std::clamp<int64_t>(std::min(batch, batch * c.positions() / kShardPositions), 1, kMaxShards);
  const std::vector<PackedWeight> packed =
      g.wanted[0] ? c.packed(weights, true) : std::vector<PackedWeight>();
  const Tensor dy = dense(g.incoming());
  const Tensor dx = g.wanted[0] ? Tensor::empty(x.shape()) : Tensor();
  const Tensor dweights = g.wanted[1] ? Tensor::zeros(Dims{shards} + weights.shape()) : Tensor();
  const Tensor dbias = Tensor::zeros({shards, dy.size(1)});

  const auto input_gradient = [&](const Slab& slab, const float* dout) {
    const Buffer sums = Buffer::of<float>(slab.images * c.pixels() * c.inputs);
    auto* din = sums.data<float>();
    std::fill_n(din, slab.images * c.pixels() * c.inputs, 0.0F);
    if (c.depthwise) {
      c.for_each_tap(slab, [&](int64_t position, int64_t tap, int64_t pixel) {
        k.add_products(dout + position, weights.data() + tap, c.inputs, din + pixel);
      });
    } else {
      c.for_each_block(slab, [&](int64_t first, int64_t rows, float* patches) {
        multiply_packed({dout + first * c.outputs, rows, c.outputs, c.outputs, 1}, packed[slab.group],
                        {patches, c.depth()});
        c.scatter(patches, first, rows, din);
      });
    }
    store_channels_first(din, dx, slab, c.inputs);
  };
  const auto add_weight_gradient = [&](const Slab& slab, const float* dout, float* dweight) {
    const Buffer input = channels_last(x, slab, c.inputs);
    const auto* in = input.data<float>();
    if (c.depthwise) {
      c.for_each_tap(slab, [&](int64_t position, int64_t tap, int64_t pixel) {
        k.add_products(dout + position, in + pixel, c.inputs, dweight + tap);
      });
    } else {
      c.for_each_block(slab, [&](int64_t first, int64_t rows, float* patches) {
        multiply({dout + first * c.outputs, c.outputs, rows, 1, c.outputs},
                 c.gather(in, first, rows, patches), adding_to(dweight, c.depth()));
      });
    }
  };

  parallel_for(shards * c.groups, 2 * c.nanoseconds(batch), [&](int64_t task) {
    const int64_t shard = task / c.groups;
    const int64_t end = batch * (shard + 1) / shards;
    for (int64_t image = batch * shard / shards; image < end; image += c.slab_images()) {
      const Slab slab = {image, std::min(c.slab_images(), end - image), task % c.groups};
      const Buffer dout = channels_last(dy, slab, c.outputs);
      if (dx) input_gradient(slab, dout.data<float>());
      if (dweights)
        add_weight_gradient(slab, dout.data<float>(), dweights.data() + task * weights.strides()[0]);
      for (int64_t row = 0; g.wanted[2] && row < slab.images * c.positions(); ++row) {
        k.add_scaled(dout.data<float>() + row * c.outputs, 1, c.outputs, dbias.data() + task * c.outputs);
      }
    }
  });
  g.of_inputs = {dx, dweights ? c.restored(sum_to(dweights, weights.shape())) : Tensor(),
                 sum_to(dbias, {dy.size(1)})};
}

}  // namespace

// Saves the input and the arranged weights; backward gathers the patches again.
Tensor convolve(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, PerAxis stride,
                PerAxis padding, PerAxis dilation, int64_t groups) {
  require(x.ndim() == 4 && weight.ndim() == 4 && weight.numel() > 0 && x.shape().from(1).product() > 0,
          Fault::kShape, "conv: shapes ", x.shape(), " and ", weight.shape(), " are not images and a kernel");
  require(groups >= 1 && weight.size(0) % groups == 0, Fault::kArgument, "conv: ", weight.size(0),
          " output channels do not divide into ", groups, " groups");
  require(x.size(1) == weight.size(1) * groups, Fault::kShape, "conv: the weight takes ",
          weight.size(1) * groups, " channels, but the input has ", x.size(1));
  if (bias) {
    require(bias->shape() == weight.shape().first(1), Fault::kShape, "conv: a bias of shape ", bias->shape(),
            " does not fit ", weight.size(0), " output channels");
  }
  const Tensor input = float_input("conv", x);
  const bool depthwise = groups > 1 && groups == x.size(1) && groups == weight.size(0);
  const int64_t parts = depthwise ? 1 : groups;
  const Convolution c = {
      .down = {x.size(2), weight.size(2), stride.first, padding.first, dilation.first},
      .across = {x.size(3), weight.size(3), stride.second, padding.second, dilation.second},
      .depthwise = depthwise,
      .groups = parts,
      .inputs = x.size(1) / parts,
      .outputs = weight.size(0) / parts};
  const Tensor weights = c.arranged(float_input("conv", weight));
  Tensor y =
      Tensor::empty({x.size(0), weight.size(0), std::ssize(c.down.places), std::ssize(c.across.places)});
  convolve_forward(c, input, weights, bias ? float_input("conv", *bias) : Tensor::zeros({weight.size(0)}), y);
  if (any_tracked(x, weight, bias.value_or(Tensor()))) {
    record("conv", {y}, {x, weight, bias.value_or(Tensor())},
           [c, saved = SavedTensor(input), saved_weights = SavedTensor(weights)](Gradients& g) {
             convolve_backward(c, saved.get(), saved_weights.get(), g);
           });
  }
  return y;
}

}  // namespace budwood
