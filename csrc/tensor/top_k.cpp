#include "tensor/top_k.h"

#include <algorithm>
#include <cmath>

#include "kernels/kernels.h"

namespace budwood {

// A heap with the least of the best so far on top; a vector pass skips whatever cannot displace it.
std::vector<int64_t> top_k(std::span<const float> values, int64_t count) {
  const int64_t size = std::ssize(values);
  const auto greater = [&](int64_t a, int64_t b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  };
  std::vector<int64_t> best;
  float threshold = -INFINITY;
  for (int64_t i = 0; count > 0 && (i += kernels().find_first(values.data() + i, size - i, threshold)) < size;
       ++i) {
    best.push_back(i);
    std::ranges::push_heap(best, greater);
    if (std::ssize(best) > count) {
      std::ranges::pop_heap(best, greater);
      best.pop_back();
      threshold = std::nextafter(values[best.front()], INFINITY);
    }
  }
  std::ranges::sort_heap(best, greater);
  return best;
}

}  // namespace budwood
