#include "tensor/ggml.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "runtime/arithmetic.h"
#include "runtime/minifloat.h"
#include "runtime/thread_pool.h"
#include "tensor/prequantized.h"
#include "tensor/strided.h"

namespace budwood {
namespace {

// Sixteen weights, each of which is scale * level(code) - offset. Every type's block is a few of these.
struct CodeRun {
  std::array<uint8_t, kBlockSteps> codes;
  float scale;
  float offset;

  // Adds bits [from, from + count) of sixteen bytes to the codes, at bit `to`.
  void take(const uint8_t* bytes, int64_t from, int count, int to = 0) {
    for (int i = 0; i < kBlockSteps; ++i) codes[i] |= (bytes[i] >> from & ((1 << count) - 1)) << to;
  }
  void center(float step, float zero) {
    scale = step;
    offset = step * zero;
  }
};

float half_at(const uint8_t* bytes) {
  return Float16{static_cast<uint16_t>(bytes[0] | bytes[1] << 8)}.value();
}

// Each function gives run `index` of a block. Its comment lists the block's fields; d and dmin are f16.

// d; the minimum, if it has one; the fifth bits, if it has them; 16 bytes, whose low nibbles come first
template <int kBits, bool kHasMinimum>
void read_legacy(const uint8_t* block, int64_t index, CodeRun& run) {
  run.center(half_at(block), 1 << (kBits - 1));
  if (kHasMinimum) run.offset = -half_at(block + 2);
  const uint8_t* rest = block + (kHasMinimum ? 4 : 2);
  run.take(rest + (kBits == 5 ? 4 : 0), 4 * index, 4);
  for (int i = 0; kBits == 5 && i < kBlockSteps; ++i)
    run.codes[i] |= (rest[2 * index + i / 8] >> i % 8 & 1) << 4;
}

// d; 32 int8
void read_q8_0(const uint8_t* block, int64_t index, CodeRun& run) {
  run.center(half_at(block), 128);
  for (int i = 0; i < kBlockSteps; ++i) run.codes[i] = block[2 + kBlockSteps * index + i] ^ 0x80;
}

// Two bits of each of 256 weights, in 64 bytes: each half of the weights is four passes over 32 of them.
void take_two_bits(const uint8_t* bytes, int64_t index, int to, CodeRun& run) {
  run.take(bytes + index / 8 * 32 + index % 2 * 16, index % 8 / 2 * 2, 2, to);
}

// 16 pairs of a 4-bit scale and minimum; 64 bytes; d; dmin
void read_q2_k(const uint8_t* block, int64_t index, CodeRun& run) {
  run.scale = half_at(block + 80) * static_cast<float>(block[index] & 15);
  run.offset = half_at(block + 82) * static_cast<float>(block[index] >> 4);
  take_two_bits(block + 16, index, 0, run);
}

// 32 bytes of third bits; 64 bytes; 16 6-bit scales; d
void read_q3_k(const uint8_t* block, int64_t index, CodeRun& run) {
  const int low = block[96 + index % 8] >> index / 8 * 4 & 15;
  const int high = block[104 + index % 4] >> index / 4 * 2 & 3;
  run.center(half_at(block + 108) * static_cast<float>((low | high << 4) - 32), 4);
  take_two_bits(block + 32, index, 0, run);
  run.take(block + index % 2 * 16, index / 2, 1, 2);
}

// d; dmin; 8 pairs of a 6-bit scale and minimum; 32 bytes of fifth bits, if it has them; 128 bytes
template <int kBits>
void read_q4_k(const uint8_t* block, int64_t index, CodeRun& run) {
  const int64_t group = index / 2;
  const auto six_bits = [&](int64_t which) {
    const uint8_t first = block[4 + 4 * which + group % 4];
    return static_cast<float>(group < 4 ? first & 63
                                        : (block[8 + group] >> 4 * which & 15) | first >> 6 << 4);
  };
  run.scale = half_at(block) * six_bits(0);
  run.offset = half_at(block + 2) * six_bits(1);
  run.take(block + (kBits == 5 ? 48 : 16) + group / 2 * 32 + index % 2 * 16, group % 2 * 4, 4);
  if (kBits == 5) run.take(block + 16 + index % 2 * 16, group, 1, 4);
}

// 128 bytes of low nibbles; 64 bytes; 16 int8 scales; d
void read_q6_k(const uint8_t* block, int64_t index, CodeRun& run) {
  run.center(half_at(block + 208) * static_cast<float>(static_cast<int8_t>(block[192 + index])), 32);
  run.take(block + index / 8 * 64 + index % 4 * 16, index % 8 / 4 * 4, 4);
  take_two_bits(block + 128, index, 4, run);
}

// d; 16 bytes
void read_iq4_nl(const uint8_t* block, int64_t index, CodeRun& run) {
  run.center(half_at(block), 0);
  run.take(block + 2, 4 * index, 4);
}

// d; the high two bits of 8 scales; their low nibbles; 128 bytes
void read_iq4_xs(const uint8_t* block, int64_t index, CodeRun& run) {
  const int64_t group = index / 2;
  const int low = block[4 + group / 2] >> group % 2 * 4 & 15;
  const int high = block[2 + group / 4] >> group % 4 * 2 & 3;
  run.center(half_at(block) * static_cast<float>((low | high << 4) - 32), 0);
  run.take(block + 8 + 16 * group, index % 2 * 4, 4);
}

struct GgmlType {
  std::string_view name;
  int64_t runs;   // in a block
  int64_t bytes;  // of a block
  void (*read)(const uint8_t* block, int64_t index, CodeRun& run);
  Format scaled;   // the narrowest that holds its codes
  bool fits_int4;  // each two runs share a grid of 16 even levels
};

constexpr std::array<GgmlType, 12> kGgmlTypes = {{
    {"Q4_0", 2, 18, read_legacy<4, false>, Format::kScaled4, true},
    {"Q4_1", 2, 20, read_legacy<4, true>, Format::kScaled5, true},
    {"Q5_0", 2, 22, read_legacy<5, false>, Format::kScaled5, false},
    {"Q5_1", 2, 24, read_legacy<5, true>, Format::kScaled5, false},
    {"Q8_0", 2, 34, read_q8_0, Format::kScaled8, false},
    {"Q2_K", 16, 84, read_q2_k, Format::kScaled2, false},
    {"Q3_K", 16, 110, read_q3_k, Format::kScaled3, false},
    {"Q4_K", 16, 144, read_q4_k<4>, Format::kScaled5, true},
    {"Q5_K", 16, 176, read_q4_k<5>, Format::kScaled5, false},
    {"Q6_K", 16, 210, read_q6_k, Format::kScaled6, false},
    {"IQ4_NL", 2, 18, read_iq4_nl, Format::kTable4, false},
    {"IQ4_XS", 16, 136, read_iq4_xs, Format::kTable4, false},
}};

// Calls visit(row, runs) for each of some rows, in parallel.
void read_rows(const GgmlType& type, const Tensor& rows, int64_t first, int64_t count,
               FunctionRef<void(int64_t, std::span<CodeRun>)> visit) {
  const int64_t blocks = rows.size(1) / type.bytes;
  const auto nanoseconds = static_cast<double>(blocks * type.runs * kBlockSteps);
  parallel_ranges(count, nanoseconds, [&](int64_t begin, int64_t end) {
    std::vector<CodeRun> runs(blocks * type.runs);
    for (int64_t row = first + begin; row < first + end; ++row) {
      std::ranges::fill(runs, CodeRun{});
      for (int64_t block = 0; block < blocks; ++block) {
        const uint8_t* bytes = rows.data<uint8_t>() + (row * blocks + block) * type.bytes;
        for (int64_t i = 0; i < type.runs; ++i) type.read(bytes, i, runs[block * type.runs + i]);
      }
      visit(row, runs);
    }
  });
}

// Rounds to a byte. NaN, from a damaged scale, becomes 0.
uint8_t nearest_byte(float x, float most = 255) {
  return x > 0 ? static_cast<uint8_t>(std::lround(std::min(x, most))) : 0;
}

// Our grids rise, and have their zero point within [0, `most_zero`] steps. Makes the runs, which share a grid
// with codes up to `top`, do so too. Only a grid that lies wholly beside zero is rounded again.
void normalize_grid(std::span<CodeRun> runs, float top, float most_zero) {
  for (CodeRun& run : runs) {
    if (run.scale < 0) {
      for (uint8_t& code : run.codes) code = static_cast<uint8_t>(top) - code;
      run.offset -= top * run.scale;
      run.scale = -run.scale;
    }
    if (run.offset >= 0 && run.offset <= most_zero * run.scale) continue;
    const float offset = std::max(run.offset, 0.0F);
    const float scale = (std::max(top * run.scale - run.offset, 0.0F) + offset) / top;
    for (uint8_t& code : run.codes) {
      code = nearest_byte((run.scale * static_cast<float>(code) - run.offset + offset) / scale, top);
    }
    run.scale = scale;
    run.offset = offset;
  }
}

void put_scaled_row(const PanelRow& out, Format format, std::span<CodeRun> runs) {
  const ScaledLayout layout = scaled_layout(format);
  const auto top = static_cast<float>((1 << (layout.low_bits + layout.high_bits)) - 1);
  if (layout.header_bytes == 3) normalize_grid(runs, top, 255 / kZeroUnits);
  for (int64_t block = 0; const CodeRun& run : runs) {
    out.put_scaled(block++, run.codes.data(), run.scale, nearest_byte(kZeroUnits * run.offset / run.scale));
  }
}

// The codes stay. Each step becomes a multiple of the output's scale, and each zero point of 1/16.
void put_int4_row(const PanelRow& out, std::span<CodeRun> runs) {
  normalize_grid(runs, 15, 255.0F / 16);
  double squares = 0;
  float widest = 1e-30F;
  for (const CodeRun& run : runs) {
    int32_t sum = 0;
    int32_t code_squares = 0;
    for (const int32_t code : run.codes) sum += code, code_squares += code * code;
    const double step = run.scale;
    squares +=
        step * (step * code_squares - 2.0 * run.offset * sum) + 1.0 * kBlockSteps * run.offset * run.offset;
    widest = std::max(widest, run.scale);
  }
  // Rounding the multiplier and the zero point moves each integer by less than 17.
  const double room = std::max(kWeightNorm - 17 * std::sqrt(1.0 * kBlockSteps * std::ssize(runs)), 1.0);
  const float scale = std::max(widest / 255, static_cast<float>(std::sqrt(std::max(squares, 0.0)) / room));
  out.put_scale(scale);
  for (int64_t block = 0; 2 * block < std::ssize(runs); ++block) {
    const CodeRun& run = runs[2 * block];
    const uint8_t multiplier = nearest_byte(run.scale / scale);
    // Rounding the step pivots about the grid's middle. The offset will be rounded down.
    const float offset =
        run.offset / scale + 7.5F * (static_cast<float>(multiplier) - run.scale / scale) + 0.5F;
    std::array<uint8_t, 2 * kBlockSteps> codes;
    std::ranges::copy(run.codes, codes.begin());
    std::ranges::copy(runs[2 * block + 1].codes, codes.begin() + kBlockSteps);
    out.put_int4(block, codes.data(), multiplier, nearest_byte(16 * offset / static_cast<float>(multiplier)));
  }
}

void fill_from_values(const PackedWeight& weight, const GgmlType& type, const Tensor& rows) {
  const int64_t piece = round_up(ceil_div(1 << 20, weight.inputs()), kMaxPanelWidth);
  for (int64_t first = 0; first < weight.outputs(); first += piece) {
    const Tensor values = Tensor::empty({std::min(piece, weight.outputs() - first), weight.inputs()});
    read_rows(type, rows, first, values.size(0), [&](int64_t row, std::span<CodeRun> runs) {
      float* out = values.data() + (row - first) * weight.inputs();
      for (const CodeRun& run : runs) {
        if (type.scaled == Format::kTable4) {
          for (const uint8_t code : run.codes) *out++ = run.scale * kTableLevels[code];
        } else {
          for (const uint8_t code : run.codes) *out++ = run.scale * static_cast<float>(code) - run.offset;
        }
      }
    });
    PackedWeight::fill({{weight, first, values}});
  }
}

}  // namespace

PackedWeight from_ggml(const Tensor& rows, std::string_view type_name, Format format) {
  const auto* type = std::ranges::find(kGgmlTypes, type_name, &GgmlType::name);
  require(type != kGgmlTypes.end(), Fault::kArgument, "from_ggml: unknown type '", type_name, "'");
  require(rows.dtype() == DType::kUInt8, Fault::kDType, "from_ggml: the rows must be uint8");
  require(rows.ndim() == 2 && rows.size(1) % type->bytes == 0, Fault::kShape, "from_ggml: rows of shape ",
          rows.shape(), " are not whole blocks of ", type_name);
  require(!is_scaled(format) || format == type->scaled, Fault::kArgument, "from_ggml: ", format_name(format),
          " does not hold ", type_name);
  const PackedWeight weight({rows.size(0), rows.size(1) / type->bytes * type->runs * kBlockSteps}, format);
  const Tensor bytes = dense(rows, DType::kUInt8);
  if (is_scaled(format) || (format == Format::kInt4 && type->fits_int4)) {
    read_rows(*type, bytes, 0, weight.outputs(), [&](int64_t row, std::span<CodeRun> runs) {
      const PanelRow out(weight, row);
      is_scaled(format) ? put_scaled_row(out, format, runs) : put_int4_row(out, runs);
    });
  } else {
    fill_from_values(weight, *type, bytes);
  }
  return weight;
}

}  // namespace budwood
