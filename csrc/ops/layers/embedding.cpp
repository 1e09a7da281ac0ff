#include "ops/layers/embedding.h"

#include "ops/tensor/checks.h"
#include "ops/tensor/indexing.h"
#include "ops/tensor/views.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

Tensor look_up(const char* what, const Weight& weight, const Tensor& ids) {
  const Dims shape = shape_of(weight);
  require(shape.size() == 2, Fault::kShape, "embedding: the weight must be a matrix, not of shape ", shape);
  check_indices(what, indices_of(ids), shape[0]);
  if (const Tensor plain = tensor_of(weight)) return cast(index_select(plain, 0, ids), DType::kFloat32);
  const Dims out = ids.shape() + shape.from(1);
  return std::get<PackedWeight>(weight).gather(indices_of(ids)).with_shape(out);
}

// An embedding is a linear layer on a one-hot input, so its adapter's hidden values are a column of `down`.
void adapt_row(const LowRank& change, int64_t id, float* row) {
  const int64_t width = kernels().panel_width;
  for (int64_t column = 0; column < change.outputs; column += width) {
    for (int64_t r = 0; r < change.rank(); ++r) {
      kernels().add_scaled(change.up.data() + column * change.rank() + r * width,
                           change.down.data()[r * change.down.size(1) + id],
                           std::min(width, change.outputs - column), row + column);
    }
  }
  for (int64_t i = 0; change.gain && i < change.outputs; ++i) row[i] *= change.gain.data()[i];
}

Tensor embed(const char* what, const Weight& weight, std::span<const int64_t> ids, const Batch& batch,
             int64_t site) {
  Tensor y = look_up(what, weight, index_tensor(ids));
  const std::vector<const LowRank*> changes = batch.changes_by_row(site, batch.size(), Rows::kTokens);
  require(changes.empty() || !y.requires_grad(), Fault::kAutograd,
          "a batch's frozen adapters work only under no_grad()");
  for (const LowRank* change : changes) {
    if (change != nullptr) change->check_fits(y.size(1), shape_of(weight)[0]);
  }
  parallel_ranges(std::ssize(changes), 2.0 * static_cast<double>(y.size(1)), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (changes[row] != nullptr) adapt_row(*changes[row], ids[row], y.data() + row * y.size(1));
    }
  });
  return y;
}

}  // namespace

Tensor embedding(const Weight& weight, const Tensor& ids) {
  return look_up("embedding: index", weight, index_input("embedding", ids));
}

Tensor embed_tokens(const Weight& weight, const Batch& batch, int64_t site) {
  return embed("token id", weight, batch.tokens(), batch, site);
}

Tensor embed_positions(const Weight& weight, const Batch& batch, int64_t site) {
  return embed("position", weight, batch.positions(), batch, site);
}

Tensor select_logit_rows(const Tensor& x, const Batch& batch) {
  require(x.ndim() >= 1 && x.size(0) == batch.size(), Fault::kShape, "select_logit_rows: shape ", x.shape(),
          " does not have a row for each of the batch's ", batch.size(), " tokens");
  return index_select(x, 0, index_tensor(batch.logit_rows()));
}

Tensor reshape_rows(const Tensor& x, const Dims& shape) {
  require(x.ndim() >= 1, Fault::kShape, "reshape_rows: a scalar has no rows");
  return reshape(x, x.shape().first(1) + shape);
}

}  // namespace budwood
