// Element-wise operations: unary.cpp and binary.cpp.
#pragma once

#include <array>
#include <cstdint>
#include <variant>

#include "ops/tensor/create.h"
#include "tensor/tensor.h"

namespace budwood {

// clang-format off
enum class Unary : uint8_t {
  kNeg, kAbs, kSign, kFloor, kCeil, kRound, kTrunc,                    // these keep integers
  kExpm1, kLog, kLog1p, kSqrt, kRsqrt, kSin, kCos, kErf, kSoftplus,
  kExp, kTanh, kSigmoid, kRelu, kSilu, kGelu, kGeluTanh,               // the kernels' activations, in order
};
inline constexpr std::array kUnaryNames = {
  "neg", "abs", "sign", "floor", "ceil", "round", "trunc",
  "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "erf", "softplus",
  "exp", "tanh", "sigmoid", "relu", "silu", "gelu", "gelu_tanh",
};

enum class Binary : uint8_t {
  kAdd, kSub, kMul, kDiv, kFloorDivide, kRemainder, kPow, kMaximum, kMinimum,
  kAnd, kOr, kXor,
  kEq, kNe, kLt, kLe, kGt, kGe,
};
inline constexpr std::array kBinaryNames = {
  "add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "maximum", "minimum",
  "bitwise_and", "bitwise_or", "bitwise_xor",
  "eq", "ne", "lt", "le", "gt", "ge",
};
// clang-format on

using Operand = std::variant<Tensor, Number>;

// The narrowest type that holds both, by PyTorch's rules.
DType promote(DType a, DType b);

Tensor unary(Unary op, const Tensor& x);
Tensor gated(Unary activation, const Tensor& gate, const Tensor& up);
Tensor binary(Binary op, const Operand& a, const Operand& b);
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);

}  // namespace budwood
