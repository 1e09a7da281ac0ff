#include "ops/layers/recurrent.h"

#include <algorithm>

#include "ops/tensor/checks.h"
#include "ops/tensor/reduce.h"
#include "ops/tensor/views.h"
#include "runtime/thread_pool.h"
#include "tensor/product.h"

namespace budwood {
namespace {

// With fewer sequences to a thread, reading the weights would cost more than multiplying by them.
constexpr int64_t kSequencesPerThread = 8;

constexpr int64_t gate_count(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }

// A layer's steps, and what each row leaves for backward: see `CellStep`.
struct Recurrence {
  Cell cell;
  int64_t size;
  std::vector<int64_t> offsets;  // the first row of each step, and the end of the last
  Tensor gates;
  Tensor previous;
  Tensor extra;

  int64_t width() const { return gate_count(cell) * size; }
  int64_t steps() const { return std::ssize(offsets) - 1; }

  CellStep at(int64_t row) const {
    return {cell, size, gates.data() + row * width(), previous.data() + row * size,
            extra.data() + row * size};
  }

  // Calls body(first row, first sequence, count) for each step. A thread takes some sequences through all of
  // time, and so never waits for another. A small batch stays whole, and its products are shared out instead.
  template <class Body>
  void for_each_step(bool reverse, const Body& body) const {
    const int64_t batch = offsets[1];
    const int64_t parts = std::clamp<int64_t>(batch / kSequencesPerThread, 1, launch_width());
    parallel_for(parts, static_cast<double>(gates.numel()) * (1 + 0.012 * static_cast<double>(size)),
                 [&](int64_t part) {
                   const int64_t first = batch * part / parts;
                   for (int64_t i = 0; i < steps(); ++i) {
                     const int64_t step = reverse ? steps() - 1 - i : i;
                     const int64_t end =
                         std::min(batch * (part + 1) / parts, offsets[step + 1] - offsets[step]);
                     if (first < end) body(offsets[step] + first, first, end - first);
                   }
                 });
  }
};

// The weight of every step's product. Packing it pays only if there are several.
class StepWeight {
 public:
  StepWeight(const Tensor& matrix, int64_t steps) : plain_(matrix_of(matrix)) {
    if (steps > 1) packed_ = PackedWeight::temporary(matrix);
  }

  void multiply(const float* x, int64_t rows, const Destination& destination) const {
    WeightProduct product = {plain_, destination};
    if (packed_) product.weight = &*packed_;
    multiply_by_weights({x, rows, plain_.columns, plain_.columns, 1}, {&product, 1});
  }

