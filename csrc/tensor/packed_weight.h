// A frozen [outputs, inputs] matrix, held as the panels of kernels/layout.h. Copies share the memory.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/function_ref.h"
#include "tensor/tensor.h"

namespace budwood {

Format parse_format(std::string_view name);
const char* format_name(Format format);
Compute parse_compute(std::string_view name);
const char* compute_name(Compute compute);

class Screen;

class PackedWeight {
 public:
  PackedWeight(const Tensor& weight, Format format);

  // All zeros, to be filled in piece by piece, so that the whole source need never be in memory.
  PackedWeight(const Dims& shape, Format format);

  // A weight, its first row, and rows from there: whole panels, but for its last. All share one launch.
  using Piece = std::tuple<PackedWeight, int64_t, Tensor>;
  static void fill(const std::vector<Piece>& pieces);

  // Over the caller's memory, which may be filled already.
  using Allocator = FunctionRef<std::shared_ptr<std::byte>(int64_t bytes)>;
  PackedWeight(const Dims& shape, Format format, Allocator allocate);

  // A trainable weight as f32, for the many products of one operation. Its memory is the buffer pool's.
  static PackedWeight temporary(const Tensor& weight);

  int64_t outputs() const { return outputs_; }
  int64_t inputs() const { return inputs_; }
  Format format() const { return format_; }
  Compute compute() const { return compute_; }
  int64_t panels() const { return panels_; }
  int64_t bytes() const { return panels_ * panel_bytes_; }
  std::span<const std::byte> memory() const { return {memory_.get(), static_cast<size_t>(bytes())}; }
  std::byte* data() const { return memory_.get(); }
  Panel panel(int64_t index) const;
  float* scales_of(std::byte* panel) const;  // null unless the format is an integer one

  // The same memory, for products of another precision.
  PackedWeight with_compute(Compute compute) const;

  // The same memory, for products that go through this screen of it, or through none.
  PackedWeight with_screen(std::shared_ptr<const Screen> screen) const;
  const Screen* screen() const { return screen_.get(); }

  // The chosen rows as f32 [rows, inputs]. The indices must be in range.
  Tensor gather(std::span<const int64_t> rows) const;
  Tensor unpack() const;

  // Writes W[output : output + count, input : input + panel width] as an f32 panel whose depth is the
  // outputs: the operand of the input's gradient, made on the fly so that no second copy is kept.
  void transposed_panel(int64_t output, int64_t count, int64_t input, float* panel) const;

 private:
  void check_piece(int64_t first_row, const Tensor& rows) const;

  int64_t outputs_;
  int64_t inputs_;
  Format format_;
  Compute compute_ = Compute::kPrecise;
  int64_t panels_;
  int64_t blocks_;
  int64_t panel_bytes_;  // its blocks, then an integer format's scales, which stream in with them
  std::shared_ptr<std::byte> memory_;
  std::shared_ptr<const Screen> screen_;
};

}  // namespace budwood
