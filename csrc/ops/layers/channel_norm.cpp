#include "ops/layers/channel_norm.h"

#include <cmath>

#include "ops/tensor/checks.h"
#include "ops/tensor/reduce.h"
#include "runtime/thread_pool.h"

namespace budwood {
namespace {

// The planes of a tensor, in sets that share a mean and a variance. A task takes a whole set.
struct PlaneSets {
  AxisSplit split;  // [batch, channels, area]
  int64_t count;
  int64_t members;
  int64_t set_step;     // in planes
  int64_t member_step;  // likewise

  double elements() const { return static_cast<double>(members * split.inner); }

  template <class Body>
  void for_each_set(const Body& body) const {
    parallel_ranges(count, 0.5 * elements() + 20, [&](int64_t begin, int64_t end) {
      for (int64_t set = begin; set < end; ++set) body(set);
    });
  }

  // Calls body(plane, its first element, its channel).
  template <class Body>
  void for_each_plane(int64_t set, const Body& body) const {
    for (int64_t member = 0; member < members; ++member) {
      const int64_t plane = set * set_step + member * member_step;
      body(plane, plane * split.inner, plane % split.length);
    }
  }
};

void measure_moments(const PlaneSets& sets, int64_t set, const float* x, float* moments) {
  const Kernels& k = kernels();
  double sum = 0;
  sets.for_each_plane(set, [&](int64_t, int64_t at, int64_t) { sum += k.sum(x + at, sets.split.inner); });
  const auto mean = static_cast<float>(sum / sets.elements());
  double squares = 0;
  sets.for_each_plane(set, [&](int64_t, int64_t at, int64_t) {
    squares += k.centered_dot(x + at, mean, x + at, mean, sets.split.inner);
  });
  moments[0] = mean;
  moments[1] = static_cast<float>(squares / sets.elements());
}

// With u the normalised input and g = dy * weight: dx = (g - mean(g) - u * mean(g * u)) / deviation.
// The two means are absent if the moments did not come from x.
void normalize_planes_backward(const PlaneSets& sets, const Tensor& x, const Tensor& weight,
                               const Tensor& moments, float eps, bool measured, Gradients& g) {
  const Kernels& k = kernels();
  const int64_t area = sets.split.inner;
  const Tensor dy = dense(g.incoming());
  const Tensor dx = Tensor::empty(x.shape());
  const Tensor dweight = Tensor::empty(x.shape().first(2));
  const Tensor dbias = Tensor::empty(x.shape().first(2));
  sets.for_each_set([&](int64_t set) {
    const float mean = moments.data()[2 * set];
    const float inverse = 1 / std::sqrt(moments.data()[2 * set + 1] + eps);
    double grads = 0;
    double products = 0;
    sets.for_each_plane(set, [&](int64_t plane, int64_t at, int64_t channel) {
      dbias.data()[plane] = k.sum(dy.data() + at, area);
      dweight.data()[plane] = k.centered_dot(x.data() + at, mean, dy.data() + at, 0, area) * inverse;
      grads += weight.data()[channel] * dbias.data()[plane];
      products += weight.data()[channel] * dweight.data()[plane];
    });
    const auto gain = static_cast<float>(measured ? -products / sets.elements() * inverse * inverse : 0);
    const auto shift = static_cast<float>(measured ? -grads / sets.elements() * inverse : 0);
    sets.for_each_plane(set, [&](int64_t, int64_t at, int64_t channel) {
      k.rescale(x.data() + at, mean, gain, shift, area, dx.data() + at);
      k.add_scaled(dy.data() + at, weight.data()[channel] * inverse, area, dx.data() + at);
    });
  });
  g.of_inputs = {dx, sum_to(dweight, weight.shape()), sum_to(dbias, weight.shape())};
}

// Saves x, the weight and the moments.
Tensors normalize_planes(const char* name, const PlaneSets& sets, const Tensor& x, const Tensor& weight,
                         const Tensor& bias, float eps, const Tensor& given) {
  const Tensor input = float_input(name, x);
  const Tensor gain = float_input(name, weight);
  const Tensor shift = float_input(name, bias);
  const Tensor moments = given ? float_input(name, given).detached() : Tensor::empty({sets.count, 2});
  const Tensor y = Tensor::empty(x.shape());
  sets.for_each_set([&](int64_t set) {
    float* own = moments.data() + 2 * set;
    if (!given) measure_moments(sets, set, input.data(), own);
    const float inverse = 1 / std::sqrt(own[1] + eps);
    sets.for_each_plane(set, [&](int64_t, int64_t at, int64_t channel) {
      kernels().rescale(input.data() + at, own[0], gain.data()[channel] * inverse, shift.data()[channel],
                        sets.split.inner, y.data() + at);
    });
  });
  if (any_tracked(x, weight, bias)) {
    record(name, {y}, {x, weight, bias},
           [sets, eps, measured = !given,
            saved = std::array{SavedTensor(input), SavedTensor(gain), SavedTensor(moments)}](Gradients& g) {
             normalize_planes_backward(sets, saved[0].get(), saved[1].get(), saved[2].get(), eps, measured,
                                       g);
           });
  }
  return {y, moments};
}

AxisSplit checked_channels(const char* name, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  require(x.ndim() >= 2 && weight.shape() == Dims{x.size(1)} && bias.shape() == weight.shape(), Fault::kShape,
          name, ": a weight of shape ", weight.shape(), " and a bias of shape ", bias.shape(),
          " do not fit the channels, at dimension 1, of an input of shape ", x.shape());
  return {x.shape(), 1};
}

}  // namespace

Tensors batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps,
                   const std::optional<Tensor>& moments) {
  const AxisSplit split = checked_channels("batch_norm", x, weight, bias);
  require(!moments || moments->shape() == Dims{split.length, 2}, Fault::kShape,
          "batch_norm: the moments do not fit ", split.length, " channels");
  return normalize_planes("batch_norm", {split, split.length, split.outer, 1, split.length}, x, weight, bias,
                          eps, moments.value_or(Tensor()));
}

Tensor group_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps, int64_t groups) {
  const AxisSplit split = checked_channels("group_norm", x, weight, bias);
  require(groups >= 1 && groups <= split.length && split.length % groups == 0, Fault::kShape,
          "group_norm: ", split.length, " channels do not divide into ", groups, " groups");
  const int64_t members = split.length / groups;
  return normalize_planes("group_norm", {split, split.outer * groups, members, members, 1}, x, weight, bias,
                          eps, {})[0];
}

}  // namespace budwood
