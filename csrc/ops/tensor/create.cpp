#include "ops/tensor/create.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/arithmetic.h"
#include "runtime/thread_pool.h"
#include "tensor/strided.h"

namespace budwood {
namespace {

template <class T, class FromWord>
Tensor generate(const Dims& shape, DType dtype, uint64_t key, double nanoseconds_each, FromWord from_word) {
  Tensor x = Tensor::empty(shape, dtype);
  parallel_ranges(x.numel(), nanoseconds_each, [=, out = x.data<T>()](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i] = from_word(random_word(key, i));
  });
  return x;
}

// Box and Muller's transform, on the two halves of a word.
float standard_normal(uint64_t word) {
  const float radius = std::sqrt(-2 * std::log((static_cast<float>(word >> 32) + 0.5F) * 0x1p-32F));
  return radius * std::cos(2 * std::numbers::pi_v<float> * unit_interval(word << 32));
}

}  // namespace

Tensor full(const Dims& shape, Number value, DType dtype) {
  Tensor x = Tensor::empty(shape, dtype);
  visit_dtype(dtype, [&]<class T>(T) {
    const T pattern = std::visit([](auto number) { return narrowed<T>(number); }, value);
    parallel_ranges(x.numel(), 0.1, [&](int64_t begin, int64_t end) {
      std::fill(x.data<T>() + begin, x.data<T>() + end, pattern);
    });
  });
  return x;
}

Tensor random(const Dims& shape, uint64_t key, std::string_view distribution) {
  if (distribution == "uniform") return generate<float>(shape, DType::kFloat32, key, 1, unit_interval);
  if (distribution == "normal") return generate<float>(shape, DType::kFloat32, key, 12, standard_normal);
  require(distribution == "bits", Fault::kArgument, "unknown distribution '", distribution, "'");
  return generate<int64_t>(shape, DType::kInt64, key, 1,
                           [](uint64_t word) { return static_cast<int64_t>(word >> 1); });
}

Number item(const Tensor& x) {
  require(x.numel() == 1, Fault::kShape, "item: a tensor of shape ", x.shape(), " is not a single number");
  if (x.dtype() == DType::kFloat32) return double{*x.data()};
  if (is_floating(x.dtype())) return *dense(x, DType::kFloat64).data<double>();
  const int64_t value = *dense(x, DType::kInt64).data<int64_t>();
  return x.dtype() == DType::kBool ? Number(value != 0) : Number(value);
}

}  // namespace budwood
