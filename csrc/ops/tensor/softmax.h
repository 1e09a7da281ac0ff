#pragma once

#include <cstdint>

#include "tensor/tensor.h"

namespace budwood {

Tensor softmax(const Tensor& x, int64_t axis, bool log);

// log(sum(exp(x))) in two parts, since a huge maximum, as in a masked row, would swallow the other.
struct LogSumExp {
  float peak;
  float rest;

  float log_probability(float logit) const { return (logit - peak) - rest; }
};

// Writes softmax(x) * factor, unless `out` is null. `out` may be x.
LogSumExp softmax_row(const float* x, int64_t count, float factor, float* out);

}  // namespace budwood
