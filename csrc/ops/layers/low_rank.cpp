#include "ops/layers/low_rank.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ops/tensor/checks.h"
#include "ops/tensor/views.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"
#include "tensor/product.h"

namespace budwood {

AdaptedRows::AdaptedRows(const Batch& batch, int64_t site, const Dims& weight_shape, const MatrixView& x,
                         std::optional<Rows> kind)
    : changes_(batch.changes_by_row(site, x.rows, kind)), order_(changes_.size()), rows_(changes_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {},
                    [&](int64_t row) { return std::pair(reinterpret_cast<uintptr_t>(changes_[row]), row); });
  int64_t total_rank = 0;
  for (const LowRank* change : changes_) {
    if (change == nullptr) continue;
    change->check_fits(weight_shape[0], weight_shape[1]);
    total_rank += change->rank();
  }
  hidden_.resize(total_rank + 1);
  const float* hidden = hidden_.data();
  for (size_t row = 0; row < rows_.size(); ++row) {
    if (const LowRank* change = changes_[row]) {
      rows_[row] = {std::exchange(hidden, hidden + change->rank()), change->up.data(), change->gain.data(),
                    change->rank()};
    }
  }
}

// Rows are taken adapter by adapter, so that a factor is read by one thread, and is fetched in one sweep.
void AdaptedRows::project_down(const MatrixView& x, int64_t index) {
  const int64_t row = order_[index];
  const LowRank* change = changes_[row];
  if (change == nullptr) return;
  const float* down = change->down.data();
  if (index == 0 || changes_[order_[index - 1]] != change) {
    for (int64_t i = 0, count = change->down.numel(); i < count; i += 16) __builtin_prefetch(down + i);
  }
  kernels().dot_rows(x.data + row * x.row_stride, down, change->rank(), x.columns,
                     hidden_.data() + (rows_[row].hidden - hidden_.data()));
}

LowRankTerm::LowRankTerm(const MatrixView& x, const Tensor& down, const Tensor& up)
    : hidden_(Tensor::empty({x.rows, down.size(0)})), panels_(as_panels(up)), rows_(x.rows) {
  constexpr int64_t kTaskRows = 12;
  const int64_t rank = down.size(0);
  const double nanoseconds =
      static_cast<double>(x.rows * x.columns) * (0.3 + 0.02 * static_cast<double>(rank));
  parallel_for(ceil_div(x.rows, kTaskRows), nanoseconds, [&](int64_t task) {
    const int64_t first = task * kTaskRows;
    kernels().dot_table(row_range(x, first, std::min(kTaskRows, x.rows - first)), down.data(), rank,
                        hidden_.data() + first * rank);
  });
  for (int64_t row = 0; row < x.rows; ++row)
    rows_[row] = {hidden_.data() + row * rank, panels_.data(), nullptr, rank};
}

AppliedLora::AppliedLora(const LoraFactors& factors, const Dims& weight_shape)
    : scale_(std::get<2>(factors)) {
  const auto& [down, up, scale] = factors;
  require(down.ndim() == 2 && down.size(1) == weight_shape[1] &&
              up.shape() == Dims{weight_shape[0], down.size(0)},
          Fault::kShape, "LoRA: factors of shapes ", down.shape(), " and ", up.shape(),
          " do not fit a weight of shape ", weight_shape);
  down_ = SavedTensor(float_input("LoRA", down));
  up_ = SavedTensor(float_input("LoRA", up));
}

LowRankTerm AppliedLora::forward(const MatrixView& x) {
  LowRankTerm term(x, down_.get(), scaled_up(false));
  hidden_ = term.hidden();
  return term;
}

LowRankTerm AppliedLora::backward(const MatrixView& dy) const {
  return {dy, scaled_up(true), swap_axes(down_.get(), 0, 1)};
}

// As its transpose, so that the long axis lies across the lanes.
Tensor AppliedLora::up_gradient(const Tensor& dy) const {
  return swap_axes(outer_products(hidden_, dy, scale_), 0, 1);
}

Tensor AppliedLora::scaled_up(bool transpose) const {
  const Tensor& up = up_.get();
  Tensor scaled = Tensor::empty(transpose ? Dims{up.size(1), up.size(0)} : up.shape());
  if (transpose) kernels().transpose(up.data(), up.size(0), up.size(1), scaled.data());
  kernels().scale(transpose ? scaled.data() : up.data(), scale_, up.numel(), scaled.data());
  return scaled;
}

// Saves both factors and hidden = x down^T [rows, rank]. Saving x too would add half to what a frozen layer
// keeps.
Tensor add_low_rank(const Tensor& y, const Tensor& x, const Tensor& down, const Tensor& up, float scale) {
  require(x.ndim() >= 1 && down.ndim() == 2 && up.ndim() == 2 && down.size(1) == x.size(-1) &&
              up.size(1) == down.size(0) && y.shape() == x.shape().with_last(up.size(0)),
          Fault::kShape, "LoRA: factors of shapes ", down.shape(), " and ", up.shape(), " do not map shape ",
          x.shape(), " to ", y.shape());
  const Tensor input = float_input("LoRA", x);
  const Tensor base = float_input("LoRA", y);
  const Tensor a = float_input("LoRA", down);
  const Tensor b = float_input("LoRA", up);
  const Tensor hidden = Tensor::empty(x.shape().with_last(a.size(0)));
  Tensor out = Tensor::empty(y.shape());
  multiply(rows_of(input), transposed(matrix_of(a)), into(hidden));
  multiply(rows_of(hidden), transposed(matrix_of(b)),
           {.out = out.data(), .stride = out.size(-1), .alpha = scale, .residual = base.data()});
  if (any_tracked(y, x, down, up)) {
    record("lora", {out}, {y, x, down, up},
           [hidden, scale, shape = x.shape(), x_again = save_or_recompute(x, input), saved_a = SavedTensor(a),
            saved_b = SavedTensor(b)](Gradients& g) {
             const Tensor dy = dense(g.incoming());
             const Tensor dhidden = Tensor::empty(hidden.shape());
             multiply(rows_of(dy), matrix_of(saved_b.get()),
                      {.out = dhidden.data(), .stride = hidden.size(-1), .alpha = scale});
             g.of_inputs[0] = dy;
             if (g.wanted[1]) {
               g.of_inputs[1] = Tensor::empty(shape);
               multiply(rows_of(dhidden), matrix_of(saved_a.get()), into(g.of_inputs[1]));
             }
             if (g.wanted[2]) g.of_inputs[2] = outer_products(dhidden, x_again());
             // As its transpose, so that the long axis lies across the lanes.
             if (g.wanted[3]) g.of_inputs[3] = swap_axes(outer_products(hidden, dy, scale), 0, 1);
           });
  }
  return out;
}

}  // namespace budwood
