#include "tensor/product.h"

#include <algorithm>
#include <array>
#include <vector>

#include "runtime/arithmetic.h"
#include "runtime/cpu.h"
#include "runtime/thread_pool.h"
#include "tensor/screen.h"
#include "tensor/top_k.h"

namespace budwood {
namespace {

// A row block is the rows that one task multiplies by one panel. With frozen weights it should stay in L2
// while the panels stream past. Plain operands are packed again for each row block, so theirs are taller.
constexpr int64_t kFrozenRowBlockBytes = 384 << 10;
constexpr int64_t kPlainRowBlockBytes = 2 << 20;

// Products other than x W^T add up slices of this depth, in order, which keeps a packed panel in L2.
constexpr int64_t kDepthSlice = 1024;

// From this many tiles, decoding an integer panel once is cheaper than decoding it for each.
constexpr int64_t kExpandFromTiles = 3;

// With so many tasks for each thread, the last to finish keeps the others waiting for a tenth of the launch.
constexpr int64_t kTasksPerThread = 8;

constexpr int64_t kByteTileRows = kMaxByteTileRows / 12 * 12;

// How many of a row's outputs a screened product computes again, each with the rest of its panel.
constexpr int64_t kRescoredOutputs = 64;

// A few rows cost what streaming the weights does; many cost their arithmetic.
double product_nanoseconds(int64_t rows, int64_t depth, int64_t outputs) {
  return static_cast<double>(depth) * static_cast<double>(outputs) *
         (0.04 + 0.012 * static_cast<double>(rows));
}

// Room for one task's panel. The pool would pass its buffers from core to core; the stack stays in one cache.
class PanelScratch {
 public:
  PanelScratch(Format format, int64_t blocks) {
    const int64_t bytes = blocks * block_bytes(format) * kernels().panel_width;
    if (bytes > std::ssize(small_) * 4) large_ = Buffer(bytes);
  }

  float* floats() { return large_.data() != nullptr ? large_.data<float>() : small_.data(); }
  std::byte* bytes() { return reinterpret_cast<std::byte*>(floats()); }

 private:
  alignas(64) std::array<float, kDepthSlice * kMaxPanelWidth> small_;
  Buffer large_;
};

// Byte tiles are as tall as leaves every thread one to round. Their rows are taken in threes or fours.
int64_t tile_height(TileFormat format, int64_t rows) {
  if (format != TileFormat::kInt8) return ceil_div(rows, ceil_div(rows, kernels().tile_rows));
  const int64_t tiles = std::max(ceil_div(rows, kByteTileRows), std::min<int64_t>(launch_width(), rows / 24));
  return round_up(ceil_div(rows, tiles), 12);
}

// A matrix's rows, copied into tiles of equal height and grouped into row blocks.
class TiledRows {
 public:
  TiledRows(const MatrixView& x, Format weights, Compute compute, int64_t row_block_bytes, int64_t panels)
      : format_(kernels().tile_format(weights, compute)),
        rows_(x.rows),
        row_words_(row_words(format_, ceil_div(x.columns, block_depth(weights)))),
        height_(tile_height(format_, rows_)),
        memory_(Buffer::of<float>(rows_ * (row_words_ + 1))) {
    const int64_t tiles = ceil_div(rows_, height_);
    // With few panels, it is the row blocks that give every thread some work.
    const int64_t tasks = kTasksPerThread * (launch_width() - 1) + 1;
    const int64_t read_words =
        format_ == TileFormat::kInt8 ? row_words_ * 2 / 3 : row_words_;  // few remainders
    const int64_t wanted =
        std::max(ceil_div(rows_ * read_words * 4, row_block_bytes), ceil_div(tasks, panels));
    block_rows_ = ceil_div(tiles, std::min(wanted, tiles)) * height_;

    parallel_for(tiles, (is_quantized(weights) ? 0.3 : 0.15) * static_cast<double>(rows_ * x.columns),
                 [&](int64_t tile) {
                   const int64_t row = tile * height_;
                   const MatrixView rows = row_range(x, row, std::min(height_, rows_ - row));
                   switch (format_) {
                     case TileFormat::kF32:
                       return kernels().pack_tile(rows, words(row));
                     case TileFormat::kBF16:
                       return kernels().round_tile(rows, words(row));
                     case TileFormat::kInt16:
                       return kernels().quantize_tile(rows, words(row), scales(row));
                     case TileFormat::kInt8:
                       return kernels().quantize_byte_tile(rows, weights, words(row), scales(row));
                   }
                 });
  }

