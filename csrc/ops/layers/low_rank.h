// Low-rank changes to a linear layer. A product adds them to its sums as those leave the registers, so they
// cost no pass over the output. Frozen and trainable ones do the same arithmetic.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "autograd/tape.h"
#include "ops/step/batch.h"

namespace budwood {

// A trainable LoRA: down [rank, inputs], up [outputs, rank] and scale.
using LoraFactors = std::tuple<Tensor, Tensor, float>;

// The frozen adapters of one projection's rows.
class AdaptedRows {
 public:
  AdaptedRows(const Batch& batch, int64_t site, const Dims& weight_shape, const MatrixView& x,
              std::optional<Rows> kind);

  const RowAdapter* rows() const { return rows_.data(); }
  double nanoseconds(int64_t inputs) const {
    return 0.12 * static_cast<double>(std::ssize(hidden_) * inputs);
  }

  // The first half of the work, which must be done for each index below x.rows.
  void project_down(const MatrixView& x, int64_t index);

 private:
  std::vector<const LowRank*> changes_;
  std::vector<int64_t> order_;
  std::vector<RowAdapter> rows_;
  std::vector<float> hidden_;
};

// x down^T up^T, with the same factors for every row.
class LowRankTerm {
 public:
  LowRankTerm(const MatrixView& x, const Tensor& down, const Tensor& up);

  const Tensor& hidden() const { return hidden_; }  // x down^T
  const RowAdapter* rows() const { return rows_.data(); }

 private:
  Tensor hidden_;
  Tensor panels_;
  std::vector<RowAdapter> rows_;
};

// One use of a trainable LoRA. It keeps what backward needs: both factors, and the hidden rows.
class AppliedLora {
 public:
  AppliedLora(const LoraFactors& factors, const Dims& weight_shape);

  // What it adds to x W^T, and to the gradient dy W.
  LowRankTerm forward(const MatrixView& x);
  LowRankTerm backward(const MatrixView& dy) const;

  Tensor up_gradient(const Tensor& dy) const;

 private:
  Tensor scaled_up(bool transpose) const;

  SavedTensor down_;
  SavedTensor up_;
  float scale_;
  Tensor hidden_;
};

// y + scale x down^T up^T, where x is not the layer's input, as under dropout, or y is not its output.
Tensor add_low_rank(const Tensor& y, const Tensor& x, const Tensor& down, const Tensor& up, float scale);

}  // namespace budwood
