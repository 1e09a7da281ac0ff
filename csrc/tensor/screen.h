// A coarse int4 copy of an int8 weight, for a product over a vocabulary, of which only the greatest outputs
// matter much. The product estimates every output from the screen, and computes those again from the weight.
//
// Its blocks hold the high four bits of the weight's codes. Most of what they would miss comes from a few
// inputs that are far larger than the rest, so one more block holds the low four bits for those.
#pragma once

#include <cstdint>
#include <vector>

#include "tensor/packed_weight.h"

namespace budwood {

class Screen {
 public:
  Screen(const PackedWeight& weight, std::vector<int64_t> large_inputs);

  const PackedWeight& weight() const { return weight_; }
  const std::vector<int64_t>& large_inputs() const { return large_inputs_; }

  // What weight() multiplies: the rows of x, each followed by its large inputs.
  Tensor extend(const MatrixView& x) const;

 private:
  PackedWeight weight_;
  std::vector<int64_t> large_inputs_;
};

}  // namespace budwood
