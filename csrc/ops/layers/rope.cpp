#include "ops/layers/rope.h"

#include <cmath>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

Tensor rotated(const Tensor& x, const Tensor& table, float sign) {
  const int64_t width = x.size(1);
  const int64_t head_dim = table.size(1);
  Tensor y = Tensor::empty(x.shape());
  parallel_ranges(x.size(0), 0.2 * static_cast<double>(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      kernels().rotate(x.data() + row * width, table.data() + row * head_dim, width / head_dim, head_dim / 2,
                       sign, y.data() + row * width);
    }
  });
  return y;
}

}  // namespace

Tensor rotary_table(const Tensor& frequencies, const Batch& batch, float scale) {
  const Tensor input = float_input("rotary_table", frequencies);
  const int64_t half = input.numel();
  Tensor table = Tensor::empty({batch.size(), 2 * half});
  parallel_ranges(batch.size(), 15.0 * static_cast<double>(half), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* out = table.data() + row * 2 * half;
      for (int64_t i = 0; i < half; ++i) {
        const float angle = static_cast<float>(batch.positions()[row]) * input.data()[i];  // f32, as trained
        out[i] = std::cos(angle) * scale;
        out[half + i] = std::sin(angle) * scale;
      }
    }
  });
  return table;
}

Tensor rope(const Tensor& x, const Tensor& table) {
  require(x.ndim() == 2 && table.ndim() == 2 && x.size(0) == table.size(0) && table.size(1) > 0 &&
              table.size(1) % 2 == 0 && x.size(1) % table.size(1) == 0,
          Fault::kShape, "rope: an input of shape ", x.shape(), " does not fit a table of shape ",
          table.shape());
  const Tensor angles = float_input("rope", table);
  Tensor y = rotated(float_input("rope", x), angles, 1);
  if (is_tracked(x)) {
    record("rope", {y}, {x}, [saved = SavedTensor(angles)](Gradients& g) {
      g.of_inputs[0] = rotated(dense(g.incoming()), saved.get(), -1);
    });
  }
  return y;
}

}  // namespace budwood
