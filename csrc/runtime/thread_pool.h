// The one pool of compute threads. A result must never depend on which thread ran which task.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/function_ref.h"

namespace budwood {

// Runs body(0) to body(tasks - 1), on the caller and on as many workers as the work is worth.
// `nanoseconds` is a rough estimate of the whole job on one thread. Nested launches run inline.
void parallel_for(int64_t tasks, double nanoseconds, FunctionRef<void(int64_t)> body);

// Runs body(begin, end) over [0, count) in ranges whose bounds depend only on the arguments.
void parallel_ranges(int64_t count, double nanoseconds_each, FunctionRef<void(int64_t, int64_t)> body);

// Says that a coming launch will read these regions in equal shares, in order.
// Waiting workers fetch the start of their shares, which keeps the memory bus busy while the caller does the
// small steps in between.
void prefetch_streams(std::span<const std::span<const std::byte>> regions);

struct TracedLaunch {
  int width;
  std::vector<double> task_seconds;
};

// Runs `work` on this thread alone, cut into the tasks that num_threads() would share, and times each. From
// those a benchmark can simulate more cores than it has.
std::vector<TracedLaunch> trace_launches(FunctionRef<void()> work);

int num_threads();
void set_num_threads(int count);

// Caps the launches of the calling thread (0: no cap), and returns the previous cap.
int set_thread_limit(int count);

// How many threads a launch from this thread may use.
int launch_width();

}  // namespace budwood