  int64_t row_blocks() const { return ceil_div(rows_, block_rows_); }
  int64_t first_row(int64_t row_block) const { return row_block * block_rows_; }

  Tiles row_block(int64_t index) const {
    const int64_t row = first_row(index);
    return {words(row), scales(row), std::min(block_rows_, rows_ - row), height_, format_};
  }

 private:
  float* words(int64_t row) const { return memory_.data<float>() + row * row_words_; }
  float* scales(int64_t row) const { return words(rows_) + row; }

  TileFormat format_;
  int64_t rows_;
  int64_t row_words_;
  int64_t height_;
  int64_t block_rows_;
  Buffer memory_;
};

Destination from_row(Destination to, int64_t row) {
  to.out += row * to.stride;
  if (to.residual != nullptr) to.residual += row * to.stride;
  if (to.adapters != nullptr) to.adapters += row;
  if (to.loras != nullptr) to.loras += row;
  return to;
}

Epilogue epilogue_for(const Destination& to, int64_t panel, int64_t outputs) {
  const int64_t column = panel * kernels().panel_width;
  return {.out = to.out,
          .stride = to.stride,
          .first_column = column,
          .columns = std::min(kernels().panel_width, outputs - column),
          .alpha = to.alpha,
          .bias = to.bias,
          .residual = to.residual,
          .adapters = to.adapters,
          .loras = to.loras};
}

void gemm(const Tiles& tiles, Panel panel, const Panel& next, const Epilogue& epilogue) {
  const Kernels& k = kernels();
  if (is_scaled(panel.format)) {
    PanelScratch decoded(Format::kF32, panel.blocks);
    k.decode_panel(panel, decoded.floats());
    return k.gemm(tiles, {decoded.bytes(), Format::kF32, panel.blocks, nullptr}, next, epilogue);
  }
  const bool expands = tiles.format == TileFormat::kInt16 && k.expand_panel != nullptr &&
                       ceil_div(tiles.rows, tiles.height) >= kExpandFromTiles;
  PanelScratch expanded(Format::kInt16, expands ? panel.blocks : 0);
  if (expands) {
    k.expand_panel(panel, expanded.bytes());
    panel = {expanded.bytes(), Format::kInt16, panel.blocks, panel.scales};
  }
  k.gemm(tiles, panel, next, epilogue);
}

// Writes depth [first, first + count) of the panel that starts at `column`.
using PanelPacker = FunctionRef<void(int64_t first, int64_t count, int64_t column, float* panel)>;

// Each panel is rounded to `format` as it is packed. Unless that is f32, the product is a fast one.
void multiply_packing(const MatrixView& a, int64_t outputs, int64_t slice, PanelPacker pack, Format format,
                      Destination to) {
  if (a.rows == 0 || outputs == 0) return;
  const Kernels& k = kernels();
  const bool rounds = format != Format::kF32;
  const int64_t panels = ceil_div(outputs, k.panel_width);
  for (int64_t first = 0; first == 0 || first < a.columns; first += slice) {
    const int64_t depth = std::min(slice, a.columns - first);
    const int64_t blocks = ceil_div(depth, block_depth(format));
    const int64_t padded_depth = blocks * block_depth(format);
    const TiledRows rows(column_range(a, first, depth), format, Compute::kFast, kPlainRowBlockBytes, panels);
    const double nanoseconds = product_nanoseconds(a.rows, depth, panels * k.panel_width);
    parallel_for(rows.row_blocks() * panels, nanoseconds, [&](int64_t task) {
      const int64_t row_block = task / panels;
      PanelScratch plain(Format::kF32, padded_depth / kBlockSteps);
      pack(first, depth, task % panels * k.panel_width, plain.floats());
      Panel panel = {plain.bytes(), format, blocks, nullptr};

      PanelScratch rounded(format, rounds ? blocks : 0);
      std::array<float, kMaxPanelWidth> scales;
      if (rounds) {
        std::fill(plain.floats() + depth * k.panel_width, plain.floats() + padded_depth * k.panel_width,
                  0.0F);
        k.encode_panel(plain.floats(), format, blocks, rounded.bytes(), scales.data());
        panel = {rounded.bytes(), format, blocks, is_quantized(format) ? scales.data() : nullptr};
      }
      gemm(rows.row_block(row_block), panel, panel,
           epilogue_for(from_row(to, rows.first_row(row_block)), task % panels, outputs));
    });
    to.bias = nullptr;
    to.loras = nullptr;
    to.residual = to.out;
  }
}

void multiply_plain(const MatrixView& a, const MatrixView& b, int64_t slice, const Destination& to) {
  const auto pack = [&](int64_t first, int64_t count, int64_t column, float* panel) {
    const int64_t columns = std::min(kernels().panel_width, b.columns - column);
    kernels().pack_panel(column_range(row_range(b, first, count), column, columns),
                         round_up(count, kBlockSteps), panel);
  };
  multiply_packing(a, b.columns, slice, pack, Format::kF32, to);
}

const PackedWeight* frozen_weight(const WeightProduct& product) {
  const auto* const* weight = std::get_if<const PackedWeight*>(&product.weight);
  return weight != nullptr ? *weight : nullptr;
}

bool is_like(const WeightProduct& product, const PackedWeight& other) {
  const PackedWeight* weight = frozen_weight(product);
  return weight != nullptr && weight->screen() == nullptr && weight->format() == other.format() &&
         weight->compute() == other.compute();
}

// The panels of those frozen weights that take the same tiles as `first`, numbered right through.
class FrozenPanels {
 public:
  FrozenPanels(std::span<const WeightProduct> products, const PackedWeight& first) {
    for (const WeightProduct& product : products) {
      if (!is_like(product, first)) continue;
      parts_.push_back({frozen_weight(product), &product.destination, count_});
      count_ += frozen_weight(product)->panels();
    }
  }

