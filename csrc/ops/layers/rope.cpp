#include "ops/layers/rope.h"

#include <algorithm>
#include <cmath>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

Tensor rotated(const Tensor& x, const Tensor& table, int64_t head_dim, float sign) {
  const int64_t width = x.size(1);
  const int64_t turned = table.size(1);
  Tensor y = Tensor::empty(x.shape());
  parallel_ranges(x.size(0), 0.2 * static_cast<double>(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* in = x.data() + row * width;
      const float* angles = table.data() + row * turned;
      float* out = y.data() + row * width;
      if (turned == head_dim) {
        kernels().rotate(in, angles, width / head_dim, turned / 2, sign, out);
        continue;
      }
      std::copy_n(in, width, out);
      for (int64_t at = 0; at < width; at += head_dim)
        kernels().rotate(in + at, angles, 1, turned / 2, sign, out + at);
    }
  });
  return y;
}

Tensor angle_table(const Batch& batch, int64_t half, float scale,
                   FunctionRef<const float*(int64_t)> frequencies_of) {
  Tensor table = Tensor::empty({batch.size(), 2 * half});
  parallel_ranges(batch.size(), 15.0 * static_cast<double>(half), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* frequencies = frequencies_of(row);
      float* out = table.data() + row * 2 * half;
      for (int64_t i = 0; i < half; ++i) {
        const float angle = static_cast<float>(batch.positions()[row]) * frequencies[i];  // f32, as trained
        out[i] = std::cos(angle) * scale;
        out[half + i] = std::sin(angle) * scale;
      }
    }
  });
  return table;
}

}  // namespace

Tensor rotary_table(const Tensor& frequencies, const Batch& batch, float scale) {
  const Tensor input = float_input("rotary_table", frequencies);
  return angle_table(batch, input.numel(), scale, [&](int64_t) -> const float* { return input.data(); });
}

Tensor long_rotary_table(const Tensor& frequencies, const Batch& batch, float scale, int64_t threshold) {
  require(frequencies.ndim() >= 1 && frequencies.size(0) == 2, Fault::kShape,
          "long_rotary_table: frequencies of shape ", frequencies.shape(), " do not have two rows");
  const Tensor input = float_input("long_rotary_table", frequencies);
  const int64_t half = input.numel() / 2;
  return angle_table(batch, half, scale, [&](int64_t row) -> const float* {
    const Batch::Sequence& sequence = batch.sequences()[batch.sequence_ids(Rows::kTokens)[row]];
    return input.data() + (sequence.length > threshold ? half : 0);
  });
}

Tensor rope(const Tensor& x, const Tensor& table, int64_t head_dim) {
  if (head_dim == 0 && table.ndim() == 2) head_dim = table.size(1);
  require(x.ndim() == 2 && table.ndim() == 2 && x.size(0) == table.size(0) && table.size(1) > 0 &&
              table.size(1) % 2 == 0 && head_dim >= table.size(1) && x.size(1) % head_dim == 0,
          Fault::kShape, "rope: an input of shape ", x.shape(), " does not fit a table of shape ",
          table.shape(), " and heads of ", head_dim);
  const Tensor angles = float_input("rope", table);
  Tensor y = rotated(float_input("rope", x), angles, head_dim, 1);
  if (is_tracked(x)) {
    record("rope", {y}, {x}, [head_dim, saved = SavedTensor(angles)](Gradients& g) {
      g.of_inputs[0] = rotated(dense(g.incoming()), saved.get(), head_dim, -1);
    });
  }
  return y;
}

Tensor position_scales(const Batch& batch, float beta, int64_t period) {
  require(period >= 1, Fault::kArgument, "position_scales: the period cannot be ", period);
  Tensor scales = Tensor::empty({batch.size(), 1});
  std::ranges::transform(batch.positions(), scales.data(), [&](int64_t position) {
    const int64_t periods = position / period;
    return 1 + beta * std::log1p(static_cast<float>(periods));
  });
  return scales;
}

}  // namespace budwood
