#include "ops/tensor/views.h"

#include <optional>
#include <utility>

#include "ops/tensor/elementwise.h"
#include "ops/tensor/reduce.h"
#include "tensor/strided.h"

namespace budwood {
namespace {

bool is_or_views_leaf(const Tensor& x) {
  return x.history().views_leaf || (x.requires_grad() && x.history().producer == nullptr);
}

Tensor view_of(const Tensor& x, const Tensor& view) {
  if (is_grad_enabled()) {
    view.history().views_leaf = is_or_views_leaf(x);
    view.history().rewrites = x.history().rewrites;
  }
  return view;
}

void pass_through(Gradients& g) { g.of_inputs[0] = g.incoming(); }

Dims resolved_shape(const Tensor& x, const Dims& wanted) {
  const auto unknown = static_cast<int>(std::ranges::find(wanted, -1) - wanted.begin());
  Dims shape = unknown < wanted.size() ? wanted.with(unknown, 1) : wanted;
  const bool valid = std::ranges::all_of(shape, [](int64_t size) { return size >= 0; });
  if (valid) check_shape(shape);
  const bool inferable = valid && unknown < wanted.size() && shape.product() > 0;
  if (inferable) shape[unknown] = x.numel() / shape.product();
  require(valid && (unknown == wanted.size() || inferable) && shape.product() == x.numel(), Fault::kShape,
          "reshape: shape ", x.shape(), " cannot become ", wanted);
  return shape;
}

// The strides under which x has this shape. There are none if an axis would span a gap in x's memory.
std::optional<Dims> strides_for(const Tensor& x, const Dims& shape) {
  Dims strides = contiguous_strides(shape);
  if (x.is_contiguous()) return strides;
  int old_axis = x.ndim() - 1;
  int64_t remaining = 1;  // elements of the current evenly spaced stretch that no new axis has taken yet
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    for (; remaining % shape[axis] != 0; --old_axis) {
      if (x.size(old_axis) == 1) continue;
      if (remaining == 1) stride = x.strides()[old_axis];
      if (x.strides()[old_axis] != stride * remaining) return std::nullopt;
      remaining *= x.size(old_axis);
    }
    strides[axis] = stride;
    stride *= shape[axis];
    remaining /= shape[axis];
  }
  return strides;
}

bool overlaps(const Tensor& a, const Tensor& b) {
  const auto extent = [](const Tensor& x) {
    int64_t last = 0;
    for (int axis = 0; axis < x.ndim(); ++axis) last += (x.size(axis) - 1) * x.strides()[axis];
    const auto begin = reinterpret_cast<intptr_t>(x.data<void>());
    return std::pair(begin, begin + (last + 1) * size_of(x.dtype()));
  };
  return extent(a).first < extent(b).second && extent(b).first < extent(a).second;
}

}  // namespace

Tensor reshape(const Tensor& x, const Dims& shape) {
  const Dims resolved = resolved_shape(x, shape);
  const std::optional<Dims> strides = strides_for(x, resolved);
  Tensor y =
      strides ? view_of(x, x.restrided(resolved, *strides)) : copy_as(x, x.dtype()).with_shape(resolved);
  if (is_tracked(x)) {
    record("reshape", {y}, {x},
           [from = x.shape()](Gradients& g) { g.of_inputs[0] = reshape(g.incoming(), from); });
  }
  return y;
}

Tensor permute(const Tensor& x, const Dims& axes) {
  require(axes.size() == x.ndim(), Fault::kShape, "permute: the order ", axes, " does not fit shape ",
          x.shape());
  Dims shape;
  Dims strides;
  Dims inverse = axes;
  unsigned seen = 0;
  for (int i = 0; i < axes.size(); ++i) {
    const int axis = checked_axis("permute", axes[i], x.shape());
    require((seen >> axis & 1) == 0, Fault::kArgument, "permute: the order ", axes, " repeats an axis");
    seen |= 1U << axis;
    shape.push_back(x.size(axis));
    strides.push_back(x.strides()[axis]);
    inverse[axis] = i;
  }
  Tensor y = view_of(x, x.restrided(shape, strides));
  if (is_tracked(x)) {
    record("permute", {y}, {x}, [inverse](Gradients& g) { g.of_inputs[0] = permute(g.incoming(), inverse); });
  }
  return y;
}

Tensor swap_axes(const Tensor& x, int a, int b) {
  Dims axes;
  for (int axis = 0; axis < x.ndim(); ++axis) axes.push_back(axis == a ? b : axis == b ? a : axis);
  return permute(x, axes);
}

