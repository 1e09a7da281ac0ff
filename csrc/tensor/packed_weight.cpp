#include "tensor/packed_weight.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "runtime/arithmetic.h"
#include "runtime/mapping.h"
#include "runtime/thread_pool.h"
#include "tensor/strided.h"

namespace budwood {
namespace {

constexpr std::array<const char*, 12> kFormatNames = {"f32",     "bf16",    "f16",     "scaled2",
                                                      "scaled3", "scaled4", "scaled5", "scaled6",
                                                      "scaled8", "table4",  "int8",    "int4"};

// Most matrices are smaller than a huge page, so they share slabs. Each gives its own pages back when it
// dies.
std::shared_ptr<std::byte> allocate_weight(int64_t bytes) {
  constexpr int64_t kSlabBytes = int64_t{64} << 20;
  static std::mutex mutex;
  static std::weak_ptr<Mapping> open_slab;
  static int64_t used = 0;

  bytes = round_up(bytes + 1, 64);
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Mapping> slab = open_slab.lock();
  if (slab == nullptr || used + bytes > slab->bytes()) {
    open_slab = slab = std::make_shared<Mapping>(std::max(bytes, kSlabBytes));
    used = 0;
  }
  const int64_t offset = std::exchange(used, used + bytes);
  return {slab->data() + offset, [slab, offset, bytes](std::byte*) { slab->discard(offset, bytes); }};
}

// `weight`, in a type that the kernels widen and with one contiguous axis.
Tensor readable(const Tensor& weight) {
  const DType dtype = weight.dtype();
  const bool known = dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
  return known && (weight.strides()[0] == 1 || weight.strides()[1] == 1) ? weight.detached()
                                                                         : copy_as(weight, DType::kFloat32);
}

// Rows [first, first + count) of a readable weight, widened into `scratch` and seen as [inputs, count].
MatrixView widen_outputs(const Tensor& weight, int64_t first, int64_t count, float* scratch) {
  const Format format = weight.dtype() == DType::kFloat32   ? Format::kF32
                        : weight.dtype() == DType::kFloat16 ? Format::kF16
                                                            : Format::kBF16;
  const int64_t width = size_of(weight.dtype());
  const std::byte* source = weight.data<std::byte>() + first * weight.strides()[0] * width;
  const int64_t inputs = weight.size(1);
  const bool by_rows = weight.strides()[1] == 1;
  const int64_t length = by_rows ? inputs : count;
  for (int64_t line = 0; line < (by_rows ? count : inputs); ++line) {
    kernels().widen(format, source + line * weight.strides()[by_rows ? 0 : 1] * width, length,
                    scratch + line * length);
  }
  return by_rows ? MatrixView{scratch, inputs, count, 1, inputs}
                 : MatrixView{scratch, inputs, count, count, 1};
}

}  // namespace

Format parse_format(std::string_view name) {
  const auto* found = std::ranges::find(kFormatNames, name);
  require(found != kFormatNames.end(), Fault::kArgument, "unknown weight format '", name,
          "'; use f32, bf16, f16, int8 or int4");
  return static_cast<Format>(found - kFormatNames.begin());
}

const char* format_name(Format format) { return kFormatNames.at(static_cast<size_t>(format)); }

Compute parse_compute(std::string_view name) {
  require(name == "precise" || name == "fast", Fault::kArgument, "compute must be precise or fast, not '",
          name, "'");
  return name == "fast" ? Compute::kFast : Compute::kPrecise;
}

const char* compute_name(Compute compute) { return compute == Compute::kFast ? "fast" : "precise"; }

PackedWeight::PackedWeight(const Tensor& weight, Format format) : PackedWeight(weight.shape(), format) {
  fill({{*this, 0, weight}});
}

PackedWeight PackedWeight::temporary(const Tensor& weight) {
  PackedWeight packed(weight.shape(), Format::kF32, [](int64_t bytes) {
    const auto buffer = std::make_shared<Buffer>(bytes);
    return std::shared_ptr<std::byte>(buffer, buffer->data());
  });
  fill({{packed, 0, weight}});
  return packed;
}

PackedWeight::PackedWeight(const Dims& shape, Format format)
    : PackedWeight(shape, format, [](int64_t bytes) { return allocate_weight(bytes); }) {}

PackedWeight::PackedWeight(const Dims& shape, Format format, Allocator allocate) : format_(format) {
  check_shape(shape);
  require(shape.size() == 2 && shape.product() > 0, Fault::kShape,
          "pack: a weight must be a matrix that is not empty, but its shape is ", shape);
  require(shape[0] < INT32_MAX && shape[1] < 1 << 24, Fault::kMemory, "pack: a weight of shape ", shape,
          " is too large");
  outputs_ = shape[0];
  inputs_ = shape[1];
  panels_ = ceil_div(outputs_, kernels().panel_width);
  blocks_ = ceil_div(inputs_, block_depth(format));
  const int64_t bytes_per_output = blocks_ * block_bytes(format) + (is_quantized(format) ? 4 : 0);
  panel_bytes_ = round_up(bytes_per_output, 2) * kernels().panel_width;  // whole vectors
  memory_ = allocate(bytes());
}

void PackedWeight::check_piece(int64_t first_row, const Tensor& rows) const {
  const int64_t width = kernels().panel_width;
  require(!is_scaled(format_), Fault::kArgument, "pack: only a GGUF file gives ", format_name(format_));
  require(is_floating(rows.dtype()), Fault::kDType, "pack: a weight must hold floats, not ", rows.dtype());
  require(rows.ndim() == 2 && rows.size(1) == inputs_ && first_row >= 0 && first_row % width == 0 &&
              rows.size(0) <= outputs_ - first_row &&
              (rows.size(0) % width == 0 || first_row + rows.size(0) == outputs_),
          Fault::kShape, "pack: rows of shape ", rows.shape(), " from row ", first_row,
          " are not whole panels of ", width, " in a weight of shape ", Dims{outputs_, inputs_});
}

void PackedWeight::fill(const std::vector<Piece>& pieces) {
  const Kernels& k = kernels();
  const int64_t width = k.panel_width;
  std::vector<Tensor> sources;
  std::vector<std::pair<size_t, int64_t>> panels;  // each one's piece, and its first row there
  int64_t elements = 0;
  for (const auto& [weight, first_row, rows] : pieces) {
    weight.check_piece(first_row, rows);
    for (int64_t first = 0; first < rows.size(0); first += width) panels.emplace_back(sources.size(), first);
    sources.push_back(readable(rows));
    elements += rows.numel();
  }
  parallel_for(std::ssize(panels), static_cast<double>(elements), [&](int64_t task) {
    const auto [piece, first] = panels[task];
    const auto& [weight, first_row, rows] = pieces[piece];
    const int64_t depth = weight.blocks_ * block_depth(weight.format_);
    const Buffer scratch = Buffer::of<float>(2 * depth * width);
    auto* plain = scratch.data<float>();
    k.pack_panel(
        widen_outputs(sources[piece], first, std::min(width, rows.size(0) - first), plain + depth * width),
        depth, plain);
    std::byte* out = weight.data() + (first_row + first) / width * weight.panel_bytes_;
    k.encode_panel(plain, weight.format_, weight.blocks_, out, weight.scales_of(out));
  });
}

float* PackedWeight::scales_of(std::byte* panel) const {
  return is_quantized(format_) ? reinterpret_cast<float*>(panel + panel_bytes_) - kernels().panel_width
                               : nullptr;
}

Panel PackedWeight::panel(int64_t index) const {
  std::byte* data = memory_.get() + index * panel_bytes_;
  return {data, format_, blocks_, scales_of(data)};
}

PackedWeight PackedWeight::with_compute(Compute compute) const {
  PackedWeight copy = *this;
  copy.compute_ = compute;
  return copy;
}

PackedWeight PackedWeight::with_screen(std::shared_ptr<const Screen> screen) const {
  PackedWeight copy = *this;
  copy.screen_ = std::move(screen);
  return copy;
}

Tensor PackedWeight::gather(std::span<const int64_t> rows) const {
  const int64_t width = kernels().panel_width;
  const int64_t depth = blocks_ * block_depth(format_);
  const auto count = static_cast<int64_t>(rows.size());
  Tensor out = Tensor::empty({count, inputs_});
  const int64_t per_task = 2 * width;  // so that rows in order decode each panel once
  parallel_for(ceil_div(count, per_task), 4.0 * static_cast<double>(out.numel()), [&](int64_t task) {
    const Buffer plain = Buffer::of<float>(depth * width);
    int64_t decoded = -1;
    for (int64_t i = task * per_task; i < std::min(count, (task + 1) * per_task); ++i) {
      if (rows[i] / width != decoded) kernels().decode_panel(panel(rows[i] / width), plain.data<float>());
      decoded = rows[i] / width;
      const float* column = plain.data<float>() + rows[i] % width;
      float* row = out.data() + i * inputs_;
      for (int64_t j = 0; j < inputs_; ++j) row[j] = column[j * width];
    }
  });
  return out;
}

Tensor PackedWeight::unpack() const {
  std::vector<int64_t> rows(outputs_);
  std::iota(rows.begin(), rows.end(), 0);
  return gather(rows);
}

void PackedWeight::transposed_panel(int64_t output, int64_t count, int64_t input, float* panel) const {
  const Kernels& k = kernels();
  const int64_t width = k.panel_width;
  const int64_t first_block = input / block_depth(format_);
  const int64_t columns = std::min(width, inputs_ - input);
  const int64_t blocks = ceil_div(columns, block_depth(format_));
  const int64_t block_size = block_bytes(format_) * width;
  alignas(64) std::array<float, int64_t{kMaxPanelWidth} * kMaxPanelWidth> square;
  const float* wanted = square.data() + input % block_depth(format_) * width;

  for (int64_t done = 0; done < count; done += width) {
    Panel part = this->panel((output + done) / width);
    part.data += first_block * block_size;
    part.blocks = blocks;
    // The pieces lie a panel apart, too far for the hardware to foresee.
    if (done + 2 * width < count) {
      for (int64_t i = 0; i < blocks * block_size; i += 64)
        __builtin_prefetch(part.data + 2 * panel_bytes_ + i);
    }
    k.decode_panel(part, square.data());
    const int64_t rows = std::min(width, count - done);
    const int64_t padded = done + width < count ? rows : round_up(count, kBlockSteps) - done;
    k.pack_panel({wanted, rows, columns, 1, width}, padded, panel + done * width);
  }
}

}  // namespace budwood
