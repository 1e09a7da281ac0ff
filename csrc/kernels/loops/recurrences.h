// The steps of recurrent layers. Every token takes the same step, in prefill as in decode, so no result
// depends on how a sequence is chunked.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

// One row of a panel of the state, or a vector over that panel's features.
struct StateRow {
  Floats low{};
  Floats high{};

  BUDWOOD_INLINE static StateRow at(const float* panel, int64_t row) {
    return {load(panel + row * kWidth), load(panel + row * kWidth + kLanes)};
  }
  BUDWOOD_INLINE static StateRow first(const float* x, int64_t count) {
    return {load_first(x, min<int64_t>(count, kLanes)),
            count > kLanes ? load_first(x + kLanes, count - kLanes) : Floats{}};
  }
  BUDWOOD_INLINE void put(float* panel, int64_t row) const {
    store(panel + row * kWidth, low);
    store(panel + row * kWidth + kLanes, high);
  }
  BUDWOOD_INLINE void put_first(float* x, int64_t count) const {
    store_first(x, low, min<int64_t>(count, kLanes));
    if (count > kLanes) store_first(x + kLanes, high, count - kLanes);
  }

  BUDWOOD_INLINE StateRow times(float factor) const { return {low * factor, high * factor}; }
  BUDWOOD_INLINE StateRow plus(StateRow x, float factor = 1) const {
    return {fma(x.low, splat(factor), low), fma(x.high, splat(factor), high)};
  }
  BUDWOOD_INLINE Floats products(StateRow x) const { return fma(low, x.low, high * x.high); }
};

// A panel of 128 rows is 16 KB, so it stays in L1 from token to token. Both products read the old state:
// S_new^T query = decay * S^T query + overlap * delta.
inline void delta_step(const DeltaStep& given, const float* before, float* after, float* out) {
  const DeltaStep step = given;  // a copy, which the stores cannot alias
  StateRow recalled[2];          // even and odd rows sum apart: eight chains keep two FMA ports busy
  StateRow answer[2];
  const auto read = [&](int64_t row, int chain) {
    const StateRow state = StateRow::at(before, row);
    recalled[chain] = recalled[chain].plus(state, step.key[row]);
    answer[chain] = answer[chain].plus(state, step.query[row]);
  };
  for (int64_t row = 0; row + 1 < step.key_dim; row += 2) {
    read(row, 0);
    read(row + 1, 1);
  }
  if (step.key_dim % 2 != 0) read(step.key_dim - 1, 0);

  const StateRow value = StateRow::first(step.value, step.columns);
  const StateRow delta = value.plus(recalled[0].plus(recalled[1]), -step.decay).times(step.beta);
#pragma GCC unroll 4
  for (int64_t row = 0; row < step.key_dim; ++row)
    StateRow::at(before, row).times(step.decay).plus(delta, step.key[row]).put(after, row);
  if (out != nullptr)
    answer[0].plus(answer[1]).times(step.decay).plus(delta, step.overlap).put_first(out, step.columns);
}

// With S the old state, error = value - decay S^T key, delta = beta error, and G = dstate + query dout^T:
//   ddelta = G^T key;  dvalue = beta ddelta;  H = G - key dvalue^T;  dS = decay H;  ddecay = <H, S>
//   dquery = decay S dout + (delta . dout) key;  dkey = G delta - decay S dvalue;  dbeta = ddelta . error
inline void delta_step_backward(const DeltaStep& given, const float* before, const float* dout, float* dstate,
                                const DeltaGradients& gradients) {
  const DeltaStep step = given;
  const DeltaGradients d = gradients;
  const StateRow dy = dout != nullptr ? StateRow::first(dout, step.columns) : StateRow{};
  StateRow recalled;
  StateRow ddelta = dy.times(step.overlap);
  for (int64_t row = 0; row < step.key_dim; ++row) {
    recalled = recalled.plus(StateRow::at(before, row), step.key[row]);
    ddelta = ddelta.plus(StateRow::at(dstate, row), step.key[row]);
  }
  const StateRow error = StateRow::first(step.value, step.columns).plus(recalled, -step.decay);
  const StateRow delta = error.times(step.beta);
  const StateRow dvalue = ddelta.times(step.beta);
  const float written = sum_lanes(delta.products(dy));
  Floats ddecay{};
  for (int64_t row = 0; row < step.key_dim; ++row) {
    const StateRow state = StateRow::at(before, row);
    const StateRow grad = StateRow::at(dstate, row).plus(dy, step.query[row]);
    const StateRow decayed = grad.plus(dvalue, -step.key[row]);
    d.query[row] += step.decay * sum_lanes(state.products(dy)) + written * step.key[row];
    d.key[row] += sum_lanes(fma(state.products(dvalue), splat(-step.decay), grad.products(delta)));
    ddecay += decayed.products(state);
    decayed.times(step.decay).put(dstate, row);
  }
  StateRow::first(d.value, step.columns).plus(dvalue).put_first(d.value, step.columns);
  *d.decay += sum_lanes(ddecay);
  *d.beta += sum_lanes(ddelta.products(error));
}

}  // namespace budwood::BUDWOOD_ISA
