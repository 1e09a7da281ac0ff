// What the processor can do, and how much of it this process may use.
#pragma once

#include <cstdint>
#include <string>

namespace budwood {

bool cpu_has_avx2();  // with FMA and F16C
bool cpu_has_avx_vnni();
bool cpu_has_avx512();  // F, BW, DQ and VL
bool cpu_has_avx512_vnni();
bool cpu_has_avx512_bf16();
bool cpu_has_neon_dot();

// The number of sequential streams at which one core reads memory fastest.
int read_streams();

// The cores allowed by affinity and by cgroup quotas (v1 or v2), whose files are read under `root`.
int usable_cpus(const std::string& root = "/");

// Tells the core that this thread is spinning.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// While it lives, this thread rounds to nearest and flushes denormal results, whatever its caller chose.
class KernelFloatMode {
 public:
  KernelFloatMode();
  ~KernelFloatMode();
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

 private:
  uint64_t previous_;
};

}  // namespace budwood
