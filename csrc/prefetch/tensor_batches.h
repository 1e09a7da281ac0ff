#pragma once

#include <cstdint>

#include "autograd/tape.h"

namespace budwood {

// Batch i holds, from each tensor, the rows order[offsets[i]:offsets[i + 1]]. Gathering one needs no Python.
class TensorBatches {
 public:
  TensorBatches(const Tensors& tensors, const Tensor& order, const Tensor& offsets);

  int64_t size() const { return offsets_.numel() - 1; }
  Tensors operator()(int64_t index) const;

 private:
  Tensors tensors_;
  Tensor order_;
  Tensor offsets_;
};

}  // namespace budwood