 private:
  MatrixView plain_;
  std::optional<PackedWeight> packed_;
};

void recur_backward(const Recurrence& r, const Tensor& weight, bool reverse, Gradients& g) {
  const Kernels& k = kernels();
  const auto running = [&](const Tensor& last) {
    return last ? copy_as(last, DType::kFloat32) : Tensor::zeros({r.offsets[1], r.size});
  };
  const Tensor dy = dense(g.of_outputs[0]);
  const Tensor dhidden = running(g.of_outputs[1]);
  const Tensor dmemory = running(g.of_outputs[2]);
  const Tensor dx = Tensor::empty(r.gates.shape());
  const Tensor dgates = r.cell == Cell::kGru ? Tensor::empty(r.gates.shape()) : dx;
  const StepWeight flipped(swap_axes(weight, 0, 1), r.steps());
  r.for_each_step(!reverse, [&](int64_t row, int64_t sequence, int64_t count) {
    float* dh = dhidden.data() + sequence * r.size;
    if (dy) k.add_scaled(dy.data() + row * r.size, 1, count * r.size, dh);
    for (int64_t i = 0; i < count; ++i) {
      k.cell_backward(r.at(row + i), dh + i * r.size, dmemory.data() + (sequence + i) * r.size,
                      dx.data() + (row + i) * r.width(), dgates.data() + (row + i) * r.width());
    }
    flipped.multiply(dgates.data() + row * r.width(), count, adding_to(dh, r.size));
  });
  const Tensor dweight = g.wanted[3] ? outer_products(dgates, r.previous) : Tensor();
  g.of_inputs = {dx, dhidden, dmemory, dweight, g.wanted[4] ? sum_to(dgates, {r.width()}) : Tensor()};
}

std::vector<int64_t> step_offsets(const std::vector<int64_t>& batch_sizes, int64_t batch, int64_t rows) {
  require(!batch_sizes.empty() && batch_sizes.front() == batch && batch_sizes.back() >= 0 &&
              std::ranges::is_sorted(batch_sizes, std::greater()),
          Fault::kShape, "recur: the batch sizes must start at ", batch, " and never rise");
  std::vector<int64_t> offsets = {0};
  for (const int64_t count : batch_sizes) offsets.push_back(offsets.back() + count);
  require(offsets.back() == rows, Fault::kShape, "recur: the batch sizes add up to ", offsets.back(),
          ", but the input has ", rows, " rows");
  return offsets;
}

}  // namespace

Tensors recur(Cell cell, const Tensor& x, const std::vector<int64_t>& batch_sizes, const Tensor& hidden,
              const std::optional<Tensor>& memory, const Tensor& weight, const std::optional<Tensor>& bias,
              bool reverse) {
  require(x.ndim() == 2 && hidden.ndim() == 2 && hidden.size(1) > 0 &&
              x.size(1) == gate_count(cell) * hidden.size(1) &&
              weight.shape() == Dims{x.size(1), hidden.size(1)} &&
              (!bias || bias->shape() == x.shape().from(1)) && (!memory || memory->shape() == hidden.shape()),
          Fault::kShape, "recur: an input of shape ", x.shape(), ", a state of shape ", hidden.shape(),
          " and a weight of shape ", weight.shape(), " do not fit each other, the bias or the memory");
  const Dims rows = {x.size(0), hidden.size(1)};
  const Recurrence r = {.cell = cell,
                        .size = hidden.size(1),
                        .offsets = step_offsets(batch_sizes, hidden.size(0), x.size(0)),
                        .gates = Tensor::empty(x.shape()),
                        .previous = Tensor::empty(rows),
                        .extra = Tensor::empty(rows)};
  const Tensor input = float_input("recur", x);
  const Tensor matrix = float_input("recur", weight).detached();
  const Tensor shift = float_input("recur", bias.value_or(Tensor()));
  const Tensor h = copy_as(float_input("recur", hidden), DType::kFloat32);
  const Tensor c =
      memory ? copy_as(float_input("recur", *memory), DType::kFloat32) : Tensor::zeros(h.shape());
  const Tensor y = Tensor::empty(rows);
  const StepWeight recurrent(matrix, r.steps());
  r.for_each_step(reverse, [&](int64_t row, int64_t sequence, int64_t count) {
    float* state = h.data() + sequence * r.size;
    recurrent.multiply(state, count, {.out = r.at(row).gates, .stride = r.width(), .bias = shift.data()});
    for (int64_t i = 0; i < count; ++i) {
      kernels().advance_cell(r.at(row + i), input.data() + (row + i) * r.width(), state + i * r.size,
                             c.data() + (sequence + i) * r.size);
    }
    std::copy_n(state, count * r.size, y.data() + row * r.size);
  });
  const Tensors inputs = {x, hidden, memory.value_or(Tensor()), weight, bias.value_or(Tensor())};
  if (any_tracked(x, hidden, inputs[2], weight, inputs[4])) {
    record("recur", {y, h, c}, inputs, [r, reverse, saved = SavedTensor(matrix)](Gradients& g) {
      recur_backward(r, saved.get(), reverse, g);
    });
  }
  return {y, h, c};
}

}  // namespace budwood
