#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "kernels/kernels.h"
#include "runtime/cpu.h"
#include "runtime/error.h"

namespace budwood {

// Each is defined by table.cpp, in the builds that have it.
namespace portable {
extern const Kernels kTable;
}
namespace avx2 {
extern const Kernels kTable;
}
namespace avx_vnni {
extern const Kernels kTable;
}
namespace avx512 {
extern const Kernels kTable;
}
namespace avx512_vnni {
extern const Kernels kTable;
}
namespace avx512_bf16 {
extern const Kernels kTable;
}
namespace neon {
extern const Kernels kTable;
}
namespace neon_dot {
extern const Kernels kTable;
}

namespace {

// These have run only under emulation, so they must be asked for.
bool is_opt_in(std::string_view name) { return name == "avx_vnni" || name == "avx512_bf16"; }

const Kernels& choose_kernels() {
  const char* setting = std::getenv("BUDWOOD_ISA");
  const std::string_view wanted = setting != nullptr ? setting : "";
  const Kernels* chosen = nullptr;
  std::string names;
  for (const Kernels* const* table = available_kernels(); *table != nullptr; ++table) {
    const std::string_view name = (*table)->name;
    if (wanted.empty() ? !is_opt_in(name) : name == wanted) chosen = *table;
    names.append(names.empty() ? "" : ", ").append(name);
  }
  if (chosen == nullptr)
    fail(Fault::kArgument, "BUDWOOD_ISA is '", wanted, "', but this CPU runs only: ", names);
  return *chosen;
}

}  // namespace

const Kernels* const* available_kernels() {
  static const auto tables = [] {
    std::array<const Kernels*, 7> all = {
        &portable::kTable,
#if defined(__x86_64__)
        cpu_has_avx2() ? &avx2::kTable : nullptr,
        cpu_has_avx_vnni() ? &avx_vnni::kTable : nullptr,
        cpu_has_avx512() ? &avx512::kTable : nullptr,
        cpu_has_avx512_vnni() ? &avx512_vnni::kTable : nullptr,
        cpu_has_avx512_bf16() ? &avx512_bf16::kTable : nullptr,
#elif defined(__aarch64__)
        &neon::kTable,
        cpu_has_neon_dot() ? &neon_dot::kTable : nullptr,
#endif
    };
    std::ranges::fill(std::ranges::remove(all, nullptr), nullptr);
    return all;
  }();
  return tables.data();
}

const Kernels& kernels() {
  static const Kernels& table = choose_kernels();
  return table;
}

}  // namespace budwood
