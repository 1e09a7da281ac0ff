#include "ops/layers/linear.h"

#include <algorithm>
#include <utility>

#include "ops/tensor/checks.h"
#include "ops/tensor/reduce.h"
#include "ops/tensor/views.h"
#include "runtime/thread_pool.h"
#include "tensor/product.h"

namespace budwood {
namespace {

// Like float_input, but a matrix keeps its strides: the product packs it anyway.
Tensor matrix_input(const char* operation, const Tensor& x) {
  return x.dtype() == DType::kFloat32 ? x : float_input(operation, x);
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

// One projection's part in the backward pass.
struct ProjectionNode {
  enum Input : uint8_t { kWeight, kBias, kDown, kUp, kInputs };

  std::variant<SavedTensor, PackedWeight> weight;
  std::optional<AppliedLora> lora;

  // Its inputs start at `first`. It adds to the gradient of x, which is input 0.
  void backward(const Tensor& dy, const Dims& shape, const Tensor& x, size_t first, Gradients& g) const {
    const auto term = lora ? std::optional(lora->backward(rows_of(dy))) : std::nullopt;
    if (g.wanted[0]) {
      Tensor& dx = g.of_inputs[0];
      Destination to = dx ? adding_to(dx.data(), shape.back()) : into(dx = Tensor::empty(shape));
      to.loras = term ? term->rows() : nullptr;
      const auto* plain = std::get_if<SavedTensor>(&weight);
      multiply_back(dy, plain != nullptr ? Weight(plain->get()) : Weight(std::get<PackedWeight>(weight)), to);
    }
    if (g.wanted[first + kWeight]) g.of_inputs[first + kWeight] = outer_products(dy, x);
    if (g.wanted[first + kBias]) g.of_inputs[first + kBias] = sum_to(dy, {dy.size(-1)});
    if (!lora || !term) return;
    if (g.wanted[first + kDown]) g.of_inputs[first + kDown] = outer_products(term->hidden(), x);
    if (g.wanted[first + kUp]) g.of_inputs[first + kUp] = lora->up_gradient(dy);
  }
};

// Inputs: x, the residual, then each projection's. `values` is x as dense f32. It is saved only if a weight
// is trained: for a LoRA, that would add half to what a frozen layer keeps.
void record_projections(const Tensors& outputs, const Tensor& x, const Tensor& values, const Tensor& residual,
                        const std::vector<Projection>& projections,
                        std::vector<std::optional<AppliedLora>> loras) {
  Tensors inputs = {x, residual};
  std::vector<ProjectionNode> nodes;
  bool trains_weight = false;
  bool trains_lora = false;
  for (const auto& [weight, bias, site, lora] : projections) {
    const Tensor plain = tensor_of(weight);
    const auto [down, up, scale] = lora.value_or(LoraFactors());
    inputs.insert(inputs.end(), {plain, bias.value_or(Tensor()), down, up});
    nodes.push_back(
        {SavedTensor(plain && x.requires_grad() ? as_f32(plain) : Tensor()), std::move(loras[nodes.size()])});
    if (!plain) nodes.back().weight = std::get<PackedWeight>(weight);
    trains_weight |= plain && plain.requires_grad();
    trains_lora |= down && down.requires_grad();
  }
  std::function<Tensor()> x_again = [saved = SavedTensor(trains_weight ? values : Tensor())] {
    return saved.get();
  };
  if (trains_lora && !trains_weight) x_again = save_or_recompute(x, values);
  record("linear", outputs, inputs, [nodes, x_again, shape = x.shape()](Gradients& g) {
    g.of_inputs[1] = g.incoming();
    const Tensor input = x_again();
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (const Tensor dy = dense(g.of_outputs[i]))
        nodes[i].backward(dy, shape, input, 2 + i * ProjectionNode::kInputs, g);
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

void multiply_back(const Tensor& dy, const Weight& weight, const Destination& to) {
  const auto* frozen = std::get_if<PackedWeight>(&weight);
  frozen != nullptr ? multiply(rows_of(dy), *frozen, to)
                    : multiply(rows_of(dy), matrix_of(std::get<Tensor>(weight)), to);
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
  return project(x, {{weight, bias, -1, std::nullopt}}, std::nullopt, nullptr)[0];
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
  std::vector<std::optional<AppliedLora>> loras(projections.size());
  std::vector<LowRankTerm> terms;
  outputs.reserve(projections.size());
  products.reserve(projections.size());
  for (const auto& [weight, bias, site, lora] : projections) {
    const Dims shape = shape_of(weight);
    require(shape.size() == 2 && x.ndim() >= 1 && x.size(-1) == shape[1], Fault::kShape,
            "linear: an input of shape ", x.shape(), " does not fit a weight of shape ", shape);
    outputs.push_back(Tensor::empty(x.shape().with_last(shape[0])));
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
    if (lora) {
      terms.reserve(projections.size());
      AppliedLora& applied = loras[products.size()].emplace(*lora, shape);
      product.destination.loras = terms.emplace_back(applied.forward(rows_of(input))).rows();
      tracked |= any_tracked(std::get<0>(*lora), std::get<1>(*lora));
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

  if (tracked)
    record_projections(outputs, x, input, residual.value_or(Tensor()), projections, std::move(loras));
  return outputs;
}

}  // namespace budwood
