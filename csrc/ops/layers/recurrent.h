// The loop over time of an RNN, GRU or LSTM layer.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "autograd/tape.h"

namespace budwood {

inline constexpr std::array kCellNames = {"tanh", "relu", "gru", "lstm"};

// `x` [rows, gates * size] is the projected input in PyTorch's packed layout: step t has a row for each of
// the first batch_sizes[t] sequences. `hidden` and the LSTM's `memory` are [batch, size], and `weight` and
// `bias` project the hidden state. Returns the outputs [rows, size], the last hidden state, and the last
// memory.
Tensors recur(Cell cell, const Tensor& x, const std::vector<int64_t>& batch_sizes, const Tensor& hidden,
              const std::optional<Tensor>& memory, const Tensor& weight, const std::optional<Tensor>& bias,
              bool reverse);

}  // namespace budwood
