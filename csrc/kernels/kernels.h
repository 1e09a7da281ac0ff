// The table of single-threaded loops over raw pointers. loops/ defines them once, and table.cpp is compiled
// for each instruction set. An element's result never depends on its place in a call, or on the call's size.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/layout.h"

namespace budwood {

// Strides are in elements.
struct MatrixView {
  const float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

struct Panel {
  const std::byte* data;
  Format format;
  int64_t blocks;
  const float* scales;  // per output, for the integer formats
};

// Consecutive tiles of `height` rows; the last may have fewer.
struct Tiles {
  const float* words;
  const float* scales;  // per row, for the integer formats
  int64_t rows;
  int64_t height;
  TileFormat format;
};

// What an adapter adds to one row: sums = (sums + hidden . up) * gain.
struct RowAdapter {
  const float* hidden;  // [rank]; null if the row has no adapter
  const float* up;      // [panel][rank][W]
  const float* gain;    // [outputs], or null
  int64_t rank;
};

// out = sums * alpha + bias + residual, for a panel's columns. Pointers address the first row and column 0.
struct Epilogue {
  float* out;
  int64_t stride;  // of out and residual
  int64_t first_column;
  int64_t columns;
  float alpha;
  const float* bias;           // or null
  const float* residual;       // or null; may be `out`
  const RowAdapter* adapters;  // frozen; one per row, or null
  const RowAdapter* loras;     // trainable; likewise
};

// The 32 columns of one int4 block of a panel, in the order in which they are rounded.
struct FeedbackGroup {
  const float* exact;     // [32][W] weights, in units of their output's scale
  const float* targets;   // the same, with the errors of earlier groups fed back
  const float* feedback;  // [later][earlier]: how much of one column's error another takes up
  int64_t feedback_stride;
  const float* shares;   // of the group's cost; they add up to 1
  const int64_t* order;  // each one's column in the matrix
};

// One head of one layer, within a sequence's pages.
struct PagedHead {
  std::byte* const* pages;
  int64_t offset;  // bytes from a page's start
  Format format;   // f32, f16 or bytes
  int64_t head_dim;
  int64_t padded_dim;
};

// Queries that read the same keys: a few tokens' worth of one group of heads. Positions ascend.
struct QueryTile {
  const float* queries[kMaxTileRows];
  int64_t positions[kMaxTileRows];
  int64_t rows;
  int64_t window;  // 0: none
  float scale;
};

// A row of attention in progress: padded_dim unnormalised outputs, then the maximum score and the sum.
inline constexpr int64_t kAttentionStateTail = 16;

// One head of a sequence whose tokens see each other in both directions.
struct WholeHead {
  const float* queries;
  const float* keys;
  const float* values;
  float* out;
  int64_t stride;  // between rows of queries and of out
  int64_t kv_stride;
  int64_t tokens;
  int64_t head_dim;
  int64_t window;  // a query sees the keys that are less than this far away; 0: all
  float scale;
  const float* bias;  // bias[key - query] is added to a score; or null
};

enum class Activation : uint8_t { kExp, kTanh, kSigmoid, kRelu, kSilu, kGelu, kGeluTanh };

// y = (x - mean) / sqrt(variance + eps) * (offset + weight) + bias; RMS norm takes the mean as zero.
struct Norm {
  const float* weight;
  const float* bias;  // or null
  int64_t size;
  float eps;
  float offset;
  bool centered;
};

// One token's gated delta rule on a panel of a head's state S [key_dim][W], whose lanes are value features:
//   S = decay * S;  S += key (beta * (value - S^T key))^T;  out = S^T query
struct DeltaStep {
  const float* query;
  const float* key;
  const float* value;  // the panel's `columns` features
  int64_t key_dim;
  int64_t columns;
  float decay;
  float beta;
  float overlap;  // query . key
};

// The gradients of a DeltaStep, which are added to.
struct DeltaGradients {
  float* query;
  float* key;
  float* value;
  float* decay;
  float* beta;
};

struct AdamUpdate {
  float beta1;
  float beta2;
  float one_minus_beta1;  // taken in double precision
  float one_minus_beta2;
  float eps;
  float step_size;        // lr / (1 - beta1^t)
  float root_correction;  // sqrt(1 - beta2^t)
  float coupled_decay;    // added to the gradient, times the parameter
  float shrink;           // AdamW's 1 - lr * decay
};

enum class Cell : uint8_t { kTanh, kRelu, kGru, kLstm };

// What one sequence's step through a recurrent layer leaves for backward.
struct CellStep {
  Cell cell;
  int64_t size;
  float* gates;     // [gates][size]: the projected hidden state on entry, and then the activations
  float* previous;  // the hidden state before the step
  float* extra;     // the LSTM's memory before the step, or the GRU's candidate
};

struct Kernels {
  const char* name;
  int64_t panel_width;
  int64_t tile_rows;

  TileFormat (*tile_format)(Format weights, Compute compute);

