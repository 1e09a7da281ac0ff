// GEMM and GEMV: how the work is partitioned into tasks for the microkernel. Nothing here touches the tape.
#pragma once

#include <cstdint>
#include <span>
#include <variant>

#include "kernels/kernels.h"
#include "tensor/packed_weight.h"

namespace budwood {

// out = product * alpha + bias + residual. A residual has out's stride. It may be out itself, unless the
// weight has a screen.
struct Destination {
  float* out = nullptr;
  int64_t stride = 0;
  float alpha = 1;
  const float* bias = nullptr;
  const float* residual = nullptr;
  const RowAdapter* adapters = nullptr;  // frozen; one per row
  const RowAdapter* loras = nullptr;     // trainable; likewise
};

inline Destination into(const Tensor& out) { return {out.data(), out.size(-1)}; }

inline Destination adding_to(float* out, int64_t stride) {
  return {.out = out, .stride = stride, .residual = out};
}

// A [outputs, inputs] weight, frozen or plain, and where x W^T goes.
struct WeightProduct {
  std::variant<const PackedWeight*, MatrixView> weight;
  Destination destination;
};

// Multiplies x by each weight's transpose. Frozen weights share one launch and one copy of x in tiles.
// x's columns must be contiguous.
void multiply_by_weights(const MatrixView& x, std::span<const WeightProduct> products);

// a b, for any strides.
void multiply(const MatrixView& a, const MatrixView& b, const Destination& destination);

// a^T b, the gradient of a weight, for contiguous tensors with the same rows.
Tensor outer_products(const Tensor& a, const Tensor& b, float alpha = 1);

// a W, which carries a gradient back through x W^T. a's columns must be contiguous.
void multiply(const MatrixView& a, const PackedWeight& weight, const Destination& destination);

}  // namespace budwood
