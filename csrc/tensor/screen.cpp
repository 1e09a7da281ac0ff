#include "tensor/screen.h"

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <utility>

#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

constexpr int64_t kBlockInputs = block_depth(Format::kInt4);
constexpr float kHighNibble = 16;  // the screen's unit, in the weight's

// Both take int8 blocks and write an int4 block, as kernels/layout.h has them.

// The low bits that this drops are worth about half a unit, so the zero lies at 7.5.
void take_high_nibbles(const uint8_t* __restrict block, int64_t width, uint16_t* __restrict out) {
  for (int64_t i = 0; i < width; ++i) out[i] = block[i] | 120 << 8;
  const int64_t step = 2 * width;
  for (int64_t quad = 0; quad < 4; ++quad) {
    const uint8_t* codes = block + width + 4 * quad * step;
    for (int64_t i = 0; i < step; ++i) {
      const uint8_t low = codes[i] >> 4 | (codes[step + i] & 0xf0);
      const uint8_t high = codes[2 * step + i] >> 4 | (codes[3 * step + i] & 0xf0);
      out[width + quad * step + i] = (low | high << 8) ^ 0x8888;  // from signed to unsigned
    }
  }
}

// The inputs come from blocks with different multipliers, so they are rounded to the greatest of those.
void take_low_nibbles(const uint8_t* panel, int64_t width, std::span<const int64_t> inputs, uint16_t* out) {
  for (int64_t output = 0; output < width; ++output) {
    std::array<int, kBlockInputs> missed{};
    int multiplier = 1;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const uint8_t* block = panel + inputs[i] / kBlockInputs * block_bytes(Format::kInt8) * width;
      const uint8_t code = block[width + (inputs[i] % kBlockInputs / 2 * width + output) * 2 + inputs[i] % 2];
      // An odd multiplier's offset was rounded down, by half of the screen's unit.
      missed[i] = ((code & 15) - 8) * block[output] - block[output] % 2 * 8;
      multiplier = std::max<int>(multiplier, block[output]);
    }
    out[output] = multiplier | 128 << 8;
    for (int i = 0; i < kBlockInputs; ++i) {
      const int code = std::max(0, (2 * missed[i] + 17 * multiplier) / (2 * multiplier));  // nearest, plus 8
      out[width + (i / 8 * width + output) * 2 + i % 2] |= code << i % 8 / 2 * 4;
    }
  }
}

PackedWeight make_screen(const PackedWeight& weight, std::span<const int64_t> large_inputs) {
  require(weight.format() == Format::kInt8, Fault::kArgument, "only an int8 weight can be screened, not ",
          format_name(weight.format()));
  const std::set<int64_t> distinct(large_inputs.begin(), large_inputs.end());
  require(distinct.size() == large_inputs.size() && std::ssize(distinct) <= kBlockInputs &&
              std::ranges::all_of(distinct, [&](int64_t i) { return i >= 0 && i < weight.inputs(); }),
          Fault::kArgument, "a screen takes up to ", kBlockInputs, " different inputs, from 0 to ",
          weight.inputs() - 1);

  const int64_t width = kernels().panel_width;
  const PackedWeight screen({weight.outputs(), round_up(weight.inputs(), kBlockInputs) + kBlockInputs},
                            Format::kInt4);
  parallel_for(weight.panels(), 0.3 * static_cast<double>(weight.bytes()), [&](int64_t index) {
    const Panel source = weight.panel(index);
    const auto* from = reinterpret_cast<const uint8_t*>(source.data);
    std::byte* target = screen.data() + screen.bytes() / screen.panels() * index;
    const auto block_at = [&](int64_t block) {
      return reinterpret_cast<uint16_t*>(target + block * block_bytes(Format::kInt4) * width);
    };
    for (int64_t block = 0; block < source.blocks; ++block)
      take_high_nibbles(from + block * block_bytes(Format::kInt8) * width, width, block_at(block));
    take_low_nibbles(from, width, large_inputs, block_at(source.blocks));
    kernels().scale(source.scales, kHighNibble, width, screen.scales_of(target));
  });
  return screen.with_compute(Compute::kFast);
}

}  // namespace

Screen::Screen(const PackedWeight& weight, std::vector<int64_t> large_inputs)
    : weight_(make_screen(weight, large_inputs)), large_inputs_(std::move(large_inputs)) {}

Tensor Screen::extend(const MatrixView& x) const {
  Tensor extended = Tensor::empty({x.rows, weight_.inputs()});
  for (int64_t row = 0; row < x.rows; ++row) {
    const float* from = x.data + row * x.row_stride;
    float* to = extended.data() + row * weight_.inputs();
    std::fill(std::copy_n(from, x.columns, to), to + weight_.inputs(), 0.0F);
    std::ranges::transform(large_inputs_, to + weight_.inputs() - kBlockInputs,
                           [&](int64_t input) { return from[input] / kHighNibble; });
  }
  return extended;
}

}  // namespace budwood
