#include "ops/layers/norm.h"

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "ops/tensor/reduce.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

// Each task sums its rows' parameter gradients apart, so the total does not depend on the threads.
constexpr int64_t kRowsPerTask = 32;

int64_t runs_in(const Tensor& x, const Norm& norm) { return norm.size > 0 ? x.numel() / norm.size : 0; }

void normalize_backward(Norm norm, const Tensor& x, const Tensor& weight, Gradients& g) {
  norm.weight = weight.data();
  const int64_t rows = runs_in(x, norm);
  const int64_t tasks = ceil_div(rows, kRowsPerTask);
  const Tensor dy = dense(g.incoming());
  const Tensor dx = Tensor::empty(x.shape());
  const Tensor dweight = g.wanted[1] ? Tensor::zeros({tasks, norm.size}) : Tensor();
  const Tensor dbias = g.wanted[2] ? Tensor::zeros({tasks, norm.size}) : Tensor();
  parallel_for(tasks, 0.5 * static_cast<double>(x.numel()), [&](int64_t task) {
    const auto share = [&](const Tensor& sums) { return sums ? sums.data() + task * norm.size : nullptr; };
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      const int64_t at = row * norm.size;
      kernels().normalize_backward(norm, x.data() + at, dy.data() + at, dx.data() + at, share(dweight),
                                   share(dbias));
    }
  });
  g.of_inputs = {dx, dweight ? sum_to(dweight, {norm.size}) : Tensor(),
                 dbias ? sum_to(dbias, {norm.size}) : Tensor()};
}

// Saves x and the weight; the moments are cheaper to find again than to keep.
Tensor normalize(const char* name, const Tensor& x, const Tensor& weight, const Tensor& bias, float eps,
                 float offset, bool centered) {
  require(x.ndim() >= 1 && weight.ndim() == 1 &&
              (weight.numel() > 0 ? x.size(-1) % weight.numel() : x.size(-1)) == 0,
          Fault::kShape, name, ": an input of shape ", x.shape(), " does not fit a weight of shape ",
          weight.shape());
  if (bias) {
    require(bias.shape() == weight.shape(), Fault::kShape, name, ": a bias of shape ", bias.shape(),
            " does not fit a weight of shape ", weight.shape());
  }
  const Tensor input = float_input(name, x);
  const Tensor gain = float_input(name, weight);
  const Tensor shift = float_input(name, bias);
  const Norm norm = {gain.data(), shift.data(), gain.numel(), eps, offset, centered};
  Tensor y = Tensor::empty(x.shape());
  parallel_ranges(runs_in(x, norm), 0.25 * static_cast<double>(norm.size), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      kernels().normalize(norm, input.data() + row * norm.size, y.data() + row * norm.size);
    }
  });
  if (any_tracked(x, weight, bias)) {
    record(name, {y}, {x, weight, bias},
           [norm, saved = SavedTensor(input), saved_gain = SavedTensor(gain)](Gradients& g) {
             normalize_backward(norm, saved.get(), saved_gain.get(), g);
           });
    y.history().producer->recompute =
        [=, saved = std::array{SavedTensor(input), SavedTensor(gain), SavedTensor(shift)}] {
          return normalize(name, saved[0].get(), saved[1].get(), saved[2].get(), eps, offset, centered);
        };
  }
  return y;
}

}  // namespace

Tensor rms_norm(const Tensor& x, const Tensor& weight, float eps, float offset) {
  return normalize("rms_norm", x, weight, {}, eps, offset, false);
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, float eps) {
  return normalize("layer_norm", x, weight, bias.value_or(Tensor()), eps, 0, true);
}

}  // namespace budwood
