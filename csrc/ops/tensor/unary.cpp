#include <cmath>
#include <numbers>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "ops/tensor/elementwise.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

const char* name_of(Unary op) { return kUnaryNames.at(static_cast<size_t>(op)); }

Activation activation_of(Unary op) {
  return static_cast<Activation>(static_cast<int>(op) - static_cast<int>(Unary::kExp));
}

template <class T>
T sign_of(T x) {
  return static_cast<T>((x > 0) - (x < 0));
}

// Calls visit(value, slope) with the function and its derivative, for the operations that have no kernel.
template <class Visit>
void visit_function(Unary op, const Visit& visit) {
  const auto flat = [](float) { return 0.0F; };
  // clang-format off
  switch (op) {
    case Unary::kNeg: return visit([](float x) { return -x; }, [](float) { return -1.0F; });
    case Unary::kAbs: return visit([](float x) { return std::abs(x); }, [](float x) { return sign_of(x); });
    case Unary::kSign: return visit([](float x) { return sign_of(x); }, flat);
    case Unary::kFloor: return visit([](float x) { return std::floor(x); }, flat);
    case Unary::kCeil: return visit([](float x) { return std::ceil(x); }, flat);
    case Unary::kRound: return visit([](float x) { return std::nearbyint(x); }, flat);
    case Unary::kTrunc: return visit([](float x) { return std::trunc(x); }, flat);
    case Unary::kExpm1: return visit([](float x) { return std::expm1(x); }, [](float x) { return std::exp(x); });
    case Unary::kLog: return visit([](float x) { return std::log(x); }, [](float x) { return 1 / x; });
    case Unary::kLog1p: return visit([](float x) { return std::log1p(x); }, [](float x) { return 1 / (1 + x); });
    case Unary::kSin: return visit([](float x) { return std::sin(x); }, [](float x) { return std::cos(x); });
    case Unary::kCos: return visit([](float x) { return std::cos(x); }, [](float x) { return -std::sin(x); });
    case Unary::kSqrt:
      return visit([](float x) { return std::sqrt(x); }, [](float x) { return 0.5F / std::sqrt(x); });
    case Unary::kRsqrt:
      return visit([](float x) { return 1 / std::sqrt(x); }, [](float x) { return -0.5F / (x * std::sqrt(x)); });
    case Unary::kErf:
      return visit([](float x) { return std::erf(x); },
                   [](float x) { return 2 * std::numbers::inv_sqrtpi_v<float> * std::exp(-x * x); });
    case Unary::kSoftplus:
      return visit([](float x) { return x > 20 ? x : std::log1p(std::exp(x)); },
                   [](float x) { return 1 / (1 + std::exp(-x)); });
    default: fail(Fault::kArgument, name_of(op), " has a kernel");
  }
  // clang-format on
}

Tensor unary_of_integers(Unary op, const Tensor& x) {
  const Tensor y = copy_as(x, DType::kInt64);
  map_pairs<int64_t, int64_t>(y, y, y, [op](int64_t v, int64_t) {
    const auto negated = static_cast<int64_t>(-static_cast<uint64_t>(v));  // wraps at the lowest value
    if (op == Unary::kNeg || (op == Unary::kAbs && v < 0)) return negated;
    return op == Unary::kSign ? sign_of(v) : op == Unary::kRelu ? std::max<int64_t>(v, 0) : v;
  });
  return dense(y, x.dtype());
}

// y = f(x) * up, where `up` may be undefined. Saves both inputs.
Tensor activate(Unary op, const Tensor& x, const Tensor& up, DType dtype) {
  const Tensor input = dense(x);
  const Tensor factor = dense(up);
  const auto at = [](const Tensor& t, int64_t i) { return t ? t.data() + i : nullptr; };
  const Tensor wide = Tensor::empty(x.shape());
  parallel_ranges(wide.numel(), 0.4, [&](int64_t begin, int64_t end) {
    kernels().activate(activation_of(op), at(input, begin), at(factor, begin), end - begin, at(wide, begin));
  });
  Tensor y = dense(wide, dtype);
  if (any_tracked(x, up)) {
    record(name_of(op), {y}, {x, up},
           [=, saved = SavedTensor(input), saved_up = SavedTensor(factor)](Gradients& g) {
             const Tensor& in = saved.get();
             const Tensor& in_up = saved_up.get();
             const Tensor dy = dense(g.incoming());
             const Tensor dx = Tensor::empty(in.shape());
             const Tensor dup = in_up ? Tensor::empty(in.shape()) : Tensor();
             parallel_ranges(in.numel(), 0.6, [&](int64_t begin, int64_t end) {
               kernels().activate_backward(activation_of(op), at(in, begin), at(in_up, begin), at(dy, begin),
                                           end - begin, at(dx, begin), at(dup, begin));
             });
             g.of_inputs = {dx, dup};
           });
  }
  return y;
}

}  // namespace

Tensor unary(Unary op, const Tensor& x) {
  check_arithmetic(name_of(op), x.dtype());
  require(op != Unary::kNeg || x.dtype() != DType::kBool, Fault::kDType,
          "neg: use ~ to invert a bool tensor");
  if (!is_floating(x.dtype()) && (op <= Unary::kTrunc || op == Unary::kRelu)) return unary_of_integers(op, x);
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : DType::kFloat32;
  if (op >= Unary::kExp) return activate(op, x, {}, dtype);

  const Tensor input = as_f32(x);
  const Tensor wide = Tensor::empty(x.shape());
  visit_function(op, [&](auto value, auto) {
    map_pairs<float, float>(wide, input, input, [value](float v, float) { return value(v); });
  });
  Tensor y = dense(wide, dtype);
  if (is_tracked(x)) {
    const bool constant_slope = op <= Unary::kTrunc && op != Unary::kAbs;
    record(name_of(op), {y}, {x},
           [op, saved = constant_slope ? SavedTensor() : SavedTensor(input)](Gradients& g) {
             const Tensor& dy = g.incoming();
             const Tensor& dx = g.of_inputs[0] = Tensor::empty(dy.shape());
             visit_function(op, [&](auto, auto slope) {
               map_pairs<float, float>(dx, dy, saved.get() ? saved.get() : dy,
                                       [slope](float grad, float v) { return grad * slope(v); });
             });
           });
  }
  return y;
}

Tensor gated(Unary activation, const Tensor& gate, const Tensor& up) {
  require(activation >= Unary::kExp, Fault::kArgument, "gated: ", name_of(activation),
          " is not an activation");
  require(gate.shape() == up.shape(), Fault::kShape, "gated: shapes ", gate.shape(), " and ", up.shape(),
          " differ");
  check_arithmetic("gated", gate.dtype());
  check_arithmetic("gated", up.dtype());
  Tensor y = activate(activation, gate, up, DType::kFloat32);
  if (y.requires_grad()) {
    y.history().producer->recompute = [activation, a = SavedTensor(gate), b = SavedTensor(up)] {
      return gated(activation, a.get(), b.get());
    };
  }
  return y;
}

}  // namespace budwood
