// The core's one exception type. The bindings turn each kind into its class in budwood.errors.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace budwood {

enum class Fault : uint8_t { kArgument, kShape, kDType, kRange, kState, kAutograd, kMemory };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(fault, message.str());
}

// The message is built only on failure, so checks are free to be thorough.
template <class... Parts>
void require(bool condition, Fault fault, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(fault, parts...);
  }
}

}  // namespace budwood
