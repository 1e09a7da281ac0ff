#include "ops/layers/loss.h"

#include <numeric>
#include <optional>

#include "ops/tensor/checks.h"
#include "ops/tensor/elementwise.h"
#include "ops/tensor/softmax.h"
#include "ops/tensor/views.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"
#include "tensor/product.h"

namespace budwood {
namespace {

constexpr int64_t kLogitChunkBytes = int64_t{48} << 20;
constexpr int64_t kIgnored = -1;

// A private copy of the targets, with kIgnored for those that carry no loss.
Tensor checked_targets(const char* name, const Tensor& targets, const Dims& logits,
                       std::optional<int64_t> ignored) {
  require(logits.size() == 2 && targets.shape() == logits.first(1), Fault::kShape, name, ": logits of shape ",
          logits, " do not fit targets of shape ", targets.shape());
  Tensor copy = index_input(name, targets);
  for (int64_t& target : std::span(copy.data<int64_t>(), logits[0])) {
    require(target == ignored || (target >= 0 && target < logits[1]), Fault::kRange, name, ": target ",
            target, " is out of range for ", logits[1], " classes");
    if (target == ignored) target = kIgnored;
  }
  return copy;
}

// Writes each row's loss and, unless `grads` is null, weight(row) * (softmax - one-hot), which may replace
// the logits.
template <class RowWeight>
void cross_entropy_rows(const MatrixView& logits, const int64_t* targets, float* losses, float* grads,
                        const RowWeight& weight) {
  parallel_ranges(
      logits.rows, 30 + 0.6 * static_cast<double>(logits.columns), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          const float* x = logits.data + row * logits.columns;
          float* grad = grads != nullptr ? grads + row * logits.columns : nullptr;
          if (targets[row] == kIgnored) {
            losses[row] = 0;
            if (grad != nullptr) std::fill_n(grad, logits.columns, 0);
            continue;
          }
          const float chosen = x[targets[row]];
          losses[row] = 0 - softmax_row(x, logits.columns, weight(row), grad).log_probability(chosen);
          if (grad != nullptr) grad[targets[row]] -= weight(row);
        }
      });
}

Tensor total_of(const Tensor& losses, double divisor) {
  return full({}, std::accumulate(losses.data(), losses.data() + losses.numel(), 0.0) / divisor,
              DType::kFloat32);
}

// Leaves logits / softcap in `logits`, for the slope.
void apply_softcap(const Tensor& logits, float softcap, const Tensor& capped) {
  parallel_ranges(logits.numel(), 0.5, [&](int64_t begin, int64_t end) {
    kernels().scale(logits.data() + begin, 1 / softcap, end - begin, logits.data() + begin);
    kernels().activate(Activation::kTanh, logits.data() + begin, nullptr, end - begin, capped.data() + begin);
    kernels().scale(capped.data() + begin, softcap, end - begin, capped.data() + begin);
  });
}

// Overwrites those quotients with the logits' gradient, in which the two factors of softcap cancel.
void softcap_backward(const Tensor& quotients, const Tensor& dcapped) {
  parallel_ranges(quotients.numel(), 0.5, [&](int64_t begin, int64_t end) {
    kernels().activate_backward(Activation::kTanh, quotients.data() + begin, nullptr, dcapped.data() + begin,
                                end - begin, quotients.data() + begin, nullptr);
  });
}

}  // namespace

// Saves the logits, and takes their softmax again.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, int64_t ignore_index, bool mean) {
  const Tensor classes = checked_targets("cross_entropy", targets, logits.shape(), ignore_index);
  const Tensor input = float_input("cross_entropy", logits);
  const auto counted =
      static_cast<float>(classes.numel() - std::ranges::count(indices_of(classes), kIgnored));
  const Tensor losses = Tensor::empty(classes.shape());
  cross_entropy_rows(rows_of(input), classes.data<int64_t>(), losses.data(), nullptr,
                     [](int64_t) { return 1.0F; });
  Tensor y = mean ? total_of(losses, counted) : losses;
  if (is_tracked(logits)) {
    record("cross_entropy", {y}, {logits},
           [classes, counted, mean, saved = SavedTensor(input)](Gradients& g) {
             const Tensor dy = dense(g.incoming());
             const Tensor unused = Tensor::empty(classes.shape());
             g.of_inputs[0] = Tensor::empty(saved.get().shape());
             cross_entropy_rows(rows_of(saved.get()), classes.data<int64_t>(), unused.data(),
                                g.of_inputs[0].data(),
                                [&](int64_t row) { return mean ? *dy.data() / counted : dy.data()[row]; });
           });
  }
  return y;
}

