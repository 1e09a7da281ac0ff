// A tensor is a counted handle to a strided view of a storage, with its place on the tape.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "kernels/kernels.h"
#include "runtime/buffer_pool.h"
#include "runtime/dtype.h"
#include "tensor/dims.h"

namespace budwood {

struct Node;
struct History;

struct Storage {
  Buffer buffer;                     // memory from the pool,
  std::shared_ptr<void> owner;       // or whatever keeps foreign memory alive
  std::atomic<int64_t> version = 0;  // changes in place
  int64_t rewrites = 0;              // those of them that the tape recorded
};

class Tensor {
 public:
  Tensor() = default;  // undefined: stands for a missing gradient or bias

  static Tensor empty(const Dims& shape, DType dtype = DType::kFloat32);
  static Tensor zeros(const Dims& shape, DType dtype = DType::kFloat32);
  static Tensor borrow(void* data, const Dims& shape, const Dims& strides, DType dtype,
                       std::shared_ptr<void> owner);

  // Another view of the same storage, `offset` elements on, with no history.
  Tensor restrided(const Dims& shape, const Dims& strides, int64_t offset = 0) const;
  Tensor detached() const { return restrided(shape(), strides()); }
  Tensor reinterpreted(DType dtype) const;

  // A new contiguous result under its final shape. Unlike a detached view, it notices changes in place.
  Tensor with_shape(const Dims& shape) const;

  // Makes every handle to this tensor see `source`'s memory.
  void rebind(const Tensor& source) const;

  explicit operator bool() const { return impl_ != nullptr; }
  const Dims& shape() const;
  const Dims& strides() const;  // in elements; never negative
  DType dtype() const;
  Storage& storage() const;
  History& history() const;
  template <class T = float>
  T* data() const;

  int ndim() const { return shape().size(); }
  int64_t size(int axis) const { return shape()[axis < 0 ? axis + ndim() : axis]; }
  int64_t numel() const { return shape().product(); }
  bool requires_grad() const;
  bool is_contiguous() const;

  // True if no other handle, view or library can see this memory, so that it may be overwritten.
  bool is_exclusive() const;

  // Tensors are numbered in order of creation.
  uint64_t serial() const;

 private:
  struct Impl;
  Tensor(std::shared_ptr<Storage> storage, void* data, const Dims& shape, const Dims& strides, DType dtype);

  std::shared_ptr<Impl> impl_;
};

struct History {
  std::shared_ptr<Node> producer;  // null for a leaf
  int output = 0;
  bool requires_grad = false;
  bool views_leaf = false;  // a view of a leaf that requires a gradient
  // The storage's rewrites that this history accounts for. A detached view opts out, and has no value.
  std::optional<int64_t> rewrites;
  Tensor grad;
};

struct Tensor::Impl {
  std::shared_ptr<Storage> storage;
  void* data;
  Dims shape;
  Dims strides;
  DType dtype;
  uint64_t serial;
  History history;
};

inline const Dims& Tensor::shape() const { return impl_->shape; }
inline const Dims& Tensor::strides() const { return impl_->strides; }
inline DType Tensor::dtype() const { return impl_->dtype; }
inline Storage& Tensor::storage() const { return *impl_->storage; }
inline History& Tensor::history() const { return impl_->history; }
inline bool Tensor::requires_grad() const { return impl_ != nullptr && impl_->history.requires_grad; }
inline uint64_t Tensor::serial() const { return impl_->serial; }

template <class T>
T* Tensor::data() const {
  return impl_ != nullptr ? static_cast<T*>(impl_->data) : nullptr;
}

// The serial number that the next tensor will get, or a lower one.
uint64_t next_serial();

Dims contiguous_strides(const Dims& shape);

// Fails unless every size is zero or more and the bytes can be counted.
void check_shape(const Dims& shape);

// Counts a negative axis from the end, and fails in the name of `operation` if it is out of range.
int checked_axis(const char* operation, int64_t axis, const Dims& shape);

inline MatrixView transposed(const MatrixView& m) {
  return {m.data, m.columns, m.rows, m.column_stride, m.row_stride};
}

inline MatrixView row_range(const MatrixView& m, int64_t first, int64_t count) {
  return {m.data + first * m.row_stride, count, m.columns, m.row_stride, m.column_stride};
}

inline MatrixView column_range(const MatrixView& m, int64_t first, int64_t count) {
  return transposed(row_range(transposed(m), first, count));
}

// The last two axes of an f32 tensor.
inline MatrixView matrix_of(const Tensor& x) {
  return {x.data(), x.size(-2), x.size(-1), x.strides()[x.ndim() - 2], x.strides().back()};
}

// A contiguous f32 tensor, as rows as long as its last axis.
inline MatrixView rows_of(const Tensor& x) {
  return {x.data(), x.shape().first(x.ndim() - 1).product(), x.size(-1), x.size(-1), 1};
}

}  // namespace budwood