  int64_t count() const { return count_; }

  Panel operator[](int64_t index) const {
    const Part& part = part_of(index);
    return part.weight->panel(index - part.first_panel);
  }

  Epilogue epilogue(int64_t row, int64_t index) const {
    const Part& part = part_of(index);
    return epilogue_for(from_row(*part.destination, row), index - part.first_panel, part.weight->outputs());
  }

 private:
  struct Part {
    const PackedWeight* weight;
    const Destination* destination;
    int64_t first_panel;
  };

  const Part& part_of(int64_t index) const {
    return *std::find_if(parts_.rbegin(), parts_.rend(),
                         [&](const Part& p) { return p.first_panel <= index; });
  }

  std::vector<Part> parts_;
  int64_t count_ = 0;
};

// The panels that hold the greatest outputs of one row, which has been computed into `destination`.
class LeadingPanels {
 public:
  LeadingPanels(const PackedWeight& weight, const Destination& destination)
      : weight_(weight),
        destination_(destination),
        indices_(top_k({destination.out, static_cast<size_t>(weight.outputs())}, kRescoredOutputs)) {
    for (int64_t& index : indices_) index /= kernels().panel_width;
    std::ranges::sort(indices_);
    indices_.erase(std::ranges::unique(indices_).begin(), indices_.end());
  }

  int64_t count() const { return std::ssize(indices_); }
  Panel operator[](int64_t i) const { return weight_.panel(indices_[i]); }
  Epilogue epilogue(int64_t /*row*/, int64_t i) const {
    return epilogue_for(destination_, indices_[i], weight_.outputs());
  }

