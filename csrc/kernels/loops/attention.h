// Attention over KV pages. The heads that share keys are rows of one tile, so K and V are read once.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops/gemm.h"
#include "kernels/loops/kv_pages.h"

namespace budwood::BUDWOOD_ISA {

// The online softmax's update: appends a later partition's state to a row's.
inline void merge_attention(float* state, const float* later, int64_t padded_dim) {
  float& peak = state[padded_dim];
  float& sum = state[padded_dim + 1];
  const float later_peak = later[padded_dim];
  const float later_sum = later[padded_dim + 1];
  if (later_sum == 0) return;  // the row sees none of those keys
  if (sum == 0) {
    __builtin_memcpy(state, later, (padded_dim + 2) * sizeof(float));
    return;
  }
  const float joint_peak = max(peak, later_peak);
  const Floats keep = exp(splat(peak - joint_peak));
  const Floats take = exp(splat(later_peak - joint_peak));
  for (int64_t i = 0; i < padded_dim; i += kLanes) {
    store(state + i, fma(load(state + i), keep, load(later + i) * take));
  }
  sum = sum * keep[0] + later_sum * take[0];
  peak = joint_peak;
}

BUDWOOD_INLINE int64_t first_visible(const QueryTile& tile, int64_t row) {
  return tile.window > 0 ? max<int64_t>(0, tile.positions[row] + 1 - tile.window) : 0;
}

// Calls write(i, weights) along one row's scores [0, count), of which [from, to) are visible. A key keeps its
// lane whatever the tile, and hidden keys add exact zeros, so the sum is always the same.
template <class Write>
BUDWOOD_INLINE void softmax_partition(float* scores, int64_t count, int64_t from, int64_t to,
                                      float* peak_and_sum, Write write) {
  Floats peaks = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats score = load(scores + i);
    if (i < from || i + kLanes > to) {
      const Ints key = lanes_from(i);
      const Ints visible = (key >= static_cast<int32_t>(from)) & (key < static_cast<int32_t>(to));
      score = visible ? score : splat(-kInfinity);
      store(scores + i, score);
    }
    peaks = max(peaks, score);
  }
  const float peak = max(max_lanes(peaks), -3e38F);  // finite, so that a row with no visible key gives zeros
  Floats sums{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weight = exp(load(scores + i) - peak);
    write(i, weight);
    sums += weight;
  }
  peak_and_sum[0] = peak;
  peak_and_sum[1] = sum_lanes(sums);
}

// Makes x a row of a tile of int16, and returns its scale. No sum of kMaxHeadDim products with bytes
// overflows.
BUDWOOD_INLINE float round_to_row(const float* x, int64_t size, int64_t rows, int64_t row, float* tile) {
  return round_to_integers(x, size, 32'767, [&](int64_t i, Words codes) {
    store(tile + tile_index(rows, row, i / 2), __builtin_convertvector(codes, Halves));
  });
}

// A tile of queries, in the form that a head's keys need: floats, or for bytes int16 with a scale for each
// row.
struct PackedQueries {
  alignas(kCacheLine) float words[kTileRows * kMaxHeadDim];
  float scales[kTileRows];

  PackedQueries(const PagedHead& head, const QueryTile& tile) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      alignas(kCacheLine) float query[kMaxHeadDim];
      copy_padded(head, tile.queries[row], tile.scale, query);
      if (head.format == Format::kBytes) {
        hadamard(query, head.padded_dim);
        scales[row] = round_to_row(query, head.padded_dim, tile.rows, row, words);
        continue;
      }
      for (int64_t i = 0; i < head.padded_dim; i += kLanes)
        store(words + tile_index(tile.rows, row, i), load(query + i));
    }
  }
};

template <class Element>
BUDWOOD_INLINE void prefetch_keys(const HeadPanels<Element>& panels, int64_t tokens) {
  const auto page_bytes = kPageTokens * panels.head.padded_dim * int64_t{sizeof(Element)};
  for (int64_t token = 0; token < tokens; token += kPageTokens) {
    const auto keys = reinterpret_cast<uintptr_t>(panels.page(token));
    for (int64_t line = 0; line < page_bytes; line += kCacheLine) prefetch(keys + line);
  }
}

