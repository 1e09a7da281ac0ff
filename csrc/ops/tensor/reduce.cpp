#include "ops/tensor/reduce.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "ops/tensor/elementwise.h"
#include "ops/tensor/views.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

DType wide_type(DType dtype) { return is_floating(dtype) ? DType::kFloat32 : DType::kInt64; }

// Folds the middle axis of [outer, length, inner] in `Total`, always in the same order.
template <class Total, class T, class Combine>
void fold(const T* x, const AxisSplit& split, Total identity, Combine combine, T* out) {
  constexpr int64_t kSideBySide = 32;  // independent totals, which the compiler keeps in vectors
  constexpr int64_t kWidestStrip = 512;
  // Columns have separate totals, so a strip's width is free. Memory delivers long rows much faster.
  const int64_t share = ceil_div(split.inner, split.outer > 1 ? 1 : launch_width());
  const int64_t width = std::clamp(round_up(share, kSideBySide), kSideBySide, kWidestStrip);
  const int64_t strips = ceil_div(split.inner, width);
  const double cost = 0.4 * static_cast<double>(split.length * std::min(split.inner, width)) + 10;
  parallel_ranges(split.outer * strips, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / strips * split.inner + task % strips * width;
      const T* source = x + split.line_start(first);
      std::array<Total, kWidestStrip> totals;
      std::fill_n(totals.begin(), width, identity);
      const auto absorb = [&](const T* row, int64_t count) {
        for (int64_t i = 0; i < count; ++i) totals[i] = combine(totals[i], static_cast<Total>(row[i]));
      };
      if (split.inner == 1) {
        for (int64_t i = 0; i < split.length; i += kSideBySide) {
          absorb(source + i, std::min(kSideBySide, split.length - i));
        }
        const auto used = totals.begin() + std::min(kSideBySide, split.length);
        out[first] = static_cast<T>(std::accumulate(totals.begin(), used, identity, combine));
      } else {
        const int64_t count = std::min(width, split.inner - task % strips * width);
        for (int64_t i = 0; i < split.length; ++i) absorb(source + i * split.inner, count);
        for (int64_t i = 0; i < count; ++i) out[first + i] = static_cast<T>(totals[i]);
      }
    }
  });
}

// Sums and products are taken in `Total`: double for floats, and for integers a type that wraps.
template <class T, class Total>
void fold_as(Reduction op, const T* x, const AxisSplit& split, T* out) {
  using Limits = std::numeric_limits<T>;
  const T top = Limits::has_infinity ? Limits::infinity() : Limits::max();
  const T bottom = Limits::has_infinity ? -top : Limits::lowest();
  if (op == Reduction::kSum) fold<Total>(x, split, 0, std::plus(), out);
  if (op == Reduction::kProd) fold<Total>(x, split, 1, std::multiplies(), out);
  if (op == Reduction::kMax)
    fold<T>(x, split, bottom, [](T a, T b) { return a > b || std::isnan(a) ? a : b; }, out);
  if (op == Reduction::kMin)
    fold<T>(x, split, top, [](T a, T b) { return a < b || std::isnan(a) ? a : b; }, out);
}

// The result, in the wide type, with each reduced axis kept at size 1.
Tensor reduce_values(Reduction op, const Tensor& x, const Dims& axes, const Dims& kept_shape) {
  const NoGrad no_grad;
  // Bring the reduced axes together, where the first of them is.
  Dims order;
  int start = 0;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    if (std::ranges::find(axes, axis) == axes.end()) {
      order.push_back(axis);
    } else if (axis == *std::ranges::min_element(axes)) {
      start = axis;
      order = order + axes;
    }
  }
  const Tensor input = dense(permute(x, order), wide_type(x.dtype()));
  const Dims& shape = input.shape();
  const int stop = start + axes.size();
  const AxisSplit split(
      {shape.first(start).product(), shape.first(stop).from(start).product(), shape.from(stop).product()}, 1);
  require(split.length > 0 || op <= Reduction::kProd, Fault::kShape,
          kReductionNames.at(static_cast<size_t>(op)), ": shape ", x.shape(),
          " has nothing to choose from along axes ", axes);
  Tensor out = Tensor::empty(kept_shape, input.dtype());
  is_floating(x.dtype()) ? fold_as<float, double>(op, input.data(), split, out.data())
                         : fold_as<int64_t, uint64_t>(op, input.data<int64_t>(), split, out.data<int64_t>());
  return out;
}

// The derivative of each result by each of its elements.
Tensor reduction_slope(Reduction op, const Tensor& x, const Dims& axes) {
  const auto count = [&](const Tensor& mask) { return reduce(Reduction::kSum, mask, axes, true); };
  if (op != Reduction::kProd) {
    const Tensor winners = binary(Binary::kEq, x, reduce(op, x, axes, true));
    return binary(Binary::kDiv, winners, count(winners));
  }
  // The product of the others: that of the non-zero elements, unless another one is zero.
  const Tensor is_zero = binary(Binary::kEq, x, Number(0.0));
  const Tensor nonzero = where(is_zero, Number(1.0), x);
  const Tensor others = binary(Binary::kDiv, reduce(op, nonzero, axes, true), nonzero);
  return where(binary(Binary::kGt, count(is_zero), is_zero), Number(0.0), others);
}