 private:
  const PackedWeight& weight_;
  Destination destination_;
  std::vector<int64_t> indices_;
};

// The panels are cut into equal shares, one for each thread, and each share into streams. A task takes the
// next panel of each of a share's streams.
template <class Panels>
void gemv(const Tiles& row, const Panels& panels, double nanoseconds) {
  const int64_t shares = std::min<int64_t>(launch_width(), panels.count());
  const int64_t streams_each = std::min(read_streams(), row.rows == 1 ? kMaxStreams : kMaxStreams / 2);
  const int64_t tasks_each = ceil_div(ceil_div(panels.count(), shares), streams_each);
  parallel_for(shares * tasks_each, nanoseconds, [&](int64_t task) {
    const auto start = [&](int64_t share) { return ceil_div(panels.count() * share, shares); };
    const int64_t share = task / tasks_each;
    std::array<Panel, kMaxStreams> streams;
    std::array<Epilogue, kMaxStreams> epilogues;
    int64_t count = 0;
    for (int64_t i = start(share) + task % tasks_each; i < start(share + 1); i += tasks_each, ++count) {
      streams[count] = panels[i];
      epilogues[count] = panels.epilogue(0, i);
    }
    if (count > 0) kernels().gemv(row, streams.data(), epilogues.data(), count);
  });
}

template <class Panels>
void multiply_frozen(const MatrixView& x, const Panels& panels, Compute compute) {
  const Kernels& k = kernels();
  const TiledRows rows(x, panels[0].format, compute, kFrozenRowBlockBytes, panels.count());
  const double nanoseconds = product_nanoseconds(x.rows, x.columns, panels.count() * k.panel_width);
  if (x.rows <= (rows.row_block(0).format == TileFormat::kInt8 ? kMaxStreamedRows : 1))
    return gemv(rows.row_block(0), panels, nanoseconds);

  parallel_for(rows.row_blocks() * panels.count(), nanoseconds, [&](int64_t task) {
    const int64_t row_block = task / panels.count();
    const int64_t index = task % panels.count();
    gemm(rows.row_block(row_block), panels[index], panels[(index + 1) % panels.count()],
         panels.epilogue(rows.first_row(row_block), index));
  });
}

// Estimates every output from the screen, and computes each row's greatest again from the weight itself.
void multiply_screened(const MatrixView& x, const PackedWeight& weight, const Destination& destination) {
  const Screen& screen = *weight.screen();
  multiply_by_weights(rows_of(screen.extend(x)), std::array{WeightProduct{&screen.weight(), destination}});
  const double each = product_nanoseconds(1, x.columns, kRescoredOutputs * kernels().panel_width);
  parallel_for(x.rows, each * static_cast<double>(x.rows), [&](int64_t row) {
    const LeadingPanels panels(weight, from_row(destination, row));
    if (panels.count() > 0) multiply_frozen(row_range(x, row, 1), panels, weight.compute());
  });
}

}  // namespace

void multiply_by_weights(const MatrixView& x, std::span<const WeightProduct> products) {
  if (x.rows == 0) return;
  for (size_t i = 0; i < products.size(); ++i) {
    const PackedWeight* weight = frozen_weight(products[i]);
    if (weight == nullptr) continue;
    const auto took_it = [&](const WeightProduct& earlier) { return is_like(earlier, *weight); };
    if (weight->screen() != nullptr) {
      multiply_screened(x, *weight, products[i].destination);
    } else if (std::ranges::none_of(products.first(i), took_it)) {
      multiply_frozen(x, FrozenPanels(products, *weight), weight->compute());
    }
  }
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

Tensor outer_products(const Tensor& a, const Tensor& b, float alpha) {
  Tensor out = Tensor::empty({a.size(-1), b.size(-1)});
  multiply(transposed(rows_of(a)), rows_of(b), {.out = out.data(), .stride = b.size(-1), .alpha = alpha});
  return out;
}

void multiply(const MatrixView& a, const PackedWeight& weight, const Destination& destination) {
  const auto pack = [&](int64_t first, int64_t count, int64_t column, float* panel) {
    weight.transposed_panel(first, count, column, panel);
  };
  Format format = Format::kF32;
  if (kernels().tile_format(weight.format(), weight.compute()) == TileFormat::kBF16) format = Format::kBF16;
  if (is_quantized(weight.format()) && weight.compute() == Compute::kFast) format = Format::kInt8;
  multiply_packing(a, weight.inputs(), kDepthSlice, pack, format, destination);
}

}  // namespace budwood
