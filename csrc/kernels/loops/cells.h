// One step of a recurrent layer for one sequence, after its products. Gates are in PyTorch's order.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops/activations.h"

namespace budwood::BUDWOOD_ISA {

[[gnu::flatten]] inline void advance_cell(const CellStep& step, const float* input, float* hidden,
                                          float* memory) {
  for_each_span(step.size, [=](auto span) {
    const auto gate = [&](int64_t index) { return step.gates + index * step.size; };
    const auto given = [&](int64_t index) { return span.read(input + index * step.size); };
    const auto total = [&](int64_t index) { return given(index) + span.read(gate(index)); };
    const auto keep = [&](float* place, Floats value) {
      span.write(place, value);
      return value;
    };
    const Floats previous = keep(step.previous, span.read(hidden));
    if (step.cell == Cell::kLstm) {
      const Floats in = keep(gate(0), sigmoid(total(0)));
      const Floats forget = keep(gate(1), sigmoid(total(1)));
      const Floats candidate = keep(gate(2), tanh(total(2)));
      const Floats out = keep(gate(3), sigmoid(total(3)));
      const Floats old = keep(step.extra, span.read(memory));
      span.write(hidden, out * tanh(keep(memory, fma(forget, old, in * candidate))));
    } else if (step.cell == Cell::kGru) {
      const Floats reset = keep(gate(0), sigmoid(total(0)));
      const Floats update = keep(gate(1), sigmoid(total(1)));
      const Floats candidate = keep(step.extra, tanh(fma(reset, span.read(gate(2)), given(2))));
      span.write(hidden, fma(update, previous - candidate, candidate));
    } else {
      span.write(hidden, keep(gate(0), step.cell == Cell::kTanh ? tanh(total(0)) : max(total(0), Floats{})));
    }
  });
}

[[gnu::flatten]] inline void cell_backward(const CellStep& step, float* dhidden, float* dmemory,
                                           float* dinput, float* dgates) {
  for_each_span(step.size, [=](auto span) {
    const auto gate = [&](int64_t index) { return span.read(step.gates + index * step.size); };
    const auto give = [&](int64_t index, Floats grad) {
      span.write(dinput + index * step.size, grad);
      span.write(dgates + index * step.size, grad);
    };
    const Floats dh = span.read(dhidden);
    span.write(dhidden, step.cell == Cell::kGru ? dh * gate(1) : Floats{});
    if (step.cell == Cell::kLstm) {
      const Floats in = gate(0);
      const Floats forget = gate(1);
      const Floats candidate = gate(2);
      const Floats out = gate(3);
      const Floats old = span.read(step.extra);
      const Floats squashed = tanh(fma(forget, old, in * candidate));
      const Floats dc = fma(dh * out, 1 - squashed * squashed, span.read(dmemory));
      give(0, dc * candidate * in * (1 - in));
      give(1, dc * old * forget * (1 - forget));
      give(2, dc * in * (1 - candidate * candidate));
      give(3, dh * squashed * out * (1 - out));
      span.write(dmemory, dc * forget);
    } else if (step.cell == Cell::kGru) {
      const Floats reset = gate(0);
      const Floats update = gate(1);
      const Floats candidate = span.read(step.extra);
      const Floats dcandidate = dh * (1 - update) * (1 - candidate * candidate);
      give(0, dcandidate * gate(2) * reset * (1 - reset));
      give(1, dh * (span.read(step.previous) - candidate) * update * (1 - update));
      span.write(dinput + 2 * step.size, dcandidate);
      span.write(dgates + 2 * step.size, dcandidate * reset);
    } else {
      give(0, step.cell == Cell::kTanh ? dh * (1 - gate(0) * gate(0)) : (gate(0) > 0 ? dh : Floats{}));
    }
  });
}

}  // namespace budwood::BUDWOOD_ISA
