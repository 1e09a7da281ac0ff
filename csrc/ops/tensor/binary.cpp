#include <cmath>
#include <functional>
#include <utility>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "ops/tensor/elementwise.h"
#include "ops/tensor/reduce.h"

namespace budwood {
namespace {

const char* name_of(Binary op) { return kBinaryNames.at(static_cast<size_t>(op)); }

int category(DType dtype) { return is_floating(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

// An operand's type, and its priority in type promotion: a number ranks below a tensor, and a tensor of no
// axes below one with some.
std::pair<DType, int> type_and_priority(const Operand& operand) {
  if (const auto* x = std::get_if<Tensor>(&operand)) return {x->dtype(), x->ndim() > 0 ? 2 : 1};
  constexpr std::array kNumberTypes = {DType::kBool, DType::kInt64, DType::kFloat32};
  return {kNumberTypes.at(std::get<Number>(operand).index()), 0};
}

DType result_type(const Operand& a, const Operand& b) {
  const auto [a_type, a_priority] = type_and_priority(a);
  const auto [b_type, b_priority] = type_and_priority(b);
  if (a_priority == b_priority || category(a_type) != category(b_type)) return promote(a_type, b_type);
  return a_priority > b_priority ? a_type : b_type;
}

// The operand as an input of the tape: undefined for a number.
Tensor tensor_of(const Operand& operand) {
  return std::holds_alternative<Tensor>(operand) ? std::get<Tensor>(operand) : Tensor();
}

Tensor values_of(const Operand& operand, DType dtype) {
  const auto* x = std::get_if<Tensor>(&operand);
  if (x == nullptr) return full({}, std::get<Number>(operand), dtype);
  return x->dtype() == dtype ? *x : copy_as(*x, dtype);
}

template <class T>
void compare(Binary op, const Tensor& out, const Tensor& a, const Tensor& b) {
  if (op == Binary::kEq) map_pairs<uint8_t, T>(out, a, b, std::equal_to());
  if (op == Binary::kNe) map_pairs<uint8_t, T>(out, a, b, std::not_equal_to());
  if (op == Binary::kLt) map_pairs<uint8_t, T>(out, a, b, std::less());
  if (op == Binary::kLe) map_pairs<uint8_t, T>(out, a, b, std::less_equal());
  if (op == Binary::kGt) map_pairs<uint8_t, T>(out, b, a, std::less());
  if (op == Binary::kGe) map_pairs<uint8_t, T>(out, b, a, std::less_equal());
}

// Python's: the sign is the divisor's.
float float_remainder(float a, float b) {
  const float r = std::fmod(a, b);
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

float float_floor_divide(float a, float b) {
  if (b == 0) return a / b;
  const float r = std::fmod(a, b);
  return std::nearbyint((a - r) / b) - (r != 0 && (r < 0) != (b < 0) ? 1.0F : 0.0F);
}

void compute_floats(Binary op, const Tensor& out, const Tensor& x, const Tensor& y) {
  const auto map = [&](auto function) { map_pairs<float, float>(out, x, y, function); };
  // clang-format off
  switch (op) {
    case Binary::kAdd: return map(std::plus());
    case Binary::kSub: return map(std::minus());
    case Binary::kMul: return map(std::multiplies());
    case Binary::kDiv: return map(std::divides());
    case Binary::kFloorDivide: return map([](float a, float b) { return float_floor_divide(a, b); });
    case Binary::kRemainder: return map([](float a, float b) { return float_remainder(a, b); });
    case Binary::kPow: return map([](float a, float b) { return b == 2 ? a * a : std::pow(a, b); });
    case Binary::kMaximum: return map([](float a, float b) { return a > b || a != a ? a : b; });
    case Binary::kMinimum: return map([](float a, float b) { return a < b || a != a ? a : b; });
    default: fail(Fault::kDType, name_of(op), " needs integers or bools, not floats");
  }
  // clang-format on
}

// Overflow wraps, as it does in PyTorch.
int64_t compute_integer(Binary op, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const auto inexact = [&] {
    require(b != 0, Fault::kArgument, name_of(op), ": integer division by zero");
    return b != -1 && a % b != 0 && (a < 0) != (b < 0);
  };
  const auto power = [&] {
    require(b >= 0, Fault::kArgument, "pow: an integer cannot be raised to a negative integer power");
    uint64_t result = 1;
    for (uint64_t base = x, bits = y; bits != 0; bits >>= 1, base *= base)
      result *= (bits & 1) != 0 ? base : 1;
    return result;
  };
  // clang-format off
  switch (op) {
    case Binary::kAdd: return static_cast<int64_t>(x + y);
    case Binary::kSub: return static_cast<int64_t>(x - y);
    case Binary::kMul: return static_cast<int64_t>(x * y);
    case Binary::kFloorDivide: return inexact() ? a / b - 1 : b == -1 ? static_cast<int64_t>(-x) : a / b;
    case Binary::kRemainder: return inexact() ? a % b + b : b == -1 ? 0 : a % b;
    case Binary::kPow: return static_cast<int64_t>(power());
    case Binary::kMaximum: return std::max(a, b);
    case Binary::kMinimum: return std::min(a, b);
    case Binary::kAnd: return a & b;
    case Binary::kOr: return a | b;
    default: return a ^ b;
  }
  // clang-format on
}

// The derivative of op(x, y) by x (side 0) or y (side 1), for the operations that depend on both.
Tensor partial(Binary op, int side, const Tensor& x, const Tensor& y) {
  Tensor out = Tensor::empty(x.shape());
  const auto map = [&](auto function) { map_pairs<float, float>(out, x, y, function); };
  if (op == Binary::kDiv) {
    map([](float a, float b) { return -a / b / b; });
  } else if (op == Binary::kRemainder) {
    map([](float a, float b) { return -float_floor_divide(a, b); });
  } else if (op == Binary::kPow && side == 0) {
    map([](float a, float b) { return b == 2 ? 2 * a : b == 0 ? 0 : b * std::pow(a, b - 1); });
  } else if (op == Binary::kPow) {
    map([](float a, float b) { return a == 0 && b >= 0 ? 0 : std::pow(a, b) * std::log(a); });
  } else {
    const bool greater_wins = (op == Binary::kMaximum) == (side == 0);
    map([=](float a, float b) { return a == b ? 0.5F : (greater_wins ? a < b : a > b) ? 0.0F : 1.0F; });
  }
  return out;
}

Tensor gradient(Binary op, int side, const Tensor& dy, const Tensor& x, const Tensor& y) {
  if (op == Binary::kAdd || (side == 0 && (op == Binary::kSub || op == Binary::kRemainder))) return dy;
  if (op == Binary::kSub) return unary(Unary::kNeg, dy);
  if (op == Binary::kMul) return binary(Binary::kMul, dy, side == 0 ? y : x);
  if (op == Binary::kDiv && side == 0) return binary(Binary::kDiv, dy, y);
  if (op == Binary::kFloorDivide) return Tensor::zeros(dy.shape());
  return binary(Binary::kMul, dy, partial(op, side, x, y));
}

// Saves no more than the wanted gradients read, so that the rest may be freed or changed in place.
void record_binary(Binary op, const Tensor& out, const Tensors& inputs, const Tensor& x, const Tensor& y) {
  const bool saves = op != Binary::kAdd && op != Binary::kSub && op != Binary::kFloorDivide;
  const bool saves_x = saves && (inputs[1].requires_grad() || (op != Binary::kMul && op != Binary::kDiv));
  const bool saves_y = saves && (inputs[0].requires_grad() || op != Binary::kMul);
  const std::array shapes = {inputs[0] ? inputs[0].shape() : Dims(), inputs[1] ? inputs[1].shape() : Dims()};
  record(name_of(op), {out}, inputs,
         [=, a = SavedTensor(saves_x ? x : Tensor()), b = SavedTensor(saves_y ? y : Tensor())](Gradients& g) {
           for (int side = 0; side < 2; ++side) {
             if (!g.wanted[side]) continue;
             g.of_inputs[side] = sum_to(gradient(op, side, g.incoming(), a.get(), b.get()), shapes[side]);
           }
         });
}

template <class T>
void select_run(const Run run) {
  const auto loop = [&](int64_t mask_step, int64_t true_step, int64_t false_step) {
    for (int64_t i = 0; i < run.count; ++i) {
      // By bits, since a branch on a mask cannot be predicted.
      const auto keep = static_cast<T>(-static_cast<T>(run.data<uint8_t>(1)[i * mask_step] != 0));
      run.data<T>(0)[i] = (run.data<T>(2)[i * true_step] & keep) | (run.data<T>(3)[i * false_step] & ~keep);
    }
  };
  const auto [out_step, mask_step, true_step, false_step] = run.steps;
  if (mask_step == 1 && true_step == 1 && false_step == 1) return loop(1, 1, 1);
  if (mask_step == 1 && true_step == 0 && false_step == 1) return loop(1, 0, 1);
  loop(mask_step, true_step, false_step);
}

}  // namespace

DType promote(DType a, DType b) {
  if (a > b) std::swap(a, b);
  if (a == b || category(a) != category(b)) return b;
  if (is_floating(b)) return std::max(b, DType::kFloat32);
  // Integers alternate unsigned, signed. Mixing the two needs a signed type wider than the unsigned one.
  const auto is_signed = [](DType dtype) { return static_cast<int>(dtype) % 2 == 0; };
  if (is_signed(a) == is_signed(b) || (is_signed(b) && size_of(b) > size_of(a))) return b;
  return std::min(static_cast<DType>(static_cast<int>(b) + (is_signed(b) ? 2 : 3)), DType::kInt64);
}

Tensor binary(Binary op, const Operand& a, const Operand& b) {
  const char* name = name_of(op);
  DType dtype = result_type(a, b);
  if (op == Binary::kDiv && !is_floating(dtype)) dtype = DType::kFloat32;
  const bool compares = op >= Binary::kEq;
  if (!compares || (op > Binary::kNe && !is_floating(dtype))) check_arithmetic(name, dtype);
  require(op != Binary::kSub || dtype != DType::kBool, Fault::kDType, "sub: use ^ or ~ on bool tensors");

  const DType wide = !is_floating(dtype) ? DType::kInt64 : std::max(dtype, DType::kFloat32);
  const auto load = [&](const Operand& operand) {
    // A comparison rounds a number to the tensor's type first, so that x == 0.1 holds for a 16-bit 0.1.
    return values_of(compares && is_floating(dtype) ? values_of(operand, dtype) : operand, wide);
  };
  Tensor x = load(a);
  Tensor y = load(b);
  const Dims shape = broadcast_shapes(name, x.shape(), y.shape());
  if (x.shape() != shape) x = broadcast_to(name, x, shape);
  if (y.shape() != shape) y = broadcast_to(name, y, shape);

  Tensor out = Tensor::empty(shape, compares ? DType::kBool : wide);
  if (compares) {
    if (wide == DType::kFloat32) compare<float>(op, out, x, y);
    if (wide == DType::kFloat64) compare<double>(op, out, x, y);
    if (wide == DType::kInt64) compare<int64_t>(op, out, x, y);
    return out;
  }
  if (wide == DType::kFloat32) {
    compute_floats(op, out, x, y);
  } else {
    map_pairs<int64_t, int64_t>(out, x, y, [op](int64_t i, int64_t j) { return compute_integer(op, i, j); });
  }
  out = dense(out, dtype);
  if (any_tracked(tensor_of(a), tensor_of(b))) record_binary(op, out, {tensor_of(a), tensor_of(b)}, x, y);
  return out;
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  require(condition.dtype() == DType::kBool, Fault::kDType, "where needs a bool condition, not ",
          condition.dtype());
  const DType dtype = result_type(a, b);
  const Tensor x = values_of(a, dtype);
  const Tensor y = values_of(b, dtype);
  const Dims shape =
      broadcast_shapes("where", condition.shape(), broadcast_shapes("where", x.shape(), y.shape()));
  const Tensor mask = broadcast_to("where", condition, shape);
  const Tensor if_true = broadcast_to("where", x, shape);
  const Tensor if_false = broadcast_to("where", y, shape);
  Tensor out = Tensor::empty(shape, dtype);
  visit_width(dtype, [&]<class T>(T) {
    for_each_run({&out, &mask, &if_true, &if_false}, 1, [](const Run& run) { select_run<T>(run); });
  });
  if (any_tracked(tensor_of(a), tensor_of(b))) {
    record("where", {out}, {tensor_of(a), tensor_of(b)},
           [saved = SavedTensor(mask), a_shape = x.shape(), b_shape = y.shape()](Gradients& g) {
             if (g.wanted[0]) g.of_inputs[0] = sum_to(where(saved.get(), g.incoming(), Number(0.0)), a_shape);
             if (g.wanted[1]) g.of_inputs[1] = sum_to(where(saved.get(), Number(0.0), g.incoming()), b_shape);
           });
  }
  return out;
}

}  // namespace budwood
