#include "tensor/product.h"

#include <algorithm>
#include <vector>

#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

// A band is the rows that one task multiplies by one panel. With frozen weights it should stay in L2 while
// the panels stream past. Plain operands are packed again for each band, so theirs are taller.
constexpr int64_t kFrozenBandBytes = 384 << 10;
constexpr int64_t kPlainBandBytes = 2 << 20;

// Products other than x W^T add up slices of this depth, in order, which keeps a packed panel in L2.
constexpr int64_t kDepthSlice = 1024;

// From this many tiles, decoding an integer panel once is cheaper than decoding it for each.
constexpr int64_t kExpandFromTiles = 6;

// A few rows cost what streaming the weights does; many cost their arithmetic.
double product_nanoseconds(int64_t rows, int64_t depth, int64_t outputs) {
  return static_cast<double>(depth) * static_cast<double>(outputs) *
         (0.04 + 0.012 * static_cast<double>(rows));
}

// A matrix's rows, copied into tiles of equal height and grouped into bands.
class TiledRows {
 public:
  TiledRows(const MatrixView& x, bool quantized, int64_t band_bytes, int64_t panels)
      : rows_(x.rows),
        row_words_(ceil_div(x.columns, block_depth(quantized ? Format::kInt16 : Format::kF32)) * kBlockSteps),
        height_(ceil_div(rows_, ceil_div(rows_, kernels().tile_rows))),
        memory_(Buffer::of<float>(rows_ * (row_words_ + 1))) {
    const int64_t tiles = ceil_div(rows_, height_);
    // With few panels, it is the bands that give every thread some work.
    const int64_t wanted = std::max(ceil_div(rows_ * row_words_ * 4, band_bytes),
                                    ceil_div(2 * int64_t{launch_width()} - 1, panels));
    band_rows_ = ceil_div(tiles, std::min(wanted, tiles)) * height_;

    parallel_for(tiles, (quantized ? 0.3 : 0.15) * static_cast<double>(rows_ * x.columns), [&](int64_t tile) {
      const int64_t row = tile * height_;
      const MatrixView rows = row_range(x, row, std::min(height_, rows_ - row));
      quantized ? kernels().quantize_tile(rows, words(row), scales(row))
                : kernels().pack_tile(rows, words(row));
    });
  }

  int64_t bands() const { return ceil_div(rows_, band_rows_); }
  int64_t first_row(int64_t band) const { return band * band_rows_; }

  Tiles band(int64_t index) const {
    const int64_t row = first_row(index);
    return {words(row), scales(row), std::min(band_rows_, rows_ - row), height_};
  }

 private:
  float* words(int64_t row) const { return memory_.data<float>() + row * row_words_; }
  float* scales(int64_t row) const { return words(rows_) + row; }

  int64_t rows_;
  int64_t row_words_;
  int64_t height_;
  int64_t band_rows_;
  Buffer memory_;
};

Epilogue epilogue_for(const Destination& to, int64_t row, int64_t panel, int64_t outputs) {
  const int64_t column = panel * kernels().panel_width;
  return {.out = to.out + row * to.stride,
          .stride = to.stride,
          .first_column = column,
          .columns = std::min(kernels().panel_width, outputs - column),
          .alpha = to.alpha,
          .bias = to.bias,
          .residual = to.residual != nullptr ? to.residual + row * to.stride : nullptr,
          .adapters = to.adapters != nullptr ? to.adapters + row : nullptr};
}

// Writes depth [first, first + count) of the panel that starts at `column`.
using PanelPacker = FunctionRef<void(int64_t first, int64_t count, int64_t column, float* panel)>;