// Calls body(values, line, split) for each line of x along an axis, in the wide type.
template <class Body>
void for_each_line(const char* operation, const Tensor& x, int axis, double nanoseconds_each,
                   const Body& body) {
  check_arithmetic(operation, x.dtype());
  const Tensor input = dense(x, wide_type(x.dtype()));
  const AxisSplit split(x.shape(), axis);
  if (split.length == 0) return;
  parallel_ranges(split.lines(), nanoseconds_each * static_cast<double>(split.length),
                  [&](int64_t begin, int64_t end) {
                    for (int64_t line = begin; line < end; ++line) {
                      const int64_t start = split.line_start(line);
                      is_floating(x.dtype()) ? body(input.data() + start, line, split)
                                             : body(input.data<int64_t>() + start, line, split);
                    }
                  });
}

// NaN sorts last.
template <class T>
bool sorts_before(T a, T b) {
  return a < b || (!std::isnan(a) && std::isnan(b));
}

Tensor running_sums(const Tensor& x, int axis, bool backwards) {
  Tensor out = Tensor::empty(x.shape(), wide_type(x.dtype()));
  for_each_line("cumsum", x, axis, 1, [&]<class T>(const T* values, int64_t line, const AxisSplit& split) {
    std::conditional_t<std::is_integral_v<T>, uint64_t, double> total = 0;
    for (int64_t i = 0; i < split.length; ++i) {
      const int64_t at = (backwards ? split.length - 1 - i : i) * split.inner;
      total += values[at];
      out.data<T>()[split.line_start(line) + at] = static_cast<T>(total);
    }
  });
  return out;
}

}  // namespace

Tensor reduce(Reduction op, const Tensor& x, const Dims& axes, bool keepdim) {
  const char* name = kReductionNames.at(static_cast<size_t>(op));
  check_arithmetic(name, x.dtype());
  unsigned chosen = 0;
  for (const int64_t axis : axes) {
    const unsigned bit = 1U << checked_axis(name, axis, x.shape());
    require((chosen & bit) == 0, Fault::kArgument, name, ": the axes ", axes, " repeat one");
    chosen |= bit;
  }
  Dims sorted;
  Dims kept;
  Dims shape;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    const bool reduced = (chosen >> axis & 1) != 0;
    if (reduced) sorted.push_back(axis);
    kept.push_back(reduced ? 1 : x.size(axis));
    if (keepdim || !reduced) shape.push_back(kept.back());
  }
  const DType dtype = is_floating(x.dtype()) || op >= Reduction::kMax ? x.dtype() : DType::kInt64;
  Tensor y = dense(reduce_values(op, x, sorted, kept), dtype).with_shape(shape);
  if (is_tracked(x)) {
    record(name, {y}, {x},
           [=, from = x.shape(),
            saved = op == Reduction::kSum ? SavedTensor() : SavedTensor(as_f32(x))](Gradients& g) {
             const Tensor dy = reshape(g.incoming(), kept);
             g.of_inputs[0] = op == Reduction::kSum
                                  ? expand(dy, from)
                                  : binary(Binary::kMul, dy, reduction_slope(op, saved.get(), sorted));
           });
  }
  return y;
}

Tensor sum_to(const Tensor& x, const Dims& shape) {
  if (x.shape() == shape) return x;
  const int added = x.ndim() - shape.size();
  Dims axes;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    if (axis < added || shape[axis - added] != x.size(axis)) axes.push_back(axis);
  }
  return reshape(reduce(Reduction::kSum, x, axes, true), shape);
}

Tensor arg_extreme(const Tensor& x, int64_t axis, bool largest) {
  const char* name = largest ? "argmax" : "argmin";
  const int along = checked_axis(name, axis, x.shape());
  require(x.size(along) > 0, Fault::kShape, name, ": axis ", along, " of shape ", x.shape(), " is empty");
  Tensor out = Tensor::empty(x.shape().with(along, 1), DType::kInt64);
  for_each_line(name, x, along, 1, [&](const auto* values, int64_t line, const AxisSplit& split) {
    int64_t best = 0;
    for (int64_t i = 1; i < split.length; ++i) {
      const auto champion = values[best * split.inner];
      const auto value = values[i * split.inner];
      if (!std::isnan(champion) && !(largest ? value <= champion : value >= champion)) best = i;
    }
    out.data<int64_t>()[line] = best;
  });
  return out;
}

Tensor argsort(const Tensor& x, int64_t axis, bool descending) {
  Tensor out = Tensor::empty(x.shape(), DType::kInt64);
  const int along = checked_axis("sort", axis, x.shape());
  for_each_line("sort", x, along, 40, [&](const auto* values, int64_t line, const AxisSplit& split) {
    std::vector<int64_t> order(split.length);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int64_t i, int64_t j) {
      return sorts_before(values[(descending ? j : i) * split.inner],
                          values[(descending ? i : j) * split.inner]);
    });
    for (int64_t i = 0; i < split.length; ++i)
      out.data<int64_t>()[split.line_start(line) + i * split.inner] = order[i];
  });
  return out;
}

Tensor cumsum(const Tensor& x, int64_t axis) {
  const int along = checked_axis("cumsum", axis, x.shape());
  Tensor y = dense(running_sums(x, along, false), is_floating(x.dtype()) ? x.dtype() : DType::kInt64);
  if (is_tracked(x)) {
    record("cumsum", {y}, {x},
           [along](Gradients& g) { g.of_inputs[0] = running_sums(g.incoming(), along, true); });
  }
  return y;
}

}  // namespace budwood
