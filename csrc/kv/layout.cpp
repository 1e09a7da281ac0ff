#include "kv/layout.h"

#include <algorithm>

#include "kernels/layout.h"
#include "runtime/arithmetic.h"
#include "runtime/error.h"

namespace budwood {
namespace {

// These keep every count of bytes far from overflow.
constexpr int64_t kMostLayersOrHeads = 1 << 16;
constexpr int64_t kMostRecurrentFloats = 1 << 30;

}  // namespace

int64_t CacheLayout::Group::first_page(int64_t position) const {
  return window > 0 ? std::max<int64_t>(0, position + 1 - window) / kPageTokens : 0;
}

CacheLayout::CacheLayout(const std::vector<LayerState>& layers, DType dtype) : dtype_(dtype) {
  require(dtype == DType::kFloat16 || dtype == DType::kFloat32 || dtype == DType::kInt8, Fault::kDType,
          "a KV cache holds float16, float32 or int8, not ", dtype);
  require(std::ssize(layers) <= kMostLayersOrHeads, Fault::kArgument, "a KV cache can have up to ",
          kMostLayersOrHeads, " layers, not ", layers.size());
  for (const LayerState& state : layers) {
    const bool has_keys = state.kv_heads != 0 || state.head_dim != 0;
    layers_.push_back(state.source != -1 ? place_reader(state)
                      : has_keys         ? place_keys(state)
                                         : place_recurrent(state));
  }
  require(page_bytes() > 0, Fault::kArgument, "a KV cache needs a layer that keeps some state");
}

Format CacheLayout::format() const {
  return dtype_ == DType::kInt8 ? Format::kBytes : dtype_ == DType::kFloat16 ? Format::kF16 : Format::kF32;
}

CacheLayout::Layer CacheLayout::place_keys(const LayerState& state) {
  require(state.kv_heads >= 1 && state.kv_heads <= kMostLayersOrHeads && state.head_dim >= 1 &&
              state.head_dim <= kMaxHeadDim,
          Fault::kArgument, "a KV cache needs from 1 to ", kMostLayersOrHeads,
          " heads and a head_dim from 1 to ", kMaxHeadDim, ", not ", state.kv_heads, " and ", state.head_dim);
  require(state.window >= 0, Fault::kArgument, "a window cannot be ", state.window);
  const int64_t window = std::min<int64_t>(state.window, INT32_MAX);  // no sequence is longer
  const int64_t group = std::ranges::find(groups_, window, &Group::window) - groups_.begin();
  if (group == std::ssize(groups_)) groups_.push_back({window, 0});
  const int64_t padded_dim = round_up(state.head_dim, kMaxPanelWidth);
  const Layer layer = {{state.kv_heads, state.head_dim, state.window},
                       group,
                       groups_[group].page_bytes,
                       padded_dim,
                       head_page_bytes(format(), padded_dim)};
  groups_[group].page_bytes += layer.kv_heads * layer.head_bytes;
  kv_bytes_ += layer.kv_heads * layer.head_bytes;
  return layer;
}

CacheLayout::Layer CacheLayout::place_reader(const LayerState& state) const {
  require(state.source >= 0 && state.source < std::ssize(layers_) && layers_[state.source].kv_heads > 0,
          Fault::kArgument, "layer ", layers_.size(), " cannot share the keys and values of layer ",
          state.source, ", which must come before it and have some");
  Layer layer = layers_[state.source];
  layer.source = state.source;
  return layer;
}

CacheLayout::Layer CacheLayout::place_recurrent(const LayerState& state) {
  const auto within = [](int64_t count) { return count >= 0 && count <= kMostRecurrentFloats; };
  require(within(state.conv_floats) && within(state.matrix_rows) && within(state.matrix_columns) &&
              within(state.matrix_rows * state.matrix_columns),
          Fault::kArgument, "each part of a recurrent state holds from 0 to ", kMostRecurrentFloats,
          " numbers, not ", state.conv_floats, " and ", state.matrix_rows, " by ", state.matrix_columns);
  const int64_t matrix_bytes = state.matrix_rows * round_up(state.matrix_columns, kMaxPanelWidth) * 4;
  Layer layer = {state};
  layer.offset = recurrent_bytes_;
  layer.conv_offset = layer.offset + matrix_bytes;
  recurrent_bytes_ = layer.conv_offset + round_up(state.conv_floats, kMaxPanelWidth) * 4;
  return layer;
}

const CacheLayout::Layer& CacheLayout::layer(const char* operation, int64_t index) const {
  require(index >= 0 && index < std::ssize(layers_), Fault::kRange, operation, ": a cache of ",
          layers_.size(), " layers has no layer ", index);
  return layers_[index];
}

int64_t CacheLayout::page_bytes() const { return kv_bytes_ > 0 ? kv_bytes_ : recurrent_bytes_; }

int64_t CacheLayout::peak_pages(int64_t length, int64_t step) const {
  require(length >= 0 && length <= INT32_MAX && step >= 1, Fault::kArgument, "a sequence cannot reach ",
          length, " tokens in steps of ", step);
  const int64_t pages = ceil_div(length, kPageTokens);
  int64_t kv_pages = 0;
  for (const auto& [window, bytes] : groups_) {
    // A window may start and end within a page.
    const int64_t held = window > 0 ? ceil_div(window + std::min(step, length), kPageTokens) + 1 : pages;
    kv_pages += static_cast<int64_t>((static_cast<__int128_t>(std::min(held, pages)) * bytes) / page_bytes());
  }
  // Each group's share was rounded down, and what a step needs is rounded up.
  if (kv_bytes_ > 0) kv_pages = std::min(pages, kv_pages + std::ssize(groups_) + 1);
  return kv_pages + 2 * ceil_div(recurrent_bytes_, page_bytes());  // a step reads one and writes another
}

}  // namespace budwood
