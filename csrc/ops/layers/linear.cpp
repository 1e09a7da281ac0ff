#include "ops/layers/linear.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ops/tensor/checks.h"
#include "ops/tensor/reduce.h"
#include "ops/tensor/views.h"
#include "runtime/thread_pool.h"
#include "tensor/product.h"

namespace budwood {
namespace {

Dims with_last(const Dims& shape, int64_t size) { return shape.with(shape.size() - 1, size); }

// Like float_input, but a matrix keeps its strides: the product packs it anyway.
Tensor matrix_input(const char* operation, const Tensor& x) {
  return x.dtype() == DType::kFloat32 ? x : float_input(operation, x);
}

// a^T b, the gradient of a weight, for contiguous tensors with the same rows.
Tensor outer_products(const Tensor& a, const Tensor& b, float alpha = 1) {
  Tensor out = Tensor::empty({a.size(-1), b.size(-1)});
  multiply(transposed(rows_of(a)), rows_of(b), {.out = out.data(), .stride = b.size(-1), .alpha = alpha});
  return out;
}

// Both have at least two axes, and the same batch axes.
Tensor batched_product(const Tensor& a, const Tensor& b) {
  const Dims batch = a.shape().first(a.ndim() - 2);
  Tensor out = Tensor::empty(batch + Dims{a.size(-2), b.size(-1)});
  const int64_t each = a.size(-2) * b.size(-1);
  const double nanoseconds = 300 + 0.02 * static_cast<double>(each) * static_cast<double>(a.size(-1));
  const auto product = [&](int64_t index) {
    MatrixView left = matrix_of(a);
    MatrixView right = matrix_of(b);
    for (int64_t axis = batch.size() - 1, rest = index; axis >= 0; rest /= batch[axis--]) {
      left.data += rest % batch[axis] * a.strides()[axis];
      right.data += rest % batch[axis] * b.strides()[axis];
    }
    multiply(left, right, {out.data() + index * each, b.size(-1)});
  };
  // Threads share out the matrices if there are enough, and each matrix's panels if not.
  const int64_t count = each > 0 ? batch.product() : 0;
  if (count >= 2 * int64_t{launch_width()}) {
    parallel_for(count, nanoseconds * static_cast<double>(count), product);
  } else {
    for (int64_t index = 0; index < count; ++index) product(index);
  }
  return out;
}

// The frozen adapters of one projection's rows, with the first half of their work done.
class AdaptedRows {
 public:
  AdaptedRows(const Batch& batch, int64_t site, const Dims& weight_shape, const MatrixView& x,
              std::optional<Rows> kind)
      : changes_(batch.changes_by_row(site, x.rows, kind)), order_(changes_.size()), rows_(changes_.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::sort(
        order_, {}, [&](int64_t row) { return std::pair(reinterpret_cast<uintptr_t>(changes_[row]), row); });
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

  const RowAdapter* rows() const { return rows_.data(); }
  double nanoseconds(int64_t inputs) const {
    return 0.12 * static_cast<double>(std::ssize(hidden_) * inputs);
  }

  // Rows are taken adapter by adapter, so that a factor is read by one thread, and is fetched in one sweep.
  void project_down(const MatrixView& x, int64_t index) {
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

 private:
  std::vector<const LowRank*> changes_;
  std::vector<int64_t> order_;
  std::vector<RowAdapter> rows_;
  std::vector<float> hidden_;
};

// Inputs: x, the residual, then each projection's weight and bias. Saves x only if a weight is trained.
void record_projections(const Tensors& outputs, const Tensors& inputs, const Tensor& x,
                        const std::vector<Projection>& projections) {
  std::vector<std::variant<SavedTensor, PackedWeight>> weights;
  bool trains = false;
  for (const auto& [weight, bias, site] : projections) {
    if (const Tensor plain = tensor_of(weight)) {
      weights.emplace_back(inputs[0].requires_grad() ? SavedTensor(as_f32(plain)) : SavedTensor());
      trains |= plain.requires_grad();
    } else {
      weights.emplace_back(std::get<PackedWeight>(weight));
    }
  }
  record(
      "linear", outputs, inputs,
      [weights, shape = x.shape(), saved = SavedTensor(trains ? x : Tensor())](Gradients& g) {
        Tensor& dx = g.of_inputs[0];
        g.of_inputs[1] = g.incoming();
        for (size_t i = 0; i < weights.size(); ++i) {
          const Tensor dy = dense(g.of_outputs[i]);
          if (!dy) continue;
          if (g.wanted[0]) {
            const Destination to = dx ? adding_to(dx.data(), shape.back()) : into(dx = Tensor::empty(shape));
            const auto* frozen = std::get_if<PackedWeight>(&weights[i]);
            frozen != nullptr ? multiply(rows_of(dy), *frozen, to)
                              : multiply(rows_of(dy), matrix_of(std::get<SavedTensor>(weights[i]).get()), to);
          }
          if (g.wanted[2 + 2 * i]) g.of_inputs[2 + 2 * i] = outer_products(dy, saved.get());
          if (g.wanted[3 + 2 * i]) g.of_inputs[3 + 2 * i] = sum_to(dy, {dy.size(-1)});
        }
      });
}

}  // namespace

Dims shape_of(const Weight& weight) {
  const auto* frozen = std::get_if<PackedWeight>(&weight);
  return frozen != nullptr ? Dims{frozen->outputs(), frozen->inputs()} : std::get<Tensor>(weight).shape();
}

Tensor tensor_of(const Weight& weight) {
  return std::holds_alternative<Tensor>(weight) ? std::get<Tensor>(weight) : Tensor();
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  require(a.ndim() >= 1 && b.ndim() >= 1 && a.size(-1) == b.size(b.ndim() == 1 ? 0 : -2), Fault::kShape,
          "matmul: shapes ", a.shape(), " and ", b.shape(), " cannot be multiplied");
  const Dims a_matrices = a.ndim() == 1 ? Dims{1, a.size(0)} : a.shape();
  const Dims b_matrices = b.ndim() == 1 ? Dims{b.size(0), 1} : b.shape();
  const Dims a_core = a_matrices.from(a_matrices.size() - 2);
  const Dims b_core = b_matrices.from(b_matrices.size() - 2);
  const Dims a_batch = a_matrices.first(a_matrices.size() - 2);
  const Dims b_batch = b_matrices.first(b_matrices.size() - 2);
  for (int back = 1; back <= std::min(a_batch.size(), b_batch.size()); ++back) {
    const int64_t i = a_batch[a_batch.size() - back];
    const int64_t j = b_batch[b_batch.size() - back];
    require(i == j || i == 1 || j == 1, Fault::kShape, "matmul: the batch axes of shapes ", a.shape(),
            " and ", b.shape(), " do not broadcast");
  }
  const Dims batch = broadcast_shapes("matmul", a_batch, b_batch);
  const Dims shape =
      batch + (a.ndim() > 1 ? a_core.first(1) : Dims()) + (b.ndim() > 1 ? b_core.from(1) : Dims());

  // Against a single matrix, the whole batch is one tall product.
  const bool tall = b_batch.empty();
  const Dims left_shape = tall ? Dims{a_batch.product() * a_core[0], a_core[1]} : a_matrices;
  const auto operand = [&](const Tensor& x, const Dims& own, const Dims& core) {
    const NoGrad no_grad;
    const Tensor matrices = reshape(matrix_input("matmul", x), own);
    return tall ? matrices : expand(matrices, batch + core);
  };
  const Tensor left = operand(a, left_shape, a_core);
  const Tensor right = operand(b, b_matrices, b_core);
  const Tensor product = batched_product(left, right);
  Tensor y = dense(product, a.dtype() == b.dtype() ? a.dtype() : DType::kFloat32).with_shape(shape);
  if (any_tracked(a, b)) {
    record("matmul", {y}, {a, b},
           [left_shape, b_matrices, a_shape = a.shape(), b_shape = b.shape(), product_shape = product.shape(),
            saved_left = SavedTensor(b.requires_grad() ? left : Tensor()),
            saved_right = SavedTensor(a.requires_grad() ? right : Tensor())](Gradients& g) {
             const auto flipped = [](const Tensor& x) { return swap_axes(x, x.ndim() - 2, x.ndim() - 1); };
             const Tensor dy = reshape(g.incoming(), product_shape);
             if (g.wanted[0]) {
               g.of_inputs[0] =
                   reshape(sum_to(batched_product(dy, flipped(saved_right.get())), left_shape), a_shape);
             }
             if (g.wanted[1]) {
               g.of_inputs[1] =
                   reshape(sum_to(batched_product(flipped(saved_left.get()), dy), b_matrices), b_shape);
             }
           });
  }
  return y;
}

Tensor linear(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias) {
  return project(x, {{weight, bias, -1}}, std::nullopt, nullptr)[0];
}

Tensors project(const Tensor& x, const std::vector<Projection>& projections,
                const std::optional<Tensor>& residual, const Batch* batch, std::optional<Rows> kind) {
  require(residual ? projections.size() == 1 : !projections.empty(), Fault::kArgument,
          "project needs a projection, and exactly one with a residual");
  const Tensor input = float_input("linear", x);
  const Tensor added = float_input("linear", residual.value_or(Tensor()));
  bool tracked = any_tracked(x, residual.value_or(Tensor()));
  Tensors outputs;
  Tensors converted;  // keeps the f32 weights and biases alive
  std::vector<WeightProduct> products;
  std::vector<AdaptedRows> adapted;
  outputs.reserve(projections.size());
  products.reserve(projections.size());
  for (const auto& [weight, bias, site] : projections) {
    const Dims shape = shape_of(weight);
    require(shape.size() == 2 && x.ndim() >= 1 && x.size(-1) == shape[1], Fault::kShape,
            "linear: an input of shape ", x.shape(), " does not fit a weight of shape ", shape);
    outputs.push_back(Tensor::empty(with_last(x.shape(), shape[0])));
    WeightProduct product = {std::get_if<PackedWeight>(&weight), into(outputs.back())};
    if (const Tensor plain = tensor_of(weight)) {
      product.weight = matrix_of(converted.emplace_back(matrix_input("linear", plain)));
      tracked |= is_tracked(plain);
    }
    if (bias) {
      require(bias->shape() == shape.first(1), Fault::kShape, "linear: a bias of shape ", bias->shape(),
              " does not fit a weight of shape ", shape);
      product.destination.bias = converted.emplace_back(float_input("linear", *bias)).data();
      tracked |= is_tracked(*bias);
    }
    if (added) {
      require(added.shape() == outputs.back().shape(), Fault::kShape, "linear: a residual of shape ",
              added.shape(), " does not fit an output of shape ", outputs.back().shape());
      product.destination.residual = added.data();
    }
    if (batch != nullptr && batch->adapts(site)) {
      adapted.reserve(projections.size());
      product.destination.adapters = adapted.emplace_back(*batch, site, shape, rows_of(input), kind).rows();
    }
    products.push_back(product);
  }
  require(adapted.empty() || !tracked, Fault::kAutograd,
          "a batch's frozen adapters work only under no_grad()");

  const MatrixView rows = rows_of(input);
  double nanoseconds = 0;
  for (const AdaptedRows& each : adapted) nanoseconds += each.nanoseconds(rows.columns);
  parallel_for(adapted.empty() ? 0 : rows.rows, nanoseconds, [&](int64_t index) {
    for (AdaptedRows& each : adapted) each.project_down(rows, index);
  });
  multiply_by_weights(rows, products);

  if (tracked) {
    Tensors inputs = {x, residual.value_or(Tensor())};
    for (const auto& [weight, bias, site] : projections)
      inputs.insert(inputs.end(), {tensor_of(weight), bias.value_or(Tensor())});
    record_projections(outputs, inputs, input, projections);
  }
  return outputs;
}

// Saves both factors and hidden = x down^T [rows, rank]. Saving x too would add half to what a frozen layer
// keeps.
Tensor add_low_rank(const Tensor& y, const Tensor& x, const Tensor& down, const Tensor& up, float scale) {
  require(x.ndim() >= 1 && down.ndim() == 2 && up.ndim() == 2 && down.size(1) == x.size(-1) &&
              up.size(1) == down.size(0) && y.shape() == with_last(x.shape(), up.size(0)),
          Fault::kShape, "LoRA: factors of shapes ", down.shape(), " and ", up.shape(), " do not map shape ",
          x.shape(), " to ", y.shape());
  const Tensor input = float_input("LoRA", x);
  const Tensor base = float_input("LoRA", y);
  const Tensor a = float_input("LoRA", down);
  const Tensor b = float_input("LoRA", up);
  const Tensor hidden = Tensor::empty(with_last(x.shape(), a.size(0)));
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
