#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "runtime/error.h"

namespace budwood {

// A shape, its strides, or a list of axes. Held inline, so that making a tensor allocates little.
class Dims {
 public:
  static constexpr int kCapacity = 12;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}
  Dims(const int64_t* first, const int64_t* last) {
    for (; first < last; ++first) push_back(*first);
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t& operator[](int64_t i) { return values_[i]; }
  int64_t operator[](int64_t i) const { return values_[i]; }
  int64_t back() const { return values_[size_ - 1]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }

  void push_back(int64_t value) {
    require(size_ < kCapacity, Fault::kShape, "a tensor can have at most ", kCapacity, " axes");
    values_[size_++] = value;
  }

  Dims first(int count) const { return {begin(), begin() + count}; }
  Dims from(int index) const { return {begin() + index, end()}; }

  Dims with(int64_t index, int64_t value) const {
    Dims changed = *this;
    changed[index] = value;
    return changed;
  }

  Dims with_last(int64_t value) const { return with(size_ - 1, value); }

  int64_t product() const {
    int64_t product = 1;
    for (const int64_t value : *this) product *= value;
    return product;
  }

  friend Dims operator+(Dims a, const Dims& b) {
    for (const int64_t value : b) a.push_back(value);
    return a;
  }

  friend bool operator==(const Dims& a, const Dims& b) { return std::ranges::equal(a, b); }

  // As Python shows a tuple.
  friend std::ostream& operator<<(std::ostream& out, const Dims& dims) {
    out << '(';
    for (int i = 0; i < dims.size(); ++i) out << (i > 0 ? ", " : "") << dims[i];
    return out << (dims.size() == 1 ? ",)" : ")");
  }

 private:
  std::array<int64_t, kCapacity> values_{};
  int size_ = 0;
};

}  // namespace budwood
