// Writing keys and values into the pages of layout.h, and finding them there.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/simd.h"
#include "runtime/arithmetic.h"

namespace budwood::BUDWOOD_ISA {

// Addresses within one head's part of the pages.
template <class Element>
struct HeadPanels {
  static constexpr bool kBytes = sizeof(Element) == 1;
  static constexpr int64_t kStep = kBytes ? 2 : 1;  // elements of one output that lie together
  static constexpr int64_t kBlockDepth = kStep * kBlockSteps;

  PagedHead head;

  // The column of this token, in its panel of keys.
  Element* keys(int64_t token) const {
    const int64_t slot = token % kPageTokens;
    return page(token) + slot / kWidth * kWidth * head.padded_dim + slot % kWidth * kStep;
  }
  // The step that has this token, in the panel of values that holds `feature`.
  Element* values(int64_t token, int64_t feature) const {
    const int64_t panel = head.padded_dim + feature / kWidth * kWidth;
    return page(token) + panel * kPageTokens +
           (token % kPageTokens / kStep * kWidth + feature % kWidth) * kStep;
  }
  // Of bytes. The scale of the token's value lies kPageTokens further.
  float* key_scale(int64_t token) const {
    return reinterpret_cast<float*>(page(token) + 2 * kPageTokens * head.padded_dim) + token % kPageTokens;
  }
  Element* page(int64_t token) const {
    return reinterpret_cast<Element*>(head.pages[token / kPageTokens] + head.offset);
  }
};

template <class Element>
BUDWOOD_INLINE auto narrow(Floats x) {
  if constexpr (sizeof(Element) == 2) {
    return to_f16(clamp(x, splat(-65504), splat(65504)));
  } else {
    return x;
  }
}

template <class Element>
void store_kv_as(const HeadPanels<Element> panels, int64_t position, const MatrixView keys,
                 const MatrixView values) {
  const int64_t end = position + keys.rows;
  for (int64_t token = position; token < end; ++token) {
    Element* column = panels.keys(token);
    for_each_span(keys.columns, [&](auto span) {
      const auto key = narrow<Element>(span.read(keys.data + (token - position) * keys.row_stride));
      for (int64_t i = 0; i < span.count; ++i) column[(span.start + i) * kWidth] = key[i];
      store(panels.values(token, span.start),
            narrow<Element>(span.read(values.data + (token - position) * values.row_stride)));
    });
  }
  // Values are read in whole blocks. Those past the end get weight zero, but zero times a stale NaN is NaN.
  for (int64_t token = end; token < round_up(end, kBlockSteps); ++token) {
    for (int64_t i = 0; i < values.columns; i += kLanes)
      store(panels.values(token, i), narrow<Element>(Floats{}));
  }
}

template <int kDistance = kLanes / 2>
BUDWOOD_INLINE Floats hadamard_lanes(Floats x) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    const Floats own = (lanes_from(0) & kDistance) != 0 ? -x : x;
    return hadamard_lanes<kDistance / 2>(own + swap_lanes<kDistance>(x, kEachLane));
  }
}

// The Walsh-Hadamard transform, in runs of the largest power of two that divides `size`. It is orthogonal, so
// a query and a key that have both been through it have the same product.
inline void hadamard(float* x, int64_t size) {
  const int64_t run = size & -size;
  const float gain = 1 / __builtin_sqrtf(static_cast<float>(run));
  for (int64_t i = 0; i < size; i += kLanes) store(x + i, hadamard_lanes(load(x + i) * gain));
  for (int64_t distance = kLanes; distance < run; distance *= 2) {
    for (int64_t i = 0; i < size; i += kLanes) {
      if ((i & distance) != 0) continue;
      const Floats a = load(x + i);
      const Floats b = load(x + i + distance);
      store(x + i, a + b);
      store(x + i + distance, a - b);
    }
  }
}

// One head of one token, padded with zeros.
BUDWOOD_INLINE void copy_padded(const PagedHead& head, const float* x, float factor, float* out) {
  for (int64_t i = 0; i < head.padded_dim; i += kLanes) {
    store(out + i,
          load_first(x + min(i, head.head_dim), clamp<int64_t>(head.head_dim - i, 0, kLanes)) * factor);
  }
}

// Calls write(i, codes) along x, for integers up to `limit`. Returns their scale, which is NaN if any of x
// is.
template <class Write>
BUDWOOD_INLINE float round_to_integers(const float* x, int64_t size, float limit, Write write) {
  auto peaks = as<Ints>(splat(1e-30F));
  for (int64_t i = 0; i < size; i += kLanes) peaks = max(peaks, as<Ints>(abs(load(x + i))));
  const float scale = as<float>(fold_lanes(peaks, [](Ints a, Ints b) { return max(a, b); })) / limit;
  const float factor = 1 / scale;
  for (int64_t i = 0; i < size; i += kLanes) write(i, round_to_words(load(x + i) * factor));
  return scale;
}

inline void store_kv_as(const HeadPanels<uint8_t> panels, int64_t position, const MatrixView keys,
                        const MatrixView values) {
  const int64_t dim = panels.head.padded_dim;
  const int64_t end = position + keys.rows;
  alignas(kCacheLine) float row[kMaxHeadDim];
  for (int64_t token = position; token < end; ++token) {
    float* scales = panels.key_scale(token);
    copy_padded(panels.head, keys.data + (token - position) * keys.row_stride, 1, row);
    hadamard(row, dim);
    scales[0] = round_to_integers(row, dim, 127, [column = panels.keys(token)](int64_t first, Words codes) {
      const Bytes bytes = low_bytes(codes);
      for (int64_t i = 0; i < kLanes; i += 2)
        __builtin_memcpy(column + (first + i) * kWidth, reinterpret_cast<const uint8_t*>(&bytes) + i, 2);
    });
    copy_padded(panels.head, values.data + (token - position) * values.row_stride, 1, row);
    scales[kPageTokens] = round_to_integers(row, dim, 127, [&](int64_t first, Words codes) {
      uint8_t* pairs = panels.values(token, first);
      const Halves own = __builtin_convertvector(codes, Halves);
      store(pairs, token % 2 == 0 ? own : (load<Halves>(pairs) & 0xff) | own << 8);
    });
  }
  // Stale bytes are harmless, but a stale scale may be NaN.
  for (int64_t token = end; token < round_up(end, kPageTokens); ++token)
    panels.key_scale(token)[kPageTokens] = 0;
}

template <class Visitor>
BUDWOOD_INLINE void visit_panels(const PagedHead& head, Visitor visitor) {
  if (head.format == Format::kBytes) return visitor(HeadPanels<uint8_t>{head});
  head.format == Format::kF16 ? visitor(HeadPanels<uint16_t>{head}) : visitor(HeadPanels<float>{head});
}

inline void store_kv(const PagedHead& head, int64_t position, const MatrixView& keys,
                     const MatrixView& values) {
  visit_panels(head, [&](auto panels) { store_kv_as(panels, position, keys, values); });
}

}  // namespace budwood::BUDWOOD_ISA
