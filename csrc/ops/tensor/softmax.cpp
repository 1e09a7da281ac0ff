#include "ops/tensor/softmax.h"

#include <cmath>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "ops/tensor/views.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

template <class Body>
void for_each_row(const Tensor& x, const Body& body) {
  const int64_t length = x.size(-1);
  parallel_ranges(length > 0 ? x.numel() / length : 0, 30 + 0.6 * static_cast<double>(length),
                  [&](int64_t begin, int64_t end) {
                    for (int64_t row = begin; row < end; ++row) body(row * length, length);
                  });
}

// softmax: dx = y (dy - y . dy).  log-softmax: dx = dy - exp(y) sum(dy).
Tensor softmax_backward(const Tensor& y, const Tensor& dy, bool log) {
  Tensor dx = Tensor::empty(y.shape());
  for_each_row(y, [&](int64_t start, int64_t length) {
    const float* out = y.data() + start;
    const float* grad = dy.data() + start;
    float* result = dx.data() + start;
    if (log) {
      double total = 0;
      for (int64_t i = 0; i < length; ++i) total += grad[i];
      kernels().exponentiate(out, 0, 1, length, result);
      for (int64_t i = 0; i < length; ++i) result[i] = grad[i] - result[i] * static_cast<float>(total);
    } else {
      float mean = 0;
      kernels().dot_rows(out, grad, 1, length, &mean);
      for (int64_t i = 0; i < length; ++i) result[i] = out[i] * (grad[i] - mean);
    }
  });
  return dx;
}

}  // namespace

LogSumExp softmax_row(const float* x, int64_t count, float factor, float* out) {
  const Kernels& k = kernels();
  const float peak = k.maximum(x, count);
  const float sum = k.exponentiate(x, peak, 1, count, out);
  if (out != nullptr) k.scale(out, factor / sum, count, out);
  return {peak, std::log(sum)};
}

// Saves its result.
Tensor softmax(const Tensor& x, int64_t axis, bool log) {
  const char* name = log ? "log_softmax" : "softmax";
  const int along = checked_axis(name, axis, x.shape());
  const int last = x.ndim() - 1;
  if (along != last) return clone(swap_axes(softmax(swap_axes(x, along, last), last, log), along, last));

  const Tensor input = float_input(name, x);
  const Tensor wide = Tensor::empty(x.shape());
  for_each_row(input, [&](int64_t start, int64_t length) {
    const float* in = input.data() + start;
    float* out = wide.data() + start;
    const LogSumExp normalizer = softmax_row(in, length, 1, log ? nullptr : out);
    for (int64_t i = 0; log && i < length; ++i) out[i] = normalizer.log_probability(in[i]);
  });
  Tensor y = dense(wide, x.dtype());
  if (is_tracked(x)) {
    record(name, {y}, {x}, [log, saved = SavedTensor(wide)](Gradients& g) {
      g.of_inputs[0] = softmax_backward(saved.get(), dense(g.incoming()), log);
    });
  }
  return y;
}

}  // namespace budwood
