// A task transposes a strip of planes, so that the loops over a window work on whole vectors of planes.
#include "ops/layers/pooling.h"

#include <algorithm>
#include <limits>

#include "ops/tensor/checks.h"
#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

constexpr int64_t kStripPlanes = 32;

struct Pooling {
  Dims shape;
  Windows rows;
  Windows columns;

  Pooling(const Tensor& x, const Windows& rows, const Windows& columns)
      : shape(x.shape()), rows(rows), columns(columns) {
    require(x.ndim() >= 2 && pixels() <= std::numeric_limits<int32_t>::max(), Fault::kShape, "pool: shape ",
            shape, " does not end in a plane of under 2^31 pixels");
    for (const auto& [windows, size] : {std::pair(&rows, x.size(-2)), std::pair(&columns, x.size(-1))}) {
      for (const auto& [start, stop, step] : *windows) {
        require(0 <= start && start < stop && stop <= size && 1 <= step && step <= size, Fault::kRange,
                "pool: the window ", start, ":", stop, ":", step, " does not fit a size of ", size);
      }
    }
  }

  int64_t planes() const { return shape.first(shape.size() - 2).product(); }
  int64_t pixels() const { return shape.from(shape.size() - 2).product(); }
  int64_t outputs() const { return std::ssize(rows) * std::ssize(columns); }
  Dims output_shape() const {
    return shape.first(shape.size() - 2) + Dims{std::ssize(rows), std::ssize(columns)};
  }

  // Calls body(first plane, planes) in parallel.
  template <class Body>
  void for_each_strip(const Body& body) const {
    parallel_for(ceil_div(planes(), kStripPlanes), 0.5 * static_cast<double>(shape.product()),
                 [&](int64_t strip) {
                   body(strip * kStripPlanes, std::min(kStripPlanes, planes() - strip * kStripPlanes));
                 });
  }

  // Calls body(output, pixel, whether it is the window's first) through all the windows.
  template <class Body>
  void for_each_pixel(const Body& body) const {
    int64_t output = 0;
    for (const auto& [top, bottom, down] : rows) {
      for (const auto& [left, right, across] : columns) {
        for (int64_t y = top; y < bottom; y += down) {
          for (int64_t x = left; x < right; x += across)
            body(output, y * shape.back() + x, y == top && x == left);
        }
        ++output;
      }
    }
  }
};

// [area, planes], from consecutive planes of x.
Buffer strip_of(const Tensor& x, int64_t first, int64_t planes, int64_t area) {
  Buffer strip = Buffer::of<float>(planes * area);
  kernels().transpose(x.data() + first * area, planes, area, strip.data<float>());
  return strip;
}

// Sums pixels into their windows or, in reverse, windows into their pixels.
Tensor sum_windows(const Pooling& p, const Tensor& x, bool reverse) {
  const Kernels& k = kernels();
  const int64_t area = reverse ? p.pixels() : p.outputs();
  Tensor y = Tensor::empty(reverse ? p.shape : p.output_shape());
  p.for_each_strip([&](int64_t first, int64_t planes) {
    const Buffer in = strip_of(x, first, planes, reverse ? p.outputs() : p.pixels());
    const Buffer sums = Buffer::of<float>(planes * area);
    std::fill_n(sums.data<float>(), planes * area, 0.0F);
    p.for_each_pixel([&](int64_t output, int64_t pixel, bool) {
      k.add_scaled(in.data<float>() + (reverse ? output : pixel) * planes, 1, planes,
                   sums.data<float>() + (reverse ? pixel : output) * planes);
    });
    k.transpose(sums.data<float>(), area, planes, y.data() + first * area);
  });
  return y;
}

Tensor max_pool_backward(const Pooling& p, const Tensor& winners, const Tensor& dy) {
  Tensor dx = Tensor::empty(p.shape);
  const int64_t pixels = p.pixels();
  const int64_t outputs = p.outputs();
  parallel_ranges(p.planes(), 0.5 * static_cast<double>(pixels), [&](int64_t begin, int64_t end) {
    const auto* index = winners.data<int32_t>();
    const float* grad = dy.data();
    for (int64_t plane = begin; plane < end; ++plane) {
      float* sums = dx.data() + plane * pixels;
      std::fill_n(sums, pixels, 0.0F);
      for (int64_t i = plane * outputs; i < (plane + 1) * outputs; ++i) sums[index[i]] += grad[i];
    }
  });
  return dx;
}

}  // namespace

// Saves the indices alone.
Tensors max_pool(const Tensor& x, const Windows& rows, const Windows& columns) {
  const Kernels& k = kernels();
  const Pooling p(x, rows, columns);
  const Tensor input = float_input("max_pool", x);
  const Tensor wide = Tensor::empty(p.output_shape());
  const Tensor winners = Tensor::empty(p.output_shape(), DType::kInt32);
  p.for_each_strip([&](int64_t first, int64_t planes) {
    const Buffer in = strip_of(input, first, planes, p.pixels());
    const Buffer best = Buffer::of<float>(planes * p.outputs());
    const Buffer where = Buffer::of<int32_t>(planes * p.outputs());
    p.for_each_pixel([&](int64_t output, int64_t pixel, bool starts) {
      k.keep_greater(in.data<float>() + pixel * planes, static_cast<int32_t>(pixel), starts, planes,
                     best.data<float>() + output * planes, where.data<float>() + output * planes);
    });
    k.transpose(best.data<float>(), p.outputs(), planes, wide.data() + first * p.outputs());
    k.transpose(where.data<float>(), p.outputs(), planes, winners.data() + first * p.outputs());
  });
  const Tensor y = dense(wide, x.dtype());
  if (is_tracked(x)) {
    record("max_pool", {y}, {x}, [p, saved = SavedTensor(winners)](Gradients& g) {
      g.of_inputs[0] = max_pool_backward(p, saved.get(), dense(g.incoming()));
    });
  }
  return {y, winners};
}

Tensor sum_pool(const Tensor& x, const Windows& rows, const Windows& columns) {
  const Pooling p(x, rows, columns);
  Tensor y = sum_windows(p, float_input("avg_pool", x), false);
  if (is_tracked(x)) {
    record("sum_pool", {y}, {x},
           [p](Gradients& g) { g.of_inputs[0] = sum_windows(p, dense(g.incoming()), true); });
  }
  return y;
}

}  // namespace budwood
