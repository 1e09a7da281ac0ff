// A frozen LoRA adapter, laid out for generation. It is never merged into the weights: rows with different
// adapters share the base product, and each adds its own change as its sums leave the registers.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "tensor/tensor.h"

namespace budwood {

// An f32 up factor [outputs, rank] as a RowAdapter reads it.
Tensor as_panels(const Tensor& up);

// output = (base + x down^T up^T) * gain
struct LowRank {
  Tensor down;  // [rank, inputs]
  Tensor up;    // [panels, rank, panel width]
  Tensor gain;  // [outputs], or undefined
  int64_t outputs = 0;

  int64_t rank() const { return down.size(0); }
  void check_fits(int64_t layer_outputs, int64_t layer_inputs) const;
};

class Adapter {
 public:
  // Each is (site, down, up [outputs, rank], gain). The tensors are copied.
  explicit Adapter(const std::vector<std::tuple<int64_t, Tensor, Tensor, std::optional<Tensor>>>& sites);

  const LowRank* find(int64_t site) const;

 private:
  std::unordered_map<int64_t, LowRank> sites_;
};

}  // namespace budwood
