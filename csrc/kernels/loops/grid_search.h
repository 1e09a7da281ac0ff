// Choosing the sixteen levels of an int4 group. This is most of the time that loading such weights takes, so
// it works in 16-bit fixed point, two weights to a lane.
#pragma once

#include "kernels/loops/group.h"

namespace budwood::BUDWOOD_ISA {

// The levels base + step * q.
struct Grid {
  Floats base;
  Floats step;
};

// Rounds a group to many grids, fits a new grid to each set of codes, and keeps each lane's best.
class GridSearch {
 public:
  explicit GridSearch(const Group& group)
      : plain_{group.low, max((group.high - group.low) / 15, splat(1))}, best_(plain_) {
    to_fixed(group, plain_, kHeightStep, 0, heights_);
    Words total{};
    for (const Pairs height : heights_) total = add_pair_products(total, height, Pairs{} + 1);
    mean_ = plain_.base + plain_.step * to_floats(as<Ints>(total)) / (kHeightStep * kGroup);

    try_clipped_grids();
    for (int refinement = 0; refinement < 2; ++refinement) {
      Fixed positions;
      to_fixed(group, best_, kPositionStep, kPositionStep / 2.0F, positions);
      fit(sum_codes(positions));
    }
  }

  Grid best() const { return best_; }

 private:
  // A weight's *position* on a grid counts from half a step below the base, so its top four bits are the
  // nearest code. Its *height* counts from the plain grid's base, in units twice as large so that it fits an
  // int16.
  using Fixed = Pairs[kBlockSteps];
  static constexpr uint16_t kPositionStep = 1 << 12;
  static constexpr uint16_t kHeightStep = kPositionStep / 2;

  struct CodeSums {
    Words codes;
    Words squares;
    Words products;  // with the heights
  };

  // (weight - base) / step * unit + offset, saturated.
  BUDWOOD_INLINE static void to_fixed(const Group& group, Grid grid, float unit, float offset, Fixed& out) {
    const Floats factor = unit / grid.step;
    const Floats shift = offset - grid.base * factor;
    const auto fixed = [&](int64_t i) {
      return round_to_words(clamp(fma(group.weights[i], factor, shift), Floats{}, splat(65535)));
    };
    for (int64_t i = 0; i < kBlockSteps; ++i) out[i] = as<Pairs>(fixed(2 * i) | fixed(2 * i + 1) << 16);
  }

  // Plain rounding spends too many levels on a group's extremes, so clip each end by -1 to 3 notches. A notch
  // at one end moves each weight in proportion to its distance from the other. Positions saturate as they
  // fall and rise, which keeps the codes from 0 to 15.
  void try_clipped_grids() {
    constexpr int kClips = 5;
    constexpr uint16_t kNotch = kPositionStep * 3 / 10;
    constexpr uint16_t kHeightPerRise = 15 * kHeightStep / kNotch;
    Fixed rises;   // for a notch at the top
    Fixed starts;  // with the top clipped least
    for (int64_t i = 0; i < kBlockSteps; ++i) {
      rises[i] = heights_[i] / kHeightPerRise;
      starts[i] = 2 * (heights_[i] - rises[i]) + (kPositionStep / 2 + kNotch);
    }
    for (int bottom = 0; bottom < kClips; ++bottom) {
      Fixed positions;
      for (int64_t i = 0; i < kBlockSteps; ++i) {
        positions[i] = starts[i];
        const Pairs fall = kNotch - rises[i];
        starts[i] = max(starts[i], fall) - fall;
      }
      CodeSums by_top[kClips];  // fitted together, so that their divisions overlap
      for (CodeSums& sums : by_top) {
        sums = sum_codes(positions);
        for (int64_t i = 0; i < kBlockSteps; ++i) positions[i] = min(positions[i], ~rises[i]) + rises[i];
      }
      for (const CodeSums& sums : by_top) fit(sums);
    }
  }

  BUDWOOD_INLINE CodeSums sum_codes(const Fixed& positions) const {
    Pairs codes{};
    Words squares{};
    Words products{};
#pragma GCC unroll 16
    for (int64_t i = 0; i < kBlockSteps; ++i) {
      const Pairs q = positions[i] / kPositionStep;
      codes += q;
      squares = add_pair_products(squares, q, q);
      products = add_pair_products(products, q, heights_[i]);
    }
    return {add_pair_products(Words{}, codes, Pairs{} + 1), squares, products};
  }

  // By least squares.
  BUDWOOD_INLINE void fit(const CodeSums& sums) {
    const Floats codes = to_floats(as<Ints>(sums.codes));
    const Floats squares = to_floats(as<Ints>(sums.squares));
    const Floats products =
        fma(to_floats(as<Ints>(sums.products)), plain_.step / kHeightStep, plain_.base * codes);
    const Floats spread = max(squares - codes * codes / kGroup, splat(0.5F));
    const Floats free_step = max((products - codes * mean_) / spread, splat(1e-6F));
    // Only a grid that spans zero can be stored. Move this one's zero into range, and fit the step around it.
    const Floats zero = clamp(codes / kGroup - mean_ / free_step, Floats{}, splat(255.0F / 16));
    const Floats agreement = products - zero * mean_ * kGroup;
    const Floats step = agreement / max(squares + zero * (zero * kGroup - 2 * codes), splat(0.5F));
    const Floats explained = step * max(agreement, Floats{});
    const Ints better = explained > explained_;
    best_ = {better ? -zero * step : best_.base, better ? step : best_.step};
    explained_ = max(explained_, explained);
  }

  Grid plain_;  // from the lowest weight to the highest
  Fixed heights_;
  Floats mean_;
  Grid best_;
  Floats explained_{};  // the part of the group's squares that the best grid fits
};

}  // namespace budwood::BUDWOOD_ISA
