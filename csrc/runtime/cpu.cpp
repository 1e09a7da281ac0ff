#include "runtime/cpu.h"

#include <sched.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <limits>
#include <set>
#include <thread>

namespace budwood {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kNoQuota = std::numeric_limits<int>::max();

// SMT siblings count once: they share the multipliers, and one that spins slows the other.
int cores_by_affinity([[maybe_unused]] const fs::path& root) {
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    std::set<std::string> cores;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      const std::string name = "cpu" + std::to_string(cpu);
      std::string siblings;
      std::ifstream(root / "sys/devices/system/cpu" / name / "topology/thread_siblings_list") >> siblings;
      cores.insert(siblings.empty() ? name : siblings);
    }
    return static_cast<int>(cores.size());
  }
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

// Rounded down: a thread beyond the quota would get the whole group throttled.
int64_t cpus_by_quota(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kNoQuota;
}

// A quota may sit on the process's own group or on any group above it.
int64_t cpus_by_cgroups(const fs::path& root) {
  const fs::path unified = root / "sys/fs/cgroup";
  int64_t cpus = std::min(cpus_by_quota(unified), cpus_by_quota(unified / "cpu"));
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(memberships, id, ':') && std::getline(memberships, controllers, ':') &&
         std::getline(memberships, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    fs::path group = controllers.empty() ? unified : unified / "cpu";
    for (const fs::path& part : fs::path(path).relative_path()) {
      group /= part;
      cpus = std::min(cpus, cpus_by_quota(group));
    }
  }
  return cpus;
}

#if defined(__x86_64__)
constexpr uint64_t kKernelMode = 0x9f80;  // MXCSR: flush to zero, every exception masked
uint64_t read_float_mode() { return __builtin_ia32_stmxcsr(); }
void write_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kKernelMode = 1 << 24;  // FPCR: flush to zero
uint64_t read_float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kKernelMode = 0;
uint64_t read_float_mode() { return 0; }
void write_float_mode(uint64_t) {}
#endif

}  // namespace

bool cpu_has_avx2() {
#if defined(__x86_64__)
  // Every CPU with these two has F16C, which older compilers cannot ask about.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

bool cpu_has_avx_vnni() {
#if defined(__x86_64__)
  std::array<unsigned, 4> r{};  // not every compiler's __builtin_cpu_supports knows this one
  return cpu_has_avx2() && __get_cpuid_count(7, 1, r.data(), &r[1], &r[2], &r[3]) != 0 &&
         (r[0] & 1 << 4) != 0;
#else
  return false;
#endif
}

bool cpu_has_avx512() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#else
  return false;
#endif
}

bool cpu_has_avx512_vnni() {
#if defined(__x86_64__)
  return cpu_has_avx512() && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

bool cpu_has_avx512_bf16() {
#if defined(__x86_64__)
  return cpu_has_avx512_vnni() && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool cpu_has_neon_dot() {
#if defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  return true;  // every Arm Mac has it
#else
  return false;
#endif
}

// Eight read a fifth faster than one on an Ice Lake, but a quarter slower than three on a Zen 3. CPUs that
// were never timed get the safer number.
int read_streams() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("intel")) return 8;
#endif
  return 3;
}

int usable_cpus(const std::string& root) {
  return static_cast<int>(
      std::max<int64_t>(1, std::min<int64_t>(cores_by_affinity(root), cpus_by_cgroups(root))));
}

KernelFloatMode::KernelFloatMode() : previous_(read_float_mode()) { write_float_mode(kKernelMode); }
KernelFloatMode::~KernelFloatMode() { write_float_mode(previous_); }

}  // namespace budwood
