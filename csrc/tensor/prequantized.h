// Weights that arrive quantised. Their codes go into panels as they are, and never by way of floats.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "tensor/packed_weight.h"

namespace budwood {

// One output's part of a panel. In layout.h each field of a block is an array over the panel's outputs, so a
// field is found by the bytes that one output has before it.
class PanelRow {
 public:
  PanelRow(const PackedWeight& weight, int64_t row);

  // kBlockSteps codes. `zero` is in kZeroUnits, and is ignored by a format that has none.
  void put_scaled(int64_t block, const uint8_t* codes, float scale, uint8_t zero) const;
  void put_int4(int64_t block, const uint8_t* codes, uint8_t multiplier,
                uint8_t zero) const;                             // twice as many
  void put_scale(float scale) const { put(bytes_ - 4, scale); }  // of an integer format

 private:
  template <class T>
  void put(int64_t before, T value) const {
    std::memcpy(panel_ + before * width_ + lane_ * sizeof value, &value, sizeof value);
  }
  template <int kBits>
  void put_plane(int64_t before, const uint8_t* codes, int shift) const;

  Format format_;
  int64_t width_;
  int64_t lane_;
  int64_t bytes_;
  std::byte* panel_;
};

// A weight's memory as uint8, which may be saved.
Tensor panels_of(const PackedWeight& weight);

// An int8 or int4 weight from such memory. If that has this CPU's panel width, it is used where it lies.
PackedWeight from_panels(const Tensor& panels, const Dims& shape, Format format, int64_t panel_width);

}  // namespace budwood
