// What each layer of a model keeps of a sequence, and where that lies in the cache's pages.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/layout.h"
#include "runtime/dtype.h"

namespace budwood {

// A layer has keys and values, or reads those of `source`, or has a recurrent state. By default it has none.
struct LayerState {
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;  // counts the token itself; 0: none
  int64_t source = -1;
  int64_t conv_floats = 0;  // a short convolution's latest inputs
  int64_t matrix_rows = 0;  // a delta rule's matrices, one under another
  int64_t matrix_columns = 0;
};

// The layers with one window are a *group*: they share pages, which are freed together. Group 0 has no
// window, and may have no layers. One further kind of page holds the recurrent state of every layer.
class CacheLayout {
 public:
  struct Group {
    int64_t window;
    int64_t page_bytes;

    // The first page that the token at `position` reads.
    int64_t first_page(int64_t position) const;
  };

  struct Layer : LayerState {
    int64_t group = 0;
    int64_t offset = 0;  // bytes from the start of its page
    int64_t padded_dim = 0;
    int64_t head_bytes = 0;
    int64_t conv_offset = 0;  // the convolution's inputs follow the matrices
  };

  CacheLayout(const std::vector<LayerState>& layers, DType dtype);

  Format format() const;  // of keys and values
  const std::vector<Group>& groups() const { return groups_; }
  int64_t recurrent_bytes() const { return recurrent_bytes_; }

  // Fails in the name of `operation` if there is no such layer.
  const Layer& layer(const char* operation, int64_t index) const;

  // The unit in which memory is counted: a page of every group or, with no keys, the recurrent state.
  int64_t page_bytes() const;

  // The most pages that a sequence holds on its way to `length` tokens, if it takes at most `step` at a time
  // and releases its history in between.
  int64_t peak_pages(int64_t length, int64_t step) const;

 private:
  Layer place_keys(const LayerState& state);
  Layer place_reader(const LayerState& state) const;
  Layer place_recurrent(const LayerState& state);

  DType dtype_;
  std::vector<Group> groups_ = {{0, 0}};
  std::vector<Layer> layers_;
  int64_t kv_bytes_ = 0;
  int64_t recurrent_bytes_ = 0;
};

}  // namespace budwood
