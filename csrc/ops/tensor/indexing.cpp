#include "ops/tensor/indexing.h"

#include <cstring>

#include "autograd/tape.h"
#include "ops/tensor/checks.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

Tensor checked_index(const char* operation, const Tensor& x, int axis, const Tensor& index) {
  Tensor copy = index_input(operation, index);
  check_indices("index", indices_of(copy), x.size(axis));
  return copy;
}

void check_aligned(const char* operation, const Tensor& x, int axis, const Tensor& index) {
  bool fits = index.ndim() == x.ndim();
  for (int i = 0; fits && i < x.ndim(); ++i) fits = i == axis || index.size(i) <= x.size(i);
  require(fits, Fault::kShape, operation, ": an index of shape ", index.shape(), " does not fit shape ",
          x.shape(), " around axis ", axis);
}

// Calls visit(element of x that the index names, element of `other` beside the index). Each line along the
// axis is visited in order by one thread, so repeated indices neither race nor change order.
template <class T, class Visit>
void for_each_indexed(const Tensor& x, int axis, const Tensor& index, const Tensor& other, Visit visit) {
  const int64_t length = index.size(axis);
  if (length == 0) return;
  const Dims lines = index.shape().with(axis, 1);
  const Tensor x_lines = x.restrided(lines, x.strides());
  const Tensor index_lines = index.restrided(lines, index.strides());
  const Tensor other_lines = other.restrided(lines, other.strides());
  const std::array steps = {x.strides()[axis], index.strides()[axis], other.strides()[axis]};
  for_each_run({&x_lines, &index_lines, &other_lines}, 1.5 * static_cast<double>(length),
               [&](const Run& run) {
                 for (int64_t i = 0; i < length; ++i) {
                   for (int64_t line = 0; line < run.count; ++line) {
                     const int64_t chosen = run.data<int64_t>(1)[line * run.steps[1] + i * steps[1]];
                     visit(run.data<T>(0)[line * run.steps[0] + chosen * steps[0]],
                           run.data<T>(2)[line * run.steps[2] + i * steps[2]]);
                   }
                 }
               });
}

// Adds each row of dy into the row of a zeroed gradient that it was read from.
Tensor index_select_backward(const Dims& shape, int axis, const Tensor& index, const Tensor& dy) {
  Tensor dx = Tensor::zeros(shape);
  const AxisSplit split(shape, axis);
  const std::span<const int64_t> rows = indices_of(index);
  parallel_ranges(split.outer, 0.3 * static_cast<double>(std::ssize(rows) * (split.inner + 8)),
                  [&](int64_t begin, int64_t end) {
                    for (int64_t outer = begin; outer < end; ++outer) {
                      const float* source = dy.data() + outer * std::ssize(rows) * split.inner;
                      for (const int64_t row : rows) {
                        kernels().add_scaled(source, 1, split.inner,
                                             dx.data() + (outer * split.length + row) * split.inner);
                        source += split.inner;
                      }
                    }
                  });
  return dx;
}

}  // namespace

Tensor index_select(const Tensor& x, int64_t axis, const Tensor& index) {
  const int along = checked_axis("index_select", axis, x.shape());
  const Tensor chosen = checked_index("index_select", x, along, index);
  const Tensor source = dense(x, x.dtype());
  Tensor y = Tensor::empty(x.shape().first(along) + index.shape() + x.shape().from(along + 1), x.dtype());
  const AxisSplit split(x.shape(), along);
  const int64_t count = chosen.numel();
  const int64_t bytes = split.inner * size_of(x.dtype());
  parallel_ranges(bytes > 0 ? split.outer * count : 0, 4 + 0.05 * static_cast<double>(bytes),
                  [&](int64_t begin, int64_t end) {
                    for (int64_t i = begin; i < end; ++i) {
                      const int64_t row = i / count * split.length + chosen.data<int64_t>()[i % count];
                      std::memcpy(y.data<char>() + i * bytes, source.data<char>() + row * bytes, bytes);
                    }
                  });
  if (is_tracked(x)) {
    record("index_select", {y}, {x}, [along, chosen, shape = x.shape()](Gradients& g) {
      g.of_inputs[0] = index_select_backward(shape, along, chosen, dense(g.incoming()));
    });
  }
  return y;
}

Tensor gather(const Tensor& x, int64_t axis, const Tensor& index) {
  const int along = checked_axis("gather", axis, x.shape());
  check_aligned("gather", x, along, index);
  const Tensor chosen = checked_index("gather", x, along, index);
  Tensor y = Tensor::empty(index.shape(), x.dtype());
  visit_width(x.dtype(), [&]<class T>(T) {
    for_each_indexed<T>(x, along, chosen, y, [](const T& from, T& to) { to = from; });
  });
  if (is_tracked(x)) {
    record("gather", {y}, {x}, [along, chosen, shape = x.shape()](Gradients& g) {
      g.of_inputs[0] = scatter(Tensor::zeros(shape), along, chosen, g.incoming(), true);
    });
  }
  return y;
}

Tensor scatter(const Tensor& x, int64_t axis, const Tensor& index, const Tensor& source, bool add) {
  const int along = checked_axis("scatter", axis, x.shape());
  check_aligned("scatter", x, along, index);
  require(source.shape() == index.shape(), Fault::kShape, "scatter: a source of shape ", source.shape(),
          " does not match an index of shape ", index.shape());
  if (add) check_arithmetic("scatter_add", x.dtype());
  const Tensor chosen = checked_index("scatter", x, along, index);
  const DType working = !add ? x.dtype() : is_floating(x.dtype()) ? DType::kFloat32 : DType::kInt64;
  const Tensor out = copy_as(x, working);
  const Tensor values = dense(source, working);
  if (!add) {
    visit_width(working, [&]<class T>(T) {
      for_each_indexed<T>(out, along, chosen, values, [](T& to, const T& from) { to = from; });
    });
  } else if (working == DType::kFloat32) {
    for_each_indexed<float>(out, along, chosen, values, [](float& to, float from) { to += from; });
  } else {
    for_each_indexed<uint64_t>(out, along, chosen, values, [](uint64_t& to, uint64_t from) { to += from; });
  }
  Tensor y = dense(out, x.dtype());
  if (any_tracked(x, source)) {
    record("scatter", {y}, {x, source}, [along, chosen, add](Gradients& g) {
      const Tensor& dy = g.incoming();
      if (g.wanted[0])
        g.of_inputs[0] = add ? dy : scatter(dy, along, chosen, Tensor::zeros(chosen.shape()), false);
      if (g.wanted[1]) g.of_inputs[1] = gather(dy, along, chosen);
    });
  }
  return y;
}

}  // namespace budwood
