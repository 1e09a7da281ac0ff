// An encoder's attention: one head of one whole sequence, whose keys and values are packed once.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops/attention.h"
#include "kernels/loops/gemm.h"
#include "kernels/loops/packing.h"

namespace budwood::BUDWOOD_ISA {

inline void attend_both_ways(const WholeHead& head, float* scratch) {
  const int64_t tokens = head.tokens;
  const int64_t depth = round_up(head.head_dim, kBlockSteps);
  const int64_t length = round_up(tokens, kMaxPanelWidth);
  float* keys = scratch;                                      // [length / W][depth][W]
  float* values = keys + length * depth;                      // [head_dim / W][length][W]
  float* scores = values + length * round_up(depth, kWidth);  // [rows][length]
  float* weights = scores + kTileRows * length;               // a tile
  float* queries = weights + kTileRows * length;              // a tile
  const auto multiply = [](const float* tile, int64_t rows, const float* panel, int64_t steps,
                           int64_t columns, float* sums, int64_t stride) {
    const Segment segment = {reinterpret_cast<const std::byte*>(panel), steps / kBlockSteps,
                             reinterpret_cast<uintptr_t>(panel)};
    tile_kernel(Format::kF32, rows, columns)({tile, &segment, 1, 0, sums, stride});
  };

  for (int64_t key = 0; key < tokens; key += kWidth) {
    pack_panel(
        {head.keys + key * head.kv_stride, head.head_dim, min(kWidth, tokens - key), 1, head.kv_stride},
        depth, keys + key * depth);
  }
  for (int64_t feature = 0; feature < head.head_dim; feature += kWidth) {
    pack_panel({head.values + feature, tokens, min(kWidth, head.head_dim - feature), head.kv_stride, 1},
               round_up(tokens, kBlockSteps), values + feature * length);
  }

  const int64_t reach = head.window > 0 ? min(head.window, tokens) : tokens;
  const int64_t height = ceil_div(tokens, ceil_div(tokens, kTileRows));
  for (int64_t first = 0; first < tokens; first += height) {
    const int64_t rows = min(height, tokens - first);
    const int64_t begin = max<int64_t>(0, first + 1 - reach) / kMaxPanelWidth * kMaxPanelWidth;
    const int64_t end = min(tokens, first + rows - 1 + reach);
    const int64_t count = round_up(end - begin, kBlockSteps);
    pack_tile({head.queries + first * head.stride, rows, head.head_dim, head.stride, 1}, queries);
    for (int64_t i = 0; i < rows * depth; i += kLanes) store(queries + i, load(queries + i) * head.scale);
    for (int64_t key = 0; key < count; key += kWidth) {
      multiply(queries, rows, keys + (begin + key) * depth, depth, count - key, scores + key, length);
    }
    float peaks_and_sums[kTileRows][2];
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t query = first + row;
      float* own = scores + row * length;
      if (head.bias != nullptr) {
        const float* bias = head.bias + begin - query;
        for_each_span(end - begin, [&](auto span) { span.write(own, span.read(own) + span.read(bias)); });
      }
      softmax_partition(own, count, query + 1 - reach - begin, min(end, query + reach) - begin,
                        peaks_and_sums[row],
                        [&](int64_t i, Floats weight) { store(weights + tile_index(rows, row, i), weight); });
    }
    for (int64_t feature = 0; feature < head.head_dim; feature += kWidth) {
      const int64_t columns = min(kWidth, head.head_dim - feature);
      multiply(weights, rows, values + feature * length + begin * kWidth, count, columns, scores, kWidth);
      for (int64_t row = 0; row < rows; ++row) {
        float* out = head.out + (first + row) * head.stride + feature;
        const float share = 1 / peaks_and_sums[row][1];
        for_each_span(columns, [&](auto span) { span.write(out, span.read(scores + row * kWidth) * share); });
      }
    }
  }
}

}  // namespace budwood::BUDWOOD_ISA
