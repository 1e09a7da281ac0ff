#include "tensor/prequantized.h"

#include <algorithm>
#include <memory>

#include "runtime/arithmetic.h"
#include "runtime/minifloat.h"
#include "runtime/thread_pool.h"
#include "tensor/strided.h"

namespace budwood {
namespace {

// Copies one output's fields between panels of different widths.
void move_output(Format format, int64_t blocks, int64_t bytes, const std::byte* source, int64_t source_width,
                 int64_t source_lane, std::byte* target, int64_t target_lane) {
  const int64_t target_width = kernels().panel_width;
  const auto move = [&](int64_t before, int64_t size) {
    std::memcpy(target + before * target_width + target_lane * size,
                source + before * source_width + source_lane * size, size);
  };
  const int64_t header = format == Format::kInt4 ? 2 : 1;
  for (int64_t start = 0; start < blocks * block_bytes(format); start += block_bytes(format)) {
    move(start, header);
    for (int64_t at = header; at < block_bytes(format); at += 2 * header) move(start + at, 2 * header);
  }
  move(bytes - 4, 4);
}

}  // namespace

PanelRow::PanelRow(const PackedWeight& weight, int64_t row)
    : format_(weight.format()),
      width_(kernels().panel_width),
      lane_(row % width_),
      bytes_(weight.bytes() / weight.panels() / width_),
      panel_(weight.data() + row / width_ * width_ * bytes_) {}

template <int kBits>
void PanelRow::put_plane(int64_t before, const uint8_t* codes, int shift) const {
  constexpr int kPerWord = std::min(32 / kBits, kBlockSteps);
  for (int first = 0; first < kBlockSteps; first += kPerWord, before += 4) {
    uint32_t word = 0;
    for (int i = 0; i < kPerWord; ++i) word |= (codes[first + i] >> shift & ((1U << kBits) - 1)) << i * kBits;
    kBits == 1 ? put(before, static_cast<uint16_t>(word)) : put(before, word);
  }
}

void PanelRow::put_scaled(int64_t block, const uint8_t* codes, float scale, uint8_t zero) const {
  const ScaledLayout layout = scaled_layout(format_);
  const int64_t start = block * block_bytes(format_);
  put(start, Float16::from(scale).bits);
  if (layout.header_bytes == 3) put(start + 2, zero);
  const auto plane = [&](int bits, int shift) {
    const int64_t before = start + layout.header_bytes + 2 * int64_t{shift};
    if (bits == 1) put_plane<1>(before, codes, shift);
    if (bits == 2) put_plane<2>(before, codes, shift);
    if (bits == 4) put_plane<4>(before, codes, shift);
    if (bits == 8) put_plane<8>(before, codes, shift);
  };
  plane(layout.low_bits, 0);
  plane(layout.high_bits, layout.low_bits);
}

void PanelRow::put_int4(int64_t block, const uint8_t* codes, uint8_t multiplier, uint8_t zero) const {
  const int64_t start = block * block_bytes(Format::kInt4);
  put(start, static_cast<uint16_t>(multiplier | zero << 8));
  for (int64_t quad = 0; quad < 4; ++quad) {
    uint32_t nibbles = 0;
    for (int i = 0; i < 8; ++i) nibbles |= (codes[8 * quad + i] & 15U) << (i / 2 * 4 + i % 2 * 16);
    put(start + 2 + 4 * quad, nibbles);
  }
}

Tensor panels_of(const PackedWeight& weight) {
  return Tensor::borrow(weight.data(), {weight.bytes()}, {1}, DType::kUInt8,
                        std::make_shared<PackedWeight>(weight));
}

PackedWeight from_panels(const Tensor& panels, const Dims& shape, Format format, int64_t panel_width) {
  require(format == Format::kInt8 || format == Format::kInt4, Fault::kArgument,
          "from_panels: the format must be int8 or int4");
  require(panel_width > 0 && panel_width <= kMaxPanelWidth, Fault::kArgument, "from_panels: no panel is ",
          panel_width, " wide");
  require(panels.dtype() == DType::kUInt8, Fault::kDType, "from_panels: the panels must be uint8");
  const auto source = std::make_shared<Tensor>(dense(panels, DType::kUInt8).detached());
  PackedWeight in_place(
      shape, format, [&](int64_t) { return std::shared_ptr<std::byte>(source, source->data<std::byte>()); });
  const int64_t width = kernels().panel_width;
  const int64_t bytes = in_place.bytes() / in_place.panels() / width;  // of one output
  const int64_t expected = round_up(in_place.outputs(), panel_width) * bytes;
  require(panels.numel() == expected, Fault::kShape, "from_panels: a weight of shape ", shape, " takes ",
          expected, " bytes, not ", panels.numel());
  if (panel_width == width && reinterpret_cast<uintptr_t>(in_place.data()) % alignof(float) == 0)
    return in_place;

  const PackedWeight weight(shape, format);
  parallel_ranges(weight.outputs(), static_cast<double>(bytes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      move_output(format, ceil_div(weight.inputs(), block_depth(format)), bytes,
                  in_place.data() + row / panel_width * panel_width * bytes, panel_width, row % panel_width,
                  weight.data() + row / width * width * bytes, row % width);
    }
  });
  return weight;
}

}  // namespace budwood
