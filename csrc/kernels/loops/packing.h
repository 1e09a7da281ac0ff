// Moving floats into and out of the layouts of layout.h.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops/formats.h"
#include "kernels/loops/quantize.h"
#include "kernels/loops/scaled.h"

namespace budwood::BUDWOOD_ISA {

inline void widen(Format format, const void* source, int64_t count, float* out) {
  if (format == Format::kF32) {
    __builtin_memcpy(out, source, count * sizeof(float));
    return;
  }
  for_each_span(count, [&](auto span) {
    prefetch(reinterpret_cast<uintptr_t>(source) + 2 * span.start + kStreamDistance);
    Halves halves{};
    __builtin_memcpy(&halves, static_cast<const uint16_t*>(source) + span.start, span.count * 2);
    span.write(out, format == Format::kF16 ? load_f16(&halves) : as<Floats>(load_uint16(&halves) << 16));
  });
}

// Copies up to kLanes columns of every row to `out`, whose rows are `stride` apart, padding with zeros.
BUDWOOD_INLINE void copy_columns(const MatrixView m, int64_t column, float* out, int64_t stride) {
  const int64_t count = clamp<int64_t>(m.columns - column, 0, kLanes);
  const float* source = m.data + (count > 0 ? column * m.column_stride : 0);
  if (m.column_stride == 1 || count == 0) {
    for (int64_t row = 0; row < m.rows; ++row) {
      store(out + row * stride, load_first(source + row * m.row_stride, count));
    }
  } else if (m.row_stride == 1) {
    for (int64_t row = 0; row < m.rows; row += kLanes) {
      const int64_t rows = min(kLanes, m.rows - row);
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        square[i] = i < count ? load_first(source + i * m.column_stride + row, rows) : Floats{};
      }
      transpose(square);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        if (i < rows) store(out + (row + i) * stride, square[i]);
      }
    }
  } else {
    for (int64_t row = 0; row < m.rows; ++row) {
      for (int64_t i = 0; i < kLanes; ++i) {
        out[row * stride + i] = i < count ? source[row * m.row_stride + i * m.column_stride] : 0;
      }
    }
  }
}

inline void pack_tile(const MatrixView& rows, float* tile) {
  for (int64_t column = 0; column < round_up(rows.columns, kBlockSteps); column += kLanes) {
    copy_columns(rows, column, tile + tile_index(rows.rows, 0, column), kBlockSteps);
  }
}

inline void pack_panel(const MatrixView& depth_by_outputs, int64_t padded_depth, float* panel) {
  for (int64_t column = 0; column < kWidth; column += kLanes) {
    copy_columns(depth_by_outputs, column, panel + column, kWidth);
  }
  for (int64_t i = depth_by_outputs.rows * kWidth; i < padded_depth * kWidth; i += kLanes) {
    store(panel + i, Floats{});
  }
}

// To nearest, ties to even; the result is in each lane's high half.
BUDWOOD_INLINE Words round_to_bf16(Floats x) {
  const auto bits = as<Words>(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

inline void round_tile(const MatrixView& rows, float* tile) {
  const int64_t depth = rows.columns;
  for (int64_t row = 0; row < rows.rows; ++row) {
    const float* x = rows.data + row * rows.row_stride;
    for (int64_t i = 0; i < round_up(depth, kBlockSteps); i += kLanes) {
      const Floats v = load_first(x + min(i, depth), clamp<int64_t>(depth - i, 0, kLanes));
      store(tile + tile_index(rows.rows, row, i) / 2,
            __builtin_convertvector(round_to_bf16(v) >> 16, Halves));
    }
  }
}

inline void encode_panel(const float* panel, Format format, int64_t blocks, std::byte* out, float* scales) {
  const int64_t count = blocks * block_depth(format) * kWidth;
  if (is_quantized(format)) {
    quantize_panel(panel, format, blocks, out, scales);
  } else if (format == Format::kBF16) {
    for (int64_t i = 0; i < count; i += kWidth) {
      store(out + 2 * i, round_to_bf16(load(panel + i)) >> 16 | round_to_bf16(load(panel + i + kLanes)));
    }
  } else if (format == Format::kF16) {
    for (int64_t i = 0; i < count; i += kLanes) store(out + 2 * i, to_f16(load(panel + i)));
  } else {
    __builtin_memcpy(out, panel, count * sizeof(float));
  }
}

// Calls visit(step, vector, weights) for the whole panel.
template <class Visit>
BUDWOOD_INLINE void read_panel(const Panel panel, Visit visit) {
  visit_any_format(panel.format, [&](auto tag) {
    for (int64_t block = 0; block < panel.blocks; ++block) {
      const BlockReader<tag.kFormat> reader{panel.data + block * block_bytes(tag.kFormat) * kWidth};
      for (int64_t quad = 0; quad < 4; ++quad) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < 8; ++i) {
          visit(block * kBlockSteps + 4 * quad + i / 2, i % 2, reader.read(quad, i / 2, i % 2));
        }
      }
    }
  });
}

inline void decode_panel(const Panel& panel, float* out) {
  read_panel(panel, [out, scales = panel.scales]<class Vector>(int64_t step, int64_t vector, Vector weights) {
    if constexpr (std::is_same_v<Vector, Floats>) {
      store(out + step * kWidth + vector * kLanes, weights);
    } else {
      const Floats scale = load(scales + vector * kLanes);
      float* even = out + 2 * step * kWidth + vector * kLanes;
      store(even, to_floats(as<Ints>(as<Words>(weights) << 16) >> 16) * scale);
      store(even + kWidth, to_floats(as<Ints>(weights) >> 16) * scale);
    }
  });
}

inline void expand_panel(const Panel& panel, std::byte* int16_panel) {
  read_panel(panel, [int16_panel](int64_t step, int64_t vector, auto weights) {
    store(int16_panel + (step * kWidth + vector * kLanes) * 4, weights);
  });
}

}  // namespace budwood::BUDWOOD_ISA
