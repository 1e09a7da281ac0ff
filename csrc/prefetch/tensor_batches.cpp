#include "prefetch/tensor_batches.h"

#include <algorithm>

#include "ops/tensor/checks.h"
#include "ops/tensor/indexing.h"

namespace budwood {

TensorBatches::TensorBatches(const Tensors& tensors, const Tensor& order, const Tensor& offsets)
    : order_(index_input("TensorBatches", order)), offsets_(index_input("TensorBatches", offsets)) {
  require(offsets_.numel() > 0 && std::ranges::is_sorted(indices_of(offsets_)), Fault::kArgument,
          "TensorBatches needs offsets that ascend");
  check_indices("offset", indices_of(offsets_), order_.numel() + 1);
  for (const Tensor& x : tensors) {
    require(x.ndim() >= 1, Fault::kShape, "a data set's tensors need an axis of rows");
    check_indices("row", indices_of(order_), x.size(0));
    tensors_.push_back(dense(x, x.dtype()).detached());
  }
}

Tensors TensorBatches::operator()(int64_t index) const {
  check_indices("batch", {&index, 1}, size());
  const int64_t* bounds = offsets_.data<int64_t>() + index;
  const Tensor rows = order_.restrided({bounds[1] - bounds[0]}, {1}, bounds[0]);
  Tensors batch;
  for (const Tensor& x : tensors_) batch.push_back(index_select(x, 0, rows));
  return batch;
}

}  // namespace budwood
