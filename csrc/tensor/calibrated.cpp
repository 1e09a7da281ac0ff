#include "tensor/calibrated.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"
#include "tensor/strided.h"

namespace budwood {
namespace {

constexpr int64_t kGroupColumns = block_depth(Format::kInt4);

// Room for what feedback adds to an output's norm and range. An output that needs more is rounded again.
constexpr float kFirstMargin = 1.15F;
constexpr float kMarginGrowth = 1.5F;

bool keeps_groups_together(std::span<const int64_t> order) {
  std::vector<bool> seen(order.size());
  for (size_t i = 0; i < order.size(); ++i) {
    if (order[i] < 0 || order[i] >= std::ssize(order) || seen[order[i]]) return false;
    if (order[i] / kGroupColumns != order[i - i % kGroupColumns] / kGroupColumns) return false;
    seen[order[i]] = true;
  }
  return true;
}

// The finest scale under which an output's integers fit their norm, and its multipliers a byte.
float finest_scale(std::span<const float> weights) {
  double squares = 0;
  double widest = 0;
  for (size_t start = 0; start < weights.size(); start += kGroupColumns) {
    double low = 0;
    double high = 0;
    for (const double weight :
         weights.subspan(start, std::min<size_t>(kGroupColumns, weights.size() - start))) {
      squares += weight * weight;
      low = std::min(low, weight);
      high = std::max(high, weight);
    }
    widest = std::max(widest, high - low);
  }
  return static_cast<float>(std::max({std::sqrt(squares) / kWeightNorm, widest / (15 * 255), 1e-36}));
}

// H's factors, laid out once for all panels.
class FeedbackRounder {
 public:
  FeedbackRounder(std::span<const int64_t> order, const MatrixView& lower, const float* costs)
      : order_(order),
        lower_(lower),
        shares_(costs, costs + order.size()),
        tiles_(Buffer::of<float>(lower.rows * lower.rows / 2)) {
    const Kernels& k = kernels();
    parallel_for(
        lower.rows / kGroupColumns, 0.1 * static_cast<double>(lower.rows * lower.rows), [&](int64_t group) {
          const int64_t start = group * kGroupColumns;
          const std::span shares(&shares_[start], kGroupColumns);
          const float total = std::accumulate(shares.begin(), shares.end(), 0.0F);
          for (float& share : shares) share /= total;
          for (int64_t row = 0; row < kGroupColumns; row += k.tile_rows) {
            const MatrixView rows = row_range(lower, start + row, std::min(k.tile_rows, kGroupColumns - row));
            k.pack_tile(column_range(rows, 0, start), tiles_of(start) + row * start);
          }
        });
  }

  // Fills a panel and its scales from the outputs' rows.
  void round(const MatrixView& outputs, std::byte* panel, float* scales) const {
    for (int64_t row = 0; row < outputs.rows; ++row) {
      const float* weights = outputs.data + row * outputs.row_stride;
      scales[row] = kFirstMargin * finest_scale({weights, static_cast<size_t>(outputs.columns)});
    }
    for (bool again = true; again;) {
      again = false;
      const auto squares = round_at(outputs, scales, panel);
      for (int64_t row = 0; row < outputs.rows; ++row) {
        if (std::sqrt(squares[row]) > 0.999F * kWeightNorm) {
          scales[row] *= kMarginGrowth;
          again = true;
        }
      }
    }
  }

 private:
  // The rows of `lower` for the group from column `start`, as far as that column.
  float* tiles_of(int64_t start) const { return tiles_.data<float>() + start * (start - kGroupColumns) / 2; }

  // Returns each output's sum of squared integers.
  std::array<float, kMaxPanelWidth> round_at(const MatrixView& outputs, const float* scales,
                                             std::byte* panel) const {
    const Kernels& k = kernels();
    const int64_t width = k.panel_width;
    const Buffer errors = Buffer::of<float>(lower_.rows * width);  // an f32 panel
    std::array<float, kMaxPanelWidth> squares{};
    std::array<float, kGroupColumns * kMaxPanelWidth> exact;
    std::array<float, kGroupColumns * kMaxPanelWidth> targets;
    for (int64_t start = 0; start < lower_.rows; start += kGroupColumns) {
      exact.fill(0);
      for (int64_t row = 0; row < outputs.rows; ++row) {
        for (int64_t i = 0; i < kGroupColumns; ++i) {
          if (const int64_t column = order_[start + i]; column < outputs.columns)
            exact[i * width + row] = outputs.data[row * outputs.row_stride + column] / scales[row];
        }
      }
      const Panel earlier = {errors.data(), Format::kF32, start / kBlockSteps, nullptr};
      k.gemm({tiles_of(start), nullptr, kGroupColumns, k.tile_rows, TileFormat::kF32}, earlier, earlier,
             {targets.data(), width, 0, width, 1, nullptr, exact.data(), nullptr, nullptr});

      float* own = errors.data<float>() + start * width;
      const float* feedback = lower_.data + start * lower_.row_stride + start;
      k.round_with_feedback(
          {exact.data(), targets.data(), feedback, lower_.row_stride, &shares_[start], &order_[start]}, own,
          panel + order_[start] / kGroupColumns * block_bytes(Format::kInt4) * width);
      for (int64_t i = 0; i < kGroupColumns * width; i += width) {
        for (int64_t row = 0; row < width; ++row) {
          const float level = exact[i + row] - own[i + row];
          squares[row] += level * level;
        }
      }
    }
    return squares;
  }

  std::span<const int64_t> order_;
  MatrixView lower_;
  std::vector<float> shares_;
  Buffer tiles_;
};

}  // namespace

PackedWeight calibrated_int4(const Tensor& weight, const Tensor& order, const Tensor& lower,
                             const Tensor& costs) {
  PackedWeight packed(weight.shape(), Format::kInt4);
  const int64_t depth = round_up(packed.inputs(), kGroupColumns);
  require(order.dtype() == DType::kInt64, Fault::kDType, "calibrated_int4: order must be int64, not ",
          order.dtype());
  require(order.shape() == Dims{depth} && lower.shape() == Dims{depth, depth} && costs.shape() == Dims{depth},
          Fault::kShape, "calibrated_int4: order ", order.shape(), ", lower ", lower.shape(), " and costs ",
          costs.shape(), " do not fit ", depth, " padded columns");
  const Tensor columns = dense(order, DType::kInt64);
  const std::vector<int64_t> in_turn(columns.data<int64_t>(), columns.data<int64_t>() + depth);
  require(keeps_groups_together(in_turn), Fault::kArgument,
          "calibrated_int4: order must list each column once, and keep each group of 32 together");

  const Tensor values = dense(weight);
  const Tensor factor = dense(lower);
  const Tensor weighing = dense(costs);
  require(std::all_of(weighing.data(), weighing.data() + depth,
                      [](float cost) { return cost > 0 && std::isfinite(cost); }),
          Fault::kArgument, "calibrated_int4: the costs must be positive and finite");
  const FeedbackRounder rounder(in_turn, matrix_of(factor), weighing.data());
  const int64_t width = kernels().panel_width;
  parallel_for(packed.panels(), 20.0 * static_cast<double>(values.numel()), [&](int64_t index) {
    std::byte* panel = packed.data() + index * (packed.bytes() / packed.panels());
    const int64_t first = index * width;
    rounder.round(row_range(matrix_of(values), first, std::min(width, packed.outputs() - first)), panel,
                  packed.scales_of(panel));
  });
  return packed;
}

}  // namespace budwood
