// The quantised types of GGUF files.
#pragma once

#include <string_view>

#include "tensor/packed_weight.h"

namespace budwood {

// A weight from uint8 [outputs, the bytes of a row] of a type such as "Q4_K". A scaled format must have room
// for the type's codes, and keeps them. So does int4 where it can; otherwise the values are rounded again.
PackedWeight from_ggml(const Tensor& rows, std::string_view type, Format format);

}  // namespace budwood