  // Layouts
  void (*widen)(Format format, const void* source, int64_t count, float* out);  // from f32, bf16 or f16
  void (*pack_tile)(const MatrixView& rows, float* tile);
  void (*quantize_tile)(const MatrixView& rows, float* tile, float* scales);  // needs column_stride 1
  void (*quantize_byte_tile)(const MatrixView& rows, Format weights, float* tile, float* scales);  // likewise
  void (*round_tile)(const MatrixView& rows, float* tile);  // to bf16; likewise
  void (*pack_panel)(const MatrixView& depth_by_outputs, int64_t padded_depth, float* panel);
  void (*encode_panel)(const float* panel, Format format, int64_t blocks, std::byte* out, float* scales);
  void (*round_with_feedback)(const FeedbackGroup& group, float* errors, std::byte* block);
  void (*decode_panel)(const Panel& panel, float* out);
  void (*expand_panel)(const Panel& panel, std::byte* int16_panel);  // null where it would not pay

  // Products. `next` is the panel to prefetch meanwhile; gemv's panels have one format and depth.
  void (*gemm)(const Tiles& tiles, const Panel& panel, const Panel& next, const Epilogue& epilogue);
  void (*gemv)(const Tiles& tile, const Panel* panels, const Epilogue* epilogues, int64_t count);
  void (*dot_rows)(const float* x, const float* matrix, int64_t rows, int64_t depth, float* out);
  void (*dot_table)(const MatrixView& x, const float* matrix, int64_t rows, float* out);  // dot_rows of each

  // Attention. `attend` leaves the state of spans [first, last) for each row; `merge_attention` appends one.
  void (*store_kv)(const PagedHead& head, int64_t position, const MatrixView& keys, const MatrixView& values);
  void (*attend)(const PagedHead& head, const QueryTile& tile, int64_t first, int64_t last, float* states);
  void (*merge_attention)(float* state, const float* later, int64_t padded_dim);
  // `scratch` holds 2 (T + kMaxTileRows) (D + kMaxTileRows) floats: tokens and head_dim, in whole panels.
  void (*attend_both_ways)(const WholeHead& head, float* scratch);

  // Layers. `up` is null for a plain activation; gradients of weight and bias are added to, unless null.
  void (*activate)(Activation f, const float* x, const float* up, int64_t count, float* y);
  void (*activate_backward)(Activation f, const float* x, const float* up, const float* dy, int64_t count,
                            float* dx, float* dup);
  void (*normalize)(const Norm& norm, const float* x, float* y);
  void (*normalize_backward)(const Norm& norm, const float* x, const float* dy, float* dx, float* dweight,
                             float* dbias);
  void (*rotate)(const float* x, const float* table, int64_t heads, int64_t half, float sign, float* y);
  void (*adam)(const AdamUpdate& update, const float* grad, int64_t count, float* parameter, float* mean,
               float* square);

  // Recurrences. `after` may be `before`, and `out` null. `dstate` goes from after the step to before it.
  void (*delta_step)(const DeltaStep& step, const float* before, float* after, float* out);
  void (*delta_step_backward)(const DeltaStep& step, const float* before, const float* dout, float* dstate,
                              const DeltaGradients& gradients);

  // Vectors. Outputs may be inputs.
  void (*scale)(const float* x, float factor, int64_t count, float* y);
  void (*add_scaled)(const float* x, float factor, int64_t count, float* y);  // y += x * factor
  float (*maximum)(const float* x, int64_t count);                            // NaN if any is
  // y = exp((x - shift) * factor), unless y is null; returns the sum.
  float (*exponentiate)(const float* x, float shift, float factor, int64_t count, float* y);

  // Planes. `transpose` only moves words, and `where` holds the bits of int32 indices.
  void (*transpose)(const float* x, int64_t rows, int64_t columns, float* out);
  void (*add_products)(const float* a, const float* b, int64_t count, float* y);  // y += a * b
  void (*keep_greater)(const float* x, int32_t index, bool starts, int64_t count, float* best, float* where);
  float (*sum)(const float* x, int64_t count);
  float (*centered_dot)(const float* a, float a_mean, const float* b, float b_mean, int64_t count);
  void (*rescale)(const float* x, float mean, float gain, float shift, int64_t count, float* y);

  // Recurrent cells. States and their gradients change in place; `dhidden` still lacks the part of `dgates`.
  void (*advance_cell)(const CellStep& step, const float* input, float* hidden, float* memory);
  void (*cell_backward)(const CellStep& step, float* dhidden, float* dmemory, float* dinput, float* dgates);

  // Sampling. Each considers only the values that are at least `floor`.
  int64_t (*find_first)(const float* x, int64_t count, float floor);  // `count` if there is none
  float (*weigh)(const float* x, int64_t count, float floor, bool by_count);
  int64_t (*draw)(const float* weights, int64_t count, float floor, uint64_t key);
};

// The table in use: the best that this CPU runs, unless BUDWOOD_ISA names another.
const Kernels& kernels();

// The tables that this CPU runs, slowest first; null after the last.
const Kernels* const* available_kernels();

}  // namespace budwood
