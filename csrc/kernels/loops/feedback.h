// Rounding an int4 group with error feedback. tensor/calibrated.h has the method.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops/group.h"
#include "kernels/loops/quantize.h"

namespace budwood::BUDWOOD_ISA {

// The levels multiplier * q - offset, as a block's header gives them.
struct StoredGrid {
  Floats multiplier;
  Floats zero;

  BUDWOOD_INLINE Floats offset() const {
    return to_floats(as<Ints>(round_to_words(zero) * round_to_words(multiplier) >> 4));
  }
};

// Rounds plainly to a grid whose ends are moved inwards by shares of the range, and fits another to those
// codes by weighted least squares.
inline StoredGrid fit_clipped_grid(const Group& group, const float* shares, float below, float above) {
  const Floats extent = max(group.high - group.low, splat(15));
  const Floats base = fma(extent, splat(below), group.low);
  const Floats inverse_step = 15 / ((1 - below - above) * extent);
  Floats mean{};
  Floats mean_code{};
  Floats squares{};
  Floats products{};
  for (int64_t i = 0; i < kGroup; ++i) {
    const Floats code = nearest_level(group.weights[i], base, inverse_step);
    const Floats weighted = code * shares[i];
    mean = fma(group.weights[i], splat(shares[i]), mean);
    mean_code += weighted;
    squares = fma(weighted, code, squares);
    products = fma(weighted, group.weights[i], products);
  }
  const Floats variance = max(squares - mean_code * mean_code, splat(1e-4F));
  const Floats covariance = products - mean_code * mean;
  // A grid must span zero, so the step is fitted again with the zero point held within its range.
  const Floats free_step = max(covariance / variance, splat(1));
  const Floats distance = mean_code - clamp(mean_code - mean / free_step, Floats{}, splat(15));
  const Floats step = fma(mean, distance, covariance) / fma(distance, distance, variance);
  const Floats multiplier = round(clamp(step, splat(1), splat(255)));
  return {multiplier, round(clamp(16 * (mean_code - mean / multiplier), Floats{}, splat(255)))};
}

// One way to round each lane's group.
struct Rounding {
  StoredGrid grid;
  Floats cost;
  Floats codes[kGroup];
  Floats errors[kGroup];

  void keep_cheaper(const Rounding& other) {
    const Ints cheaper = other.cost < cost;
    const auto take = [&](Floats& own, Floats theirs) { own = cheaper ? theirs : own; };
    take(grid.multiplier, other.grid.multiplier);
    take(grid.zero, other.grid.zero);
    take(cost, other.cost);
    for (int64_t i = 0; i < kGroup; ++i) {
      take(codes[i], other.codes[i]);
      take(errors[i], other.errors[i]);
    }
  }
};

inline Rounding round_in_turn(const FeedbackGroup& columns, const Group& exact, Group targets,
                              StoredGrid grid) {
  Rounding rounding;
  rounding.grid = grid;
  rounding.cost = Floats{};
  const Floats base = -grid.offset();
  const Floats inverse_step = 1 / grid.multiplier;
  for (int64_t i = 0; i < kGroup; ++i) {
    rounding.codes[i] = nearest_level(targets.weights[i], base, inverse_step);
    const Floats level = fma(rounding.codes[i], grid.multiplier, base);
    const Floats miss = targets.weights[i] - level;
    rounding.cost = fma(miss * columns.shares[i], miss, rounding.cost);
    rounding.errors[i] = exact.weights[i] - level;
    for (int64_t later = i + 1; later < kGroup; ++later) {
      const Floats amount = splat(columns.feedback[later * columns.feedback_stride + i]);
      targets.weights[later] = fma(amount, rounding.errors[i], targets.weights[later]);
    }
  }
  return rounding;
}

inline void round_with_feedback(const FeedbackGroup& columns, float* errors, std::byte* block) {
  constexpr float kClips[] = {-0.02F, 0, 0.025F, 0.055F};
  for (int64_t vector = 0; vector < 2; ++vector) {
    const Group exact(columns.exact + vector * kLanes, splat(1));
    const Group targets(columns.targets + vector * kLanes, splat(1));
    Rounding best{.grid = {}, .cost = splat(kInfinity), .codes = {}, .errors = {}};
    for (const float below : kClips) {
      for (const float above : kClips) {
        const StoredGrid grid = fit_clipped_grid(targets, columns.shares, below, above);
        best.keep_cheaper(round_in_turn(columns, exact, targets, grid));
      }
    }
    Floats codes[kGroup];
    for (int64_t i = 0; i < kGroup; ++i) {
      codes[columns.order[i] % kGroup] = best.codes[i];
      store(errors + i * kWidth + vector * kLanes, best.errors[i]);
    }
    store_int4(codes, round_to_words(best.grid.multiplier) | round_to_words(best.grid.zero) << 8, vector,
               block);
  }
}

}  // namespace budwood::BUDWOOD_ISA
