#include "ops/layers/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "ops/tensor/checks.h"
#include "runtime/cpu.h"
#include "runtime/thread_pool.h"
#include "tensor/product.h"

namespace budwood {
namespace {

// The pairs of a row and an expert that it uses. These *slots* are numbered expert by expert.
struct Routing {
  struct Group {
    int64_t expert;
    int64_t first_slot;
    int64_t slots;
  };

  std::vector<Group> groups;
  std::vector<int64_t> row_of_slot;
  std::vector<float> gate_of_slot;
  std::vector<std::vector<int64_t>> slots_of_row;

  explicit Routing(const Tensor& gates) : slots_of_row(gates.size(0)) {
    const int64_t experts = gates.size(1);
    for (int64_t expert = 0; expert < experts; ++expert) {
      const int64_t first = slots();
      for (int64_t row = 0; row < gates.size(0); ++row) {
        const float gate = gates.data()[row * experts + expert];
        if (gate == 0) continue;
        slots_of_row[row].push_back(slots());
        row_of_slot.push_back(row);
        gate_of_slot.push_back(gate);
      }
      if (slots() > first) groups.push_back({expert, first, slots() - first});
    }
  }

  int64_t slots() const { return std::ssize(row_of_slot); }

  Tensor gather(const Tensor& x, const Group& group) const {
    const int64_t width = x.size(1);
    Tensor rows = Tensor::empty({group.slots, width});
    for (int64_t i = 0; i < group.slots; ++i)
      std::copy_n(x.data() + row_of_slot[group.first_slot + i] * width, width, rows.data() + i * width);
    return rows;
  }

  // Adds up each row's slots of [slots, width], times their gates if `gated`.
  Tensor combine(const Tensor& by_slot, bool gated) const {
    const int64_t rows = std::ssize(slots_of_row);
    const int64_t width = by_slot.size(1);
    Tensor y = Tensor::empty({rows, width});
    parallel_for(rows, 0.2 * static_cast<double>(by_slot.numel()), [&](int64_t row) {
      float* out = y.data() + row * width;
      std::fill_n(out, width, 0.0F);
      for (const int64_t slot : slots_of_row[row])
        kernels().add_scaled(by_slot.data() + slot * width, gated ? gate_of_slot[slot] : 1, width, out);
    });
    return y;
  }

  // Threads share out the experts if there are enough, and each expert's panels if not.
  void for_each_group(int64_t weights_each, FunctionRef<void(const Group&)> body) const {
    const KernelFloatMode mode;  // the same either way
    const int64_t count = std::ssize(groups);
    if (count < 2 * int64_t{launch_width()}) return static_cast<void>(std::ranges::for_each(groups, body));
    const double nanoseconds = static_cast<double>(weights_each) *
                               (0.04 * static_cast<double>(count) + 0.012 * static_cast<double>(slots()));
    parallel_for(count, nanoseconds, [&](int64_t index) { body(groups[index]); });
  }
};

WeightProduct product_with(const Weight& weight, const Destination& to) {
  if (const auto* frozen = std::get_if<PackedWeight>(&weight)) return {frozen, to};
  return {matrix_of(std::get<Tensor>(weight)), to};
}

// An expert's first half, on the rows that use it.
struct ExpertHidden {
  Tensor gate;
  Tensor up;
  Tensor values;

