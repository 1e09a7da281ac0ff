// Element types, and the one switch that turns a DType into a C++ type.
#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <type_traits>

#include "runtime/error.h"
#include "runtime/minifloat.h"

namespace budwood {

// Ordered bool < integers < floats, and by width within each.
enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kFloat8E8M0,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

struct DTypeInfo {
  const char* name;
  int64_t size;
};

inline constexpr std::array<DTypeInfo, 18> kDTypes = {{
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"uint16", 2},
    {"int16", 2},
    {"uint32", 4},
    {"int32", 4},
    {"uint64", 8},
    {"int64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
}};

constexpr int64_t size_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].size; }
constexpr bool is_floating(DType dtype) { return dtype >= DType::kFloat8E4M3; }
constexpr bool is_integer(DType dtype) { return dtype != DType::kBool && !is_floating(dtype); }

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << kDTypes[static_cast<size_t>(dtype)].name;
}

// A byte that is true unless zero. Files and foreign buffers may hold any byte, which `bool` may not.
struct Bool {
  uint8_t byte;
};

// An element to and from double or int64. Floats beyond an integer's range wrap, and are never undefined.
template <class Wide, class T>
Wide widened(T value) {
  if constexpr (std::is_same_v<T, Bool>) {
    return value.byte != 0;
  } else if constexpr (std::is_class_v<T>) {
    return static_cast<Wide>(value.value());
  } else {
    return static_cast<Wide>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number
  }
}

template <class T, class Wide>
T narrowed(Wide value) {
  if constexpr (std::is_same_v<T, Bool>) {
    return {value != 0};
  } else if constexpr (std::is_class_v<T>) {
    return T::from(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<T> && std::is_floating_point_v<Wide>) {
    if (value >= 0x1p63 && value < 0x1p64) return static_cast<T>(static_cast<uint64_t>(value));
    return static_cast<T>(value >= -0x1p63 && value < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN);
  } else {
    return static_cast<T>(value);
  }
}

// Calls visitor(T{}) with the type that stores `dtype`.
template <class Visitor>
decltype(auto) visit_dtype(DType dtype, const Visitor& visitor) {
  // clang-format off
  switch (dtype) {
    case DType::kBool: return visitor(Bool{});
    case DType::kUInt8: return visitor(uint8_t{});
    case DType::kInt8: return visitor(int8_t{});
    case DType::kUInt16: return visitor(uint16_t{});
    case DType::kInt16: return visitor(int16_t{});
    case DType::kUInt32: return visitor(uint32_t{});
    case DType::kInt32: return visitor(int32_t{});
    case DType::kUInt64: return visitor(uint64_t{});
    case DType::kInt64: return visitor(int64_t{});
    case DType::kFloat8E4M3: return visitor(Float8E4M3{});
    case DType::kFloat8E5M2: return visitor(Float8E5M2{});
    case DType::kFloat8E4M3Fnuz: return visitor(Float8E4M3Fnuz{});
    case DType::kFloat8E5M2Fnuz: return visitor(Float8E5M2Fnuz{});
    case DType::kFloat8E8M0: return visitor(Float8E8M0{});
    case DType::kFloat16: return visitor(Float16{});
    case DType::kBFloat16: return visitor(BFloat16{});
    case DType::kFloat32: return visitor(float{});
    case DType::kFloat64: return visitor(double{});
  }
  // clang-format on
  fail(Fault::kDType, "unknown dtype");
}

// Calls visitor(T{}) with an unsigned type as wide as `dtype`, for code that only moves elements.
template <class Visitor>
void visit_width(DType dtype, const Visitor& visitor) {
  if (size_of(dtype) == 1) visitor(uint8_t{});
  if (size_of(dtype) == 2) visitor(uint16_t{});
  if (size_of(dtype) == 4) visitor(uint32_t{});
  if (size_of(dtype) == 8) visitor(uint64_t{});
}

}  // namespace budwood
