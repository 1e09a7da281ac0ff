// Dot products of rows as they lie, for products too narrow to fill a panel. Each has one chain of
// multiply-adds in each lane, so it is the same among any others.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/simd.h"

namespace budwood::BUDWOOD_ISA {

// out[i][j] = x[i] . matrix[j]
template <int kLeft, int kRight>
BUDWOOD_INLINE void dot_tile(const float* x, int64_t stride, const float* matrix, int64_t depth, float* out,
                             int64_t out_stride) {
  Floats sums[kLeft * kRight] = {};
  for_each_span(depth, [&](auto span) __attribute__((always_inline)) {
#pragma GCC unroll 12
    for (int64_t i = 0; i < kLeft * kRight; ++i) {
      if (kLeft > 1 && i % kRight == 0)  // the next strip's rows
        prefetch(reinterpret_cast<uintptr_t>(x) +
                 ((kLeft + i / kRight) * stride + span.start) * sizeof(float));
      sums[i] = fma(span.read(x + i / kRight * stride), span.read(matrix + i % kRight * depth), sums[i]);
    }
  });
#pragma GCC unroll 12
  for (int64_t i = 0; i < kLeft * kRight; ++i) out[i / kRight * out_stride + i % kRight] = sum_lanes(sums[i]);
}

template <int kLeft, int kRight>
BUDWOOD_INLINE void dot_strip(const float* x, int64_t stride, const float* matrix, int64_t rows,
                              int64_t depth, float* out) {
  int64_t row = 0;
  for (; row + kRight <= rows; row += kRight)
    dot_tile<kLeft, kRight>(x, stride, matrix + row * depth, depth, out + row, rows);
  for (; row < rows; ++row) dot_tile<kLeft, 1>(x, stride, matrix + row * depth, depth, out + row, rows);
}

// out[r] = x . matrix[r]. Eight chains cover the FMA's latency.
inline void dot_rows(const float* x, const float* matrix, int64_t rows, int64_t depth, float* out) {
  dot_strip<1, 8>(x, 0, matrix, rows, depth, out);
}

// Twelve sums and their operands fit AVX2's 16 registers.
inline void dot_table(const MatrixView& x, const float* matrix, int64_t rows, float* out) {
  int64_t i = 0;
  for (; i + 3 <= x.rows; i += 3)
    dot_strip<3, 4>(x.data + i * x.row_stride, x.row_stride, matrix, rows, x.columns, out + i * rows);
  for (; i < x.rows; ++i) dot_rows(x.data + i * x.row_stride, matrix, rows, x.columns, out + i * rows);
}

}  // namespace budwood::BUDWOOD_ISA
