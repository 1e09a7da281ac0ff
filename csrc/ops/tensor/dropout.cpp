#include "ops/tensor/dropout.h"

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"

namespace budwood {

// Saves nothing but the keys: the gradient is the same dropout again.
Tensor dropout(const Tensor& x, double p, uint64_t key, const std::optional<Tensor>& row_keys) {
  require(p >= 0 && p <= 1, Fault::kArgument, "dropout: the probability must be from 0 to 1, not ", p);
  const Tensor input = float_input("dropout", x);
  const int64_t columns = x.ndim() > 0 ? x.size(-1) : 1;
  const int64_t rows = x.shape().first(std::max(x.ndim() - 1, 0)).product();
  const Tensor keys = row_keys ? index_input("dropout", *row_keys) : Tensor();
  if (keys) {
    require(keys.numel() == rows, Fault::kShape, "dropout: row keys of shape ", keys.shape(),
            " do not fit an input of shape ", x.shape());
  }
  const auto threshold = static_cast<uint64_t>(p * 0x1p32);
  const auto gain = static_cast<float>(p < 1 ? 1 / (1 - p) : 0);
  const Tensor wide = Tensor::empty(x.shape());
  parallel_ranges(columns > 0 ? rows : 0, static_cast<double>(columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint64_t row_key = random_word(key, keys ? keys.data<int64_t>()[row] : row);
      const float* in = input.data() + row * columns;
      float* out = wide.data() + row * columns;
      for (int64_t i = 0; i < columns; ++i) {
        out[i] = in[i] * (gain * static_cast<float>(random_word(row_key, i) >> 32 >= threshold));
      }
    }
  });
  Tensor y = dense(wide, x.dtype());
  if (is_tracked(x)) {
    record("dropout", {y}, {x}, [p, key, keys](Gradients& g) {
      g.of_inputs[0] = dropout(g.incoming(), p, key, keys ? std::optional(keys) : std::nullopt);
    });
  }
  return y;
}

}  // namespace budwood