  ExpertHidden(const Tensor& x, const Expert& expert, Activation f)
      : gate(Tensor::empty({x.size(0), shape_of(std::get<0>(expert))[0]})),
        up(Tensor::empty(gate.shape())),
        values(Tensor::empty(gate.shape())) {
    multiply_by_weights(rows_of(x), std::array{product_with(std::get<0>(expert), into(gate)),
                                               product_with(std::get<1>(expert), into(up))});
    kernels().activate(f, gate.data(), up.data(), gate.numel(), values.data());
  }
};

int64_t expert_weights(const std::vector<Expert>& experts) {
  return 3 * shape_of(std::get<0>(experts[0])).product();
}

// Inputs: x, the gates, then each expert's three weights.
void mix_experts_backward(const Tensor& x, const Routing& routing, const std::vector<Expert>& experts,
                          Activation f, Gradients& g) {
  const int64_t width = x.size(1);
  const Tensor dy = dense(g.incoming());
  const Tensor dx_by_slot = Tensor::empty({routing.slots(), width});
  const Tensor dgates = Tensor::zeros({x.size(0), std::ssize(experts)});
  routing.for_each_group(2 * expert_weights(experts), [&](const Routing::Group& group) {
    const auto& [gate, up, down] = experts[group.expert];
    const Tensor input = routing.gather(x, group);
    const Tensor dout = routing.gather(dy, group);
    const ExpertHidden hidden(input, experts[group.expert], f);
    const int64_t inner = hidden.values.size(1);
    const Tensor dhidden = Tensor::empty(hidden.values.shape());
    multiply_back(dout, down, into(dhidden));
    for (int64_t i = 0; i < group.slots; ++i) {
      const int64_t slot = group.first_slot + i;
      float* values = hidden.values.data() + i * inner;
      float* grad = dhidden.data() + i * inner;
      kernels().dot_rows(grad, values, 1, inner,
                         dgates.data() + routing.row_of_slot[slot] * dgates.size(1) + group.expert);
      for (float* each : {values, grad}) kernels().scale(each, routing.gate_of_slot[slot], inner, each);
    }
    const Tensor dgate = Tensor::empty(dhidden.shape());
    const Tensor dup = Tensor::empty(dhidden.shape());
    kernels().activate_backward(f, hidden.gate.data(), hidden.up.data(), dhidden.data(), dhidden.numel(),
                                dgate.data(), dup.data());
    float* dx = dx_by_slot.data() + group.first_slot * width;
    multiply_back(dgate, gate, {dx, width});
    multiply_back(dup, up, adding_to(dx, width));

    size_t index = 2 + 3 * group.expert;
    for (const auto& [left, right] :
         {std::pair(dgate, input), std::pair(dup, input), std::pair(dout, hidden.values)}) {
      if (g.wanted[index]) g.of_inputs[index] = outer_products(left, right);
      ++index;
    }
  });
  g.of_inputs[0] = routing.combine(dx_by_slot, false);
  g.of_inputs[1] = dgates;
}

void check_experts(const Tensor& x, const Tensor& gates, const std::vector<Expert>& experts) {
  require(x.ndim() == 2 && !experts.empty() && gates.shape() == Dims{x.size(0), std::ssize(experts)},
          Fault::kShape, "mix_experts: an input of shape ", x.shape(), " and gates of shape ", gates.shape(),
          " do not fit ", experts.size(), " experts");
}

void check_expert(const Expert& expert, int64_t width) {
  const auto& [gate, up, down] = expert;
  const Dims shape = shape_of(gate);
  require(shape.size() == 2 && shape[1] == width && shape_of(up) == shape &&
              shape_of(down) == Dims{width, shape[0]},
          Fault::kShape, "mix_experts: weights of shapes ", shape, ", ", shape_of(up), " and ",
          shape_of(down), " do not fit rows of ", width);
  for (const Weight* weight : {&gate, &up, &down}) {
    const Tensor plain = tensor_of(*weight);
    require(!plain || plain.dtype() == DType::kFloat32, Fault::kDType,
            "mix_experts: a weight is packed or float32");
  }
}

// Keeps what backward needs of the experts: a trainable weight without its history, and guarded.
void record_experts(const Tensor& y, Tensors inputs, const Tensor& x, const Routing& routing,
                    std::vector<Expert> experts, Activation f) {
  std::vector<SavedTensor> guards;
  for (auto& [gate, up, down] : experts) {
    for (Weight* weight : {&gate, &up, &down}) {
      inputs.push_back(tensor_of(*weight));
      if (inputs.back()) *weight = guards.emplace_back(inputs.back()).get();
    }
  }
  record("mix_experts", {y}, inputs, [routing, experts, f, guards, saved = SavedTensor(x)](Gradients& g) {
    for (const SavedTensor& guard : guards) guard.get();
    mix_experts_backward(saved.get(), routing, experts, f, g);
  });
}

}  // namespace

// With s the kept scores and w = s / total: ds = (dw - dw . w) / total.
Tensor top_k_gates(const Tensor& scores, const std::optional<Tensor>& bias, int64_t k, bool normalize,
                   float eps) {
  require(scores.ndim() == 2 && k >= 1 && k <= scores.size(1) &&
              (!bias || bias->shape() == scores.shape().from(1)),
          Fault::kShape, "top_k_gates: cannot choose ", k, " of scores of shape ", scores.shape(),
          bias ? ", or the bias does not fit them" : "");
  const Tensor input = float_input("top_k_gates", scores);
  const Tensor shift = float_input("top_k_gates", bias.value_or(Tensor()));
  const int64_t rows = scores.size(0);
  const int64_t experts = scores.size(1);
  Tensor gates = Tensor::zeros(scores.shape());
  std::vector<int64_t> chosen(rows * k);
  std::vector<float> totals(rows, 1);
  parallel_ranges(rows, 10.0 * static_cast<double>(experts), [&](int64_t begin, int64_t end) {
    std::vector<std::pair<float, int64_t>> ranked(experts);
    for (int64_t row = begin; row < end; ++row) {
      const float* values = input.data() + row * experts;
      for (int64_t e = 0; e < experts; ++e) {
        const float score = values[e] + (shift ? shift.data()[e] : 0);
        ranked[e] = {std::isnan(score) ? -INFINITY : -score,
                     e};  // a NaN is chosen, and so reaches the output
      }
      std::partial_sort(ranked.begin(), ranked.begin() + k, ranked.end());
      const std::span best(ranked.data(), k);
      if (normalize) {
        totals[row] = eps;
        for (const auto& [score, e] : best) totals[row] += values[e];
      }
      for (int64_t i = 0; i < k; ++i) {
        const int64_t at = chosen[row * k + i] = row * experts + best[i].second;
        gates.data()[at] = input.data()[at] / totals[row];
      }
    }
  });
  if (is_tracked(scores)) {
    record("top_k_gates", {gates}, {scores},
           [chosen, totals, k, normalize, saved = SavedTensor(gates)](Gradients& g) {
             const Tensor dy = dense(g.incoming());
             const Tensor& dscores = g.of_inputs[0] = Tensor::zeros(dy.shape());
             for (size_t row = 0; row < totals.size(); ++row) {
               const std::span places(chosen.data() + row * k, k);
               float mean = 0;
               for (const int64_t at : places) mean += normalize ? dy.data()[at] * saved.get().data()[at] : 0;
               for (const int64_t at : places) dscores.data()[at] = (dy.data()[at] - mean) / totals[row];
             }
           });
  }
  return gates;
}

// Saves x and the routing, and finds each expert's hidden values again.
Tensor mix_experts(const Tensor& x, const Tensor& gates, const std::vector<Expert>& experts,
                   Unary activation) {
  require(activation >= Unary::kExp, Fault::kArgument,
          "mix_experts: ", kUnaryNames[static_cast<int>(activation)], " is not an activation");
  const auto f = static_cast<Activation>(static_cast<int>(activation) - static_cast<int>(Unary::kExp));
  check_experts(x, gates, experts);
  const Tensor input = float_input("mix_experts", x);
  const Routing routing(float_input("mix_experts", gates));
  const int64_t width = x.size(1);
  bool tracked = any_tracked(x, gates);
  for (const Routing::Group& group : routing.groups) {
    const auto& [gate, up, down] = experts[group.expert];
    check_expert(experts[group.expert], width);
    tracked |= any_tracked(tensor_of(gate), tensor_of(up), tensor_of(down));
  }

  const Tensor by_slot = Tensor::empty({routing.slots(), width});
  routing.for_each_group(expert_weights(experts), [&](const Routing::Group& group) {
    const Expert& expert = experts[group.expert];
    const ExpertHidden hidden(routing.gather(input, group), expert, f);
    const Destination to = {by_slot.data() + group.first_slot * width, width};
    multiply_by_weights(rows_of(hidden.values), std::array{product_with(std::get<2>(expert), to)});
  });
  Tensor y = routing.combine(by_slot, true);
  if (tracked) record_experts(y, {x, gates}, input, routing, experts, f);
  return y;
}

}  // namespace budwood
