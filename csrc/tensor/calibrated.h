// Rounding a matrix to int4 so that its outputs change least, and not its weights.
//
// For inputs X, an error E in the weights costs tr(E H E^T), with H = X^T X. Write H = U D U^T, with U unit
// upper triangular. If each column is rounded in turn, after adding the earlier errors weighted by U, the
// cost is the sum of D times each squared rounding error. This is GPTQ in the form of LDLQ, which inverts
// nothing.
#pragma once

#include "tensor/packed_weight.h"

namespace budwood {

// `order` lists the columns, padded to whole groups of 32, and keeps each group together. `lower` is U^T and
// `costs` is D, both in that order. Each group takes the grid that costs least after feedback.
PackedWeight calibrated_int4(const Tensor& weight, const Tensor& order, const Tensor& lower,
                             const Tensor& costs);

}  // namespace budwood
