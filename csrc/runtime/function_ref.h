#pragma once

#include <type_traits>
#include <utility>

namespace budwood {

template <class Signature>
class FunctionRef;

// A callable borrowed for the length of a call: two pointers, no allocation.
template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  FunctionRef() = default;

  template <class Callable>
    requires(!std::is_same_v<Callable, FunctionRef>)
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* erased, Args... args) -> Result {
          return (*static_cast<const Callable*>(erased))(std::forward<Args>(args)...);
        }) {}

  Result operator()(Args... args) const { return call_(callable_, std::forward<Args>(args)...); }

 private:
  const void* callable_ = nullptr;
  Result (*call_)(const void*, Args...) = nullptr;
};

}  // namespace budwood
