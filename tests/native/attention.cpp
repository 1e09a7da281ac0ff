#include "ops/layers/attention.h"

#include <algorithm>

#include "harness.h"
#include "ops/tensor/views.h"

namespace budwood::testing {
namespace {

constexpr int64_t kTokens = 300;  // two spans
constexpr int64_t kDim = 24;
constexpr int64_t kGroup = 3;
constexpr float kScale = 0.2F;

struct Inputs {
  Tensor q = normal({kTokens, 2 * kGroup * kDim}, 1);
  Tensor k = normal({kTokens, 2 * kDim}, 2);
  Tensor v = normal({kTokens, 2 * kDim}, 3);

  Tensor paged(const KVCache& cache, int64_t chunk, int64_t window) const {
    const auto sequence = cache.sequence();
    Tensors parts;
    for (int64_t first = 0; first < kTokens; first += chunk) {
      const int64_t last = std::min(kTokens, first + chunk);
      const auto rows = [&](const Tensor& x) { return slice(x, 0, first, last, 1); };
      const Batch batch({std::vector<int64_t>(last - first)}, std::vector{sequence}, {}, {}, {});
      parts.push_back(attention(rows(q), rows(k), rows(v), batch, &cache, 0, kDim, kScale, window));
      batch.commit();
    }
    return cat(parts, 0);
  }

  void expect_plain(const Tensor& out, int64_t window, double tolerance) const {
    for (int64_t token = 0; token < kTokens; token += 23) {
      for (int64_t head = 0; head < 2 * kGroup; ++head) {
        const int64_t shared = head / kGroup * kDim;
        std::vector<double> mixed(kDim);
        double total = 0;
        for (int64_t key = window > 0 ? std::max<int64_t>(0, token + 1 - window) : 0; key <= token; ++key) {
          double score = 0;
          for (int64_t i = 0; i < kDim; ++i) score += at(q, token, head * kDim + i) * at(k, key, shared + i);
          const double weight = std::exp(score * kScale);
          total += weight;
          for (int64_t i = 0; i < kDim; ++i) mixed[i] += weight * at(v, key, shared + i);
        }
        for (int64_t i = 0; i < kDim; ++i)
          EXPECT_NEAR(at(out, token, head * kDim + i), mixed[i] / total, tolerance);
      }
    }
  }
};

TEST(attention_matches_a_plain_loop_in_chunks_of_any_size) {
  const Inputs inputs;
  for (const int64_t window : {0, 40}) {
    const Batch whole({std::vector<int64_t>(kTokens)}, {}, {}, {}, {});
    inputs.expect_plain(attention(inputs.q, inputs.k, inputs.v, whole, nullptr, 0, kDim, kScale, window),
                        window, 1e-5);
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kInt8}) {
      const KVCache cache(1, 2, kDim, dtype, 1 << 20);
      const Tensor at_once = inputs.paged(cache, kTokens, window);
      inputs.expect_plain(at_once, window,
                          dtype == DType::kFloat32   ? 1e-5
                          : dtype == DType::kFloat16 ? 3e-3
                                                     : 3e-2);
      for (const int64_t chunk : {1, 7})
        EXPECT(same_bits(inputs.paged(cache, chunk, window), at_once), chunk);
      EXPECT(cache.free_pages() == cache.total_pages());
    }
  }
}

TEST(a_page_that_held_nans_does_not_harm_its_next_user) {
  for (const DType dtype : {DType::kFloat16, DType::kInt8}) {
    const KVCache cache(1, 2, kDim, dtype, 1 << 20);
    const Tensor clean = Inputs().paged(cache, 7, 0);
    Inputs poisoned;
    poisoned.k = poisoned.v = full(poisoned.k.shape(), NAN, DType::kFloat32);
    EXPECT(std::isnan(at(poisoned.paged(cache, kTokens, 0), 5, 0)));
    EXPECT(same_bits(Inputs().paged(cache, 7, 0), clean));
  }
}

}  // namespace
}  // namespace budwood::testing