// Attends to the keys [begin, end) of one partition, where `begin` starts a page.
template <class Element>
void attend_partition(const HeadPanels<Element>& panels, const QueryTile& tile, const PackedQueries& queries,
                      int64_t begin, int64_t end, float* states) {
  constexpr bool kBytes = HeadPanels<Element>::kBytes;
  constexpr int64_t kBlockDepth = HeadPanels<Element>::kBlockDepth;
  const int64_t dim = panels.head.padded_dim;
  const int64_t stride = dim + kAttentionStateTail;
  const int64_t count = round_up(end - begin, kBlockDepth);
  const int64_t last = tile.positions[tile.rows - 1];
  const TileKernel multiply = tile_kernel(panels.head.format, tile.rows);
  const auto bytes = [](const Element* p) { return reinterpret_cast<const std::byte*>(p); };
  const auto address = [](const Element* p) { return reinterpret_cast<uintptr_t>(p); };
  alignas(kCacheLine) float scores[kTileRows * kAttentionPartition];
  alignas(kCacheLine) float weights[kTileRows * kAttentionPartition];

  // A decoding token's first keys have left the cache, and no partition comes before them to fetch them.
  if (begin == 0 && tile.positions[0] == last) prefetch_keys(panels, end);
  // The two halves prefetch for each other: this partition's values here, the next partition's keys below.
  for (int64_t token = begin; token < end; token += kWidth) {
    const Element* keys = panels.keys(token);
    const Segment segment = {bytes(keys), dim / kBlockDepth, address(keys + kPageTokens * dim)};
    if constexpr (kBytes) {
      for (int64_t line = 0; line < 2 * kPageTokens; line += kCacheLine / 4)
        __builtin_prefetch(panels.key_scale(token - token % kPageTokens) + line);
    }
    multiply({queries.words, &segment, 1, kCacheLine, scores + token - begin, kAttentionPartition});
  }
  alignas(kCacheLine) float key_scales[kAttentionPartition];
  alignas(kCacheLine) float value_scales[kAttentionPartition];
  for (int64_t i = 0; kBytes && i < count; i += kLanes) {
    store(key_scales + i, load(panels.key_scale(begin + i)));
    store(value_scales + i, load(panels.key_scale(begin + i) + kPageTokens));
  }
  float weight_scales[kTileRows];
  for (int64_t row = 0; row < tile.rows; ++row) {
    float* own = scores + row * kAttentionPartition;
    const auto softmax = [&](auto write) {
      softmax_partition(own, count, first_visible(tile, row) - begin, tile.positions[row] + 1 - begin,
                        states + row * stride + dim, write);
    };
    if constexpr (kBytes) {
      // The values' scales go into the weights, so that a sum runs over plain integers.
      for (int64_t i = 0; i < count; i += kLanes)
        store(own + i, load(own + i) * load(key_scales + i) * queries.scales[row]);
      softmax([&](int64_t i, Floats weight) { store(own + i, weight * load(value_scales + i)); });
      weight_scales[row] = round_to_row(own, count, tile.rows, row, weights);
    } else {
      softmax([&](int64_t i, Floats weight) { store(weights + tile_index(tile.rows, row, i), weight); });
    }
  }
  for (int64_t feature = 0; feature < dim; feature += kWidth) {
    Segment segments[kAttentionPartition / kPageTokens];
    int64_t pages = 0;
    for (int64_t token = begin; token < end; token += kPageTokens) {
      const Element* values = panels.values(token, feature);
      const int64_t later = token + kAttentionPartition;
      segments[pages++] = {bytes(values), min(kPageTokens, begin + count - token) / kBlockDepth,
                           address(later <= last ? panels.page(later) + feature * kPageTokens : values)};
    }
    multiply({weights, segments, pages, kCacheLine, states + feature, stride});
  }
  for (int64_t row = 0; kBytes && row < tile.rows; ++row) {
    for (float* at = states + row * stride; at < states + row * stride + dim; at += kLanes)
      store(at, load(at) * weight_scales[row]);
  }
}

inline void attend(const PagedHead& head, const QueryTile& tile, int64_t first, int64_t last, float* states) {
  const int64_t dim = head.padded_dim;
  const int64_t stride = dim + kAttentionStateTail;
  const PackedQueries queries(head, tile);
  alignas(kCacheLine) float later[kTileRows * (kMaxHeadDim + kAttentionStateTail)];
  for (int64_t partition = first; partition < last; ++partition) {
    const int64_t begin =
        max(partition * kAttentionPartition, first_visible(tile, 0) / kPageTokens * kPageTokens);
    const int64_t end = min((partition + 1) * kAttentionPartition, tile.positions[tile.rows - 1] + 1);
    float* target = partition == first ? states : later;
    visit_panels(head, [&](auto panels) { attend_partition(panels, tile, queries, begin, end, target); });
    for (int64_t row = 0; partition != first && row < tile.rows; ++row) {
      merge_attention(states + row * stride, later + row * stride, dim);
    }
  }
}

}  // namespace budwood::BUDWOOD_ISA
