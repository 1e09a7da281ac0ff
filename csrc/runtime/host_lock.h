// The core's view of the GIL. Operations check, allocate and record with the host's lock held, which keeps
// tensors' bookkeeping free of races, and let go of it only around loops over raw memory.
#pragma once

namespace budwood {

struct HostLock {
  void* (*release)() = nullptr;  // null if this thread does not hold the lock
  void (*reacquire)(void* token) = nullptr;
};

inline HostLock host_lock;  // set once, by the bindings

// While it lives, this thread keeps the lock even through long loops, which makes them atomic.
class HostKept {
 public:
  HostKept() { ++depth; }
  ~HostKept() { --depth; }
  HostKept(const HostKept&) = delete;
  HostKept& operator=(const HostKept&) = delete;

  static inline thread_local int depth = 0;
};

class HostUnlocked {
 public:
  explicit HostUnlocked(bool worthwhile = true)
      : token_(worthwhile && HostKept::depth == 0 && host_lock.release != nullptr ? host_lock.release()
                                                                                  : nullptr) {}

  ~HostUnlocked() {
    if (token_ != nullptr) host_lock.reacquire(token_);
  }

  HostUnlocked(const HostUnlocked&) = delete;
  HostUnlocked& operator=(const HostUnlocked&) = delete;

 private:
  void* token_;
};

}  // namespace budwood