void multiply_packing(const MatrixView& a, int64_t outputs, int64_t slice, PanelPacker pack, Destination to) {
  if (a.rows == 0 || outputs == 0) return;
  const Kernels& k = kernels();
  const int64_t panels = ceil_div(outputs, k.panel_width);
  for (int64_t first = 0; first == 0 || first < a.columns; first += slice) {
    const int64_t depth = std::min(slice, a.columns - first);
    const int64_t blocks = ceil_div(depth, kBlockSteps);
    const TiledRows rows(column_range(a, first, depth), false, kPlainBandBytes, panels);
    parallel_for(rows.bands() * panels, product_nanoseconds(a.rows, depth, panels * k.panel_width),
                 [&](int64_t task) {
                   const int64_t band = task / panels;
                   const Buffer scratch = Buffer::of<float>(blocks * kBlockSteps * k.panel_width);
                   pack(first, depth, task % panels * k.panel_width, scratch.data<float>());
                   const Panel panel = {scratch.data(), Format::kF32, blocks, nullptr};
                   k.multiply_panel(rows.band(band), panel, panel,
                                    epilogue_for(to, rows.first_row(band), task % panels, outputs));
                 });
    to.bias = nullptr;
    to.residual = to.out;
  }
}

void multiply_plain(const MatrixView& a, const MatrixView& b, int64_t slice, const Destination& to) {
  const auto pack = [&](int64_t first, int64_t count, int64_t column, float* panel) {
    const int64_t columns = std::min(kernels().panel_width, b.columns - column);
    kernels().pack_panel(column_range(row_range(b, first, count), column, columns),
                         round_up(count, kBlockSteps), panel);
  };
  multiply_packing(a, b.columns, slice, pack, to);
}

// The frozen weights among `products` that take this kind of activations.
void multiply_frozen(const MatrixView& x, std::span<const WeightProduct> products, bool quantized) {
  struct Part {
    const PackedWeight* weight;
    const Destination* destination;
    int64_t first_panel;
  };
  std::vector<Part> parts;
  int64_t panels = 0;
  for (const WeightProduct& product : products) {
    const auto* const* weight = std::get_if<const PackedWeight*>(&product.weight);
    if (weight == nullptr || is_quantized((*weight)->format()) != quantized) continue;
    parts.push_back({*weight, &product.destination, panels});
    panels += (*weight)->panels();
  }
  if (parts.empty()) return;
  const auto part_of = [&](int64_t panel) -> const Part& {
    return *std::find_if(parts.rbegin(), parts.rend(), [&](const Part& p) { return p.first_panel <= panel; });
  };

  const Kernels& k = kernels();
  const TiledRows rows(x, quantized, kFrozenBandBytes, panels);
  const double nanoseconds = product_nanoseconds(x.rows, x.columns, panels * k.panel_width);
  parallel_for(rows.bands() * panels, nanoseconds, [&](int64_t task) {
    const int64_t band = task / panels;
    const Tiles tiles = rows.band(band);
    const Part& part = part_of(task % panels);
    const int64_t index = task % panels - part.first_panel;
    const Part& next = part_of((task + 1) % panels);

    Panel panel = part.weight->panel(index);
    Buffer expanded;
    if (quantized && k.expand_panel != nullptr && tiles.rows >= kExpandFromTiles * tiles.height) {
      expanded = Buffer(panel.blocks * block_bytes(Format::kInt16) * k.panel_width);
      k.expand_panel(panel, expanded.data());
      panel = {expanded.data(), Format::kInt16, panel.blocks, panel.scales};
    }
    k.multiply_panel(tiles, panel, next.weight->panel((task + 1) % panels - next.first_panel),
                     epilogue_for(*part.destination, rows.first_row(band), index, part.weight->outputs()));
  });
}

}  // namespace

void multiply_by_weights(const MatrixView& x, std::span<const WeightProduct> products) {
  if (x.rows == 0) return;
  multiply_frozen(x, products, false);
  multiply_frozen(x, products, true);
  for (const WeightProduct& product : products) {
    if (const auto* plain = std::get_if<MatrixView>(&product.weight)) {
      // In one slice, like a frozen weight: an adapter's gain applies to the whole sum.
      multiply_plain(x, transposed(*plain), x.columns + 1, product.destination);
    }
  }
}

void multiply(const MatrixView& a, const MatrixView& b, const Destination& destination) {
  multiply_plain(a, b, kDepthSlice, destination);
}

void multiply(const MatrixView& a, const PackedWeight& weight, const Destination& destination) {
  const auto pack = [&](int64_t first, int64_t count, int64_t column, float* panel) {
    weight.transposed_panel(first, count, column, panel);
  };
  multiply_packing(a, weight.inputs(), kDepthSlice, pack, destination);
}

}  // namespace budwood