Tensor expand(const Tensor& x, const Dims& shape) {
  Dims resolved = shape;
  for (int back = 1; back <= std::min(shape.size(), x.ndim()); ++back) {
    if (shape[shape.size() - back] == -1) resolved[shape.size() - back] = x.size(-back);
  }
  Tensor y = view_of(x, broadcast_to("expand", x, resolved));
  if (is_tracked(x)) {
    record("expand", {y}, {x},
           [from = x.shape()](Gradients& g) { g.of_inputs[0] = sum_to(g.incoming(), from); });
  }
  return y;
}

Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t stop, int64_t step) {
  const int along = checked_axis("slice", axis, x.shape());
  require(0 <= start && start <= stop && stop <= x.size(along) && step >= 1, Fault::kRange, "slice: ", start,
          ":", stop, ":", step, " does not fit axis ", along, " of shape ", x.shape());
  const int64_t count = start < stop ? (stop - start - 1) / step + 1 : 0;
  const int64_t stride = x.strides()[along];
  Tensor y = view_of(x, x.restrided(x.shape().with(along, count),
                                    x.strides().with(along, count > 1 ? stride * step : stride),
                                    count > 0 && x.numel() > 0 ? start * stride : 0));
  if (is_tracked(x)) {
    record("slice", {y}, {x}, [=, from = x.shape()](Gradients& g) {
      g.of_inputs[0] = Tensor::zeros(from);
      copy_into(slice(g.of_inputs[0], along, start, stop, step), g.incoming());
    });
  }
  return y;
}

Tensor cat(const Tensors& parts, int64_t axis) {
  require(!parts.empty(), Fault::kArgument, "cat needs at least one tensor");
  const Dims& first = parts[0].shape();
  const int along = checked_axis("cat", axis, first);
  std::vector<int64_t> bounds = {0};
  DType dtype = parts[0].dtype();
  bool tracked = false;
  for (const Tensor& part : parts) {
    require(part.ndim() == first.size() && part.shape().with(along, 0) == first.with(along, 0), Fault::kShape,
            "cat: shapes ", first, " and ", part.shape(), " differ beyond axis ", along);
    bounds.push_back(bounds.back() + part.size(along));
    check_shape({bounds.back()});
    dtype = promote(dtype, part.dtype());
    tracked |= is_tracked(part);
  }
  Tensor y = Tensor::empty(first.with(along, bounds.back()), dtype);
  for (size_t i = 0; i < parts.size(); ++i) copy_into(slice(y, along, bounds[i], bounds[i + 1], 1), parts[i]);
  if (tracked) {
    record("cat", {y}, parts, [along, bounds](Gradients& g) {
      for (size_t i = 0; i < g.of_inputs.size(); ++i) {
        g.of_inputs[i] = slice(g.incoming(), along, bounds[i], bounds[i + 1], 1);
      }
    });
  }
  return y;
}

Tensor clone(const Tensor& x) {
  Tensor y = copy_as(x, x.dtype());
  if (is_tracked(x)) record("clone", {y}, {x}, pass_through);
  return y;
}

Tensor cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Tensor y = copy_as(x, dtype);
  if (is_tracked(x)) record("cast", {y}, {x}, pass_through);
  return y;
}

void assign(const Tensor& target, const Tensor& value) {
  for (int axis = 0; axis < target.ndim(); ++axis) {
    require(target.size(axis) <= 1 || target.strides()[axis] != 0 || target.numel() == 0, Fault::kArgument,
            "cannot write to an expanded tensor, whose elements share memory; clone it first");
  }
  const bool tracked = any_tracked(target, value) && is_floating(target.dtype());
  require(
      !tracked || !is_or_views_leaf(target), Fault::kAutograd,
      "a leaf that requires a gradient, or a view of one, cannot be changed in place; do it under no_grad()");

  const Tensor source = overlaps(target, value) ? copy_as(value, value.dtype()) : value;
  copy_into(target, broadcast_to("assign", source, target.shape()));
  ++target.storage().version;
  if (tracked) {
    if (target.history().rewrites) ++target.storage().rewrites;  // outdates every alias but the target
    record("assign", {target}, {value}, [from = value.shape()](Gradients& g) {
      if (g.wanted[0]) g.of_inputs[0] = sum_to(g.incoming(), from);
    });
  }
}

void rebind(const Tensor& target, const Tensor& value) {
  History& history = target.history();
  require(history.producer == nullptr, Fault::kAutograd, "only a leaf's data can be replaced");
  require(!history.requires_grad || is_floating(value.dtype()), Fault::kDType,
          "a tensor that requires a gradient cannot hold ", value.dtype());
  if (target.shape() != value.shape() || target.dtype() != value.dtype()) history.grad = {};
  history.views_leaf = false;
  history.rewrites.reset();
  target.rebind(value);
}

}  // namespace budwood
