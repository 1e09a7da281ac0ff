#include "tensor/strided.h"

#include <algorithm>
#include <cstring>

#include "runtime/thread_pool.h"

namespace budwood {
namespace {

// Conversions between unlike types pass through double or int64, a batch at a time, so that there is one
// loop per type and not one per pair.
constexpr int64_t kBatch = 256;

template <class Wide>
void convert_run(const Run& run, DType to, DType from) {
  std::array<Wide, kBatch> batch;
  for (int64_t start = 0; start < run.count; start += kBatch) {
    const int64_t count = std::min(kBatch, run.count - start);
    visit_dtype(from, [&]<class T>(T) {
      const T* source = run.data<T>(1) + start * run.steps[1];
      for (int64_t i = 0; i < count; ++i) batch[i] = widened<Wide>(source[i * run.steps[1]]);
    });
    visit_dtype(to, [&]<class T>(T) {
      T* target = run.data<T>(0) + start * run.steps[0];
      for (int64_t i = 0; i < count; ++i) target[i * run.steps[0]] = narrowed<T>(batch[i]);
    });
  }
}

template <class T>
void move_run(const Run run) {
  T* target = run.data<T>(0);
  const T* source = run.data<T>(1);
  if (run.steps[0] == 1 && run.steps[1] == 1) {
    std::memcpy(target, source, run.count * sizeof(T));
  } else if (run.steps[0] == 1 && run.steps[1] == 0) {
    std::fill_n(target, run.count, *source);
  } else {
    for (int64_t i = 0; i < run.count; ++i) target[i * run.steps[0]] = source[i * run.steps[1]];
  }
}

}  // namespace

void for_each_run(std::initializer_list<const Tensor*> tensors, double nanoseconds_each,
                  FunctionRef<void(const Run&)> body) {
  const Dims& shape = (*tensors.begin())->shape();
  const auto count = static_cast<int>(tensors.size());
  const auto tensor = [&](int t) -> const Tensor& { return *tensors.begin()[t]; };

  Dims sizes;  // innermost first
  std::array<Dims, Run::kMaxTensors> steps;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    bool merges = !sizes.empty();
    for (int t = 0; merges && t < count; ++t)
      merges = tensor(t).strides()[axis] == steps[t].back() * sizes.back();
    if (merges) {
      sizes[sizes.size() - 1] *= shape[axis];
    } else {
      sizes.push_back(shape[axis]);
      for (int t = 0; t < count; ++t) steps[t].push_back(tensor(t).strides()[axis]);
    }
  }
  if (sizes.empty()) sizes.push_back(1);

  Run origin;
  std::array<int64_t, Run::kMaxTensors> widths{};
  for (int t = 0; t < count; ++t) {
    origin.starts[t] = tensor(t).data<std::byte>();
    origin.steps[t] = steps[t].empty() ? 1 : steps[t][0];
    widths[t] = size_of(tensor(t).dtype());
  }
  parallel_ranges(shape.product(), nanoseconds_each, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      Run run = origin;
      run.count = std::min(end - begin, sizes[0] - begin % sizes[0]);
      for (int64_t axis = 0, rest = begin; rest > 0; rest /= sizes[axis++]) {
        for (int t = 0; t < count; ++t) run.starts[t] += rest % sizes[axis] * steps[t][axis] * widths[t];
      }
      body(run);
      begin += run.count;
    }
  });
}

Dims broadcast_shapes(const char* operation, const Dims& a, const Dims& b) {
  Dims shape = a.size() >= b.size() ? a : b;
  for (int back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const int64_t x = a[a.size() - back];
    const int64_t y = b[b.size() - back];
    require(x == y || x == 1 || y == 1, Fault::kShape, operation, ": shapes ", a, " and ", b,
            " do not broadcast");
    shape[shape.size() - back] = x == 1 ? y : x;
  }
  return shape;
}

Tensor broadcast_to(const char* operation, const Tensor& x, const Dims& shape) {
  check_shape(shape);
  const int added = shape.size() - x.ndim();
  bool fits = added >= 0;
  Dims strides;
  for (int axis = 0; fits && axis < shape.size(); ++axis) {
    const int64_t size = axis < added ? 1 : x.size(axis - added);
    fits = size == 1 || size == shape[axis];
    strides.push_back(size == 1 ? 0 : x.strides()[axis - added]);
  }
  require(fits, Fault::kShape, operation, ": shape ", x.shape(), " does not broadcast to ", shape);
  return x.restrided(shape, strides);
}

void copy_into(const Tensor& target, const Tensor& source) {
  const DType to = target.dtype();
  const DType from = source.dtype();
  const bool widens = to == DType::kFloat32 && (from == DType::kFloat16 || from == DType::kBFloat16);
  for_each_run({&target, &source}, to == from || widens ? 0.2 : 1.5, [&](const Run& run) {
    if (to == from) {
      visit_width(to, [&]<class T>(T) { move_run<T>(run); });
    } else if (widens && run.steps[0] == 1 && run.steps[1] == 1) {
      const Format format = from == DType::kFloat16 ? Format::kF16 : Format::kBF16;
      kernels().widen(format, run.starts[1], run.count, run.data<float>(0));
    } else if (is_floating(to) || is_floating(from)) {
      convert_run<double>(run, to, from);
    } else {
      convert_run<int64_t>(run, to, from);
    }
  });
}

Tensor copy_as(const Tensor& x, DType dtype) {
  Tensor copy = Tensor::empty(x.shape(), dtype);
  copy_into(copy, x);
  return copy;
}

Tensor dense(const Tensor& x, DType dtype) {
  return !x || (x.dtype() == dtype && x.is_contiguous()) ? x : copy_as(x, dtype);
}

Tensor as_f32(const Tensor& x) { return x.dtype() == DType::kFloat32 ? x : copy_as(x, DType::kFloat32); }

}  // namespace budwood
