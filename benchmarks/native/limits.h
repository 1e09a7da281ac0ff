// What this machine can do at best, on all of the pool's threads. Each is measured once, when first asked
// for.
#pragma once

namespace budwood::benchmarks {

struct Limits {
  double bytes_per_second;     // streaming reads from memory
  double floats_per_second;    // f32 multiplies and adds
  double integers_per_second;  // int16 multiplies and adds
};

const Limits& limits();

}  // namespace budwood::benchmarks
