// Walking tensors of one shape and any strides, and the copies built on that. Nothing here touches the tape.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "runtime/function_ref.h"
#include "tensor/tensor.h"

namespace budwood {

// A stretch along the innermost axis, in each of up to four tensors.
struct Run {
  static constexpr int kMaxTensors = 4;

  std::array<std::byte*, kMaxTensors> starts{};
  std::array<int64_t, kMaxTensors> steps{};  // in elements
  int64_t count = 0;

  template <class T>
  T* data(int tensor) const {
    return reinterpret_cast<T*>(starts[tensor]);
  }
};

// Covers the tensors with runs, in parallel, merging axes wherever all their strides allow.
void for_each_run(std::initializer_list<const Tensor*> tensors, double nanoseconds_each,
                  FunctionRef<void(const Run&)> body);

// out = function(a, b), with loops that the compiler can vectorise for the common strides.
template <class Out, class In, class Function>
void map_pairs(const Tensor& out, const Tensor& a, const Tensor& b, Function function) {
  for_each_run({&out, &a, &b}, 0.3, [function](const Run& run) {
    const auto loop = [&, count = run.count](int64_t out_step, int64_t a_step, int64_t b_step) {
      Out* z = run.data<Out>(0);
      const In* x = run.data<In>(1);
      const In* y = run.data<In>(2);
      for (int64_t i = 0; i < count; ++i) z[i * out_step] = function(x[i * a_step], y[i * b_step]);
    };
    if (run.steps[0] == 1 && run.steps[1] == 1 && run.steps[2] == 1) return loop(1, 1, 1);
    if (run.steps[0] == 1 && run.steps[1] == 1 && run.steps[2] == 0) return loop(1, 1, 0);
    loop(run.steps[0], run.steps[1], run.steps[2]);
  });
}

// The shape that both broadcast to; fails in the name of `operation` if there is none.
Dims broadcast_shapes(const char* operation, const Dims& a, const Dims& b);

// A view of x with this shape, or an error in the name of `operation`.
Tensor broadcast_to(const char* operation, const Tensor& x, const Dims& shape);

// Converts as it copies. The shapes must be equal, and the memory distinct.
void copy_into(const Tensor& target, const Tensor& source);

// A new contiguous tensor.
Tensor copy_as(const Tensor& x, DType dtype);

// The same values, contiguous and of this dtype: x's own memory if it already is. Undefined stays undefined.
Tensor dense(const Tensor& x, DType dtype = DType::kFloat32);

// x as f32 with any strides.
Tensor as_f32(const Tensor& x);

}  // namespace budwood