// Saves the difference.
Tensor mse_loss(const Tensor& prediction, const Tensor& target) {
  require(prediction.shape() == target.shape(), Fault::kShape, "mse_loss: shapes ", prediction.shape(),
          " and ", target.shape(), " differ");
  check_arithmetic("mse_loss", target.dtype());
  const Tensor difference = Tensor::empty(prediction.shape());
  map_pairs<float, float>(difference, float_input("mse_loss", prediction), as_f32(target), std::minus());
  const auto count = static_cast<double>(difference.numel());
  const float* values = difference.data();
  const double squares = std::transform_reduce(values, values + difference.numel(), 0.0, std::plus(),
                                               [](double v) { return v * v; });
  Tensor y = full({}, squares / count, DType::kFloat32);
  if (any_tracked(prediction, target)) {
    record("mse_loss", {y}, {prediction, target}, [difference, count](Gradients& g) {
      const double slope = 2 * *g.incoming().data() / count;
      if (g.wanted[0]) g.of_inputs[0] = binary(Binary::kMul, difference, Number(slope));
      if (g.wanted[1]) g.of_inputs[1] = binary(Binary::kMul, difference, Number(-slope));
    });
  }
  return y;
}

// The gradients are taken during the forward pass, while each chunk of logits exists, and are all that is
// saved.
Tensor head_loss(const Tensor& hidden, const Weight& weight, const Tensor& targets, float softcap) {
  const Dims shape = shape_of(weight);
  require(hidden.ndim() == 2 && shape.size() == 2 && hidden.size(1) == shape[1] && shape[0] > 0,
          Fault::kShape, "head_loss: an input of shape ", hidden.shape(), " does not fit a weight of shape ",
          shape);
  const int64_t rows = hidden.size(0);
  const Tensor classes = checked_targets("head_loss", targets, {rows, shape[0]}, std::nullopt);
  const Tensor input = float_input("head_loss", hidden);
  const Tensor plain = float_input("head_loss", tensor_of(weight));
  const Tensor dhidden = is_tracked(hidden) ? Tensor::empty(hidden.shape()) : Tensor();
  const Tensor dweight = is_tracked(tensor_of(weight)) ? Tensor::zeros(shape) : Tensor();
  const Tensor losses = Tensor::empty({rows});

  const int64_t chunks = std::max<int64_t>(1, ceil_div(rows * shape[0] * 4, kLogitChunkBytes));
  const int64_t height = ceil_div(rows, chunks);
  for (int64_t first = 0; first < rows; first += height) {
    const NoGrad no_grad;
    const Tensor part = slice(input, 0, first, std::min(rows, first + height), 1);
    const Tensor logits = linear(part, weight, std::nullopt);
    const Tensor capped = softcap != 0 ? Tensor::empty(logits.shape()) : logits;
    if (softcap != 0) apply_softcap(logits, softcap, capped);
    cross_entropy_rows(rows_of(capped), classes.data<int64_t>() + first, losses.data() + first,
                       dhidden || dweight ? capped.data() : nullptr, [](int64_t) { return 1.0F; });
    if (softcap != 0 && (dhidden || dweight)) softcap_backward(logits, capped);
    if (dhidden) {
      const Destination to = {dhidden.data() + first * shape[1], shape[1]};
      plain ? multiply(rows_of(logits), matrix_of(plain), to)
            : multiply(rows_of(logits), std::get<PackedWeight>(weight), to);
    }
    if (dweight) multiply(transposed(rows_of(logits)), rows_of(part), adding_to(dweight.data(), shape[1]));
  }

  Tensor y = total_of(losses, 1);
  if (dhidden || dweight) {
    record("head_loss", {y}, {hidden, tensor_of(weight)}, [dhidden, dweight](Gradients& g) {
      if (dhidden) g.of_inputs[0] = binary(Binary::kMul, dhidden, g.incoming());
      if (dweight) g.of_inputs[1] = binary(Binary::kMul, dweight, g.incoming());
    });
  }
  return y;
}

}  // namespace budwood
