#include "ops/tensor/optimizers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "runtime/thread_pool.h"
#include "tensor/strided.h"

namespace budwood {
namespace {

constexpr int64_t kChunk = 4096;  // elements: four arrays of them fit L2 many times over

// Lists of tensors, alike in shape across the lists, cut into chunks for one launch.
template <size_t kLists>
class Chunks {
 public:
  // The first `written` lists are changed in place.
  Chunks(const std::array<const Tensors*, kLists>& lists, size_t written) : lists_(lists), written_(written) {
    const Tensors& first = *lists[0];
    for (size_t list = 0; list < kLists; ++list) {
      require(lists[list]->size() == first.size(), Fault::kArgument, "optimizer: ", first.size(),
              " parameters but ", lists[list]->size(), " states");
      for (size_t i = 0; i < first.size(); ++i) {
        const Tensor& x = (*lists[list])[i];
        require(x.shape() == first[i].shape(), Fault::kShape, "optimizer: a state of shape ", x.shape(),
                " does not fit a parameter of shape ", first[i].shape());
        require(is_floating(x.dtype()), Fault::kDType, "optimizer: cannot update a tensor of ", x.dtype());
        dense_[list].push_back(dense(x));
      }
    }
    for (size_t i = 0; i < first.size(); ++i) {
      for (int64_t start = 0; start < first[i].numel(); start += kChunk) chunks_.push_back({i, start});
      elements_ += first[i].numel();
    }
  }

  int64_t size() const { return std::ssize(chunks_); }

  // Calls body(chunk, a pointer into each list, count).
  template <class Body>
  void run(double nanoseconds_each, const Body& body) const {
    parallel_for(size(), nanoseconds_each * static_cast<double>(elements_), [&](int64_t chunk) {
      const auto [tensor, start] = chunks_[chunk];
      std::array<float*, kLists> data;
      for (size_t list = 0; list < kLists; ++list) data[list] = dense_[list][tensor].data() + start;
      body(chunk, data, std::min(kChunk, dense_[0][tensor].numel() - start));
    });
    for (size_t list = 0; list < written_; ++list) {
      for (size_t i = 0; i < dense_[list].size(); ++i) {
        const Tensor& original = (*lists_[list])[i];
        if (original.data() != dense_[list][i].data()) copy_into(original, dense_[list][i]);
        ++original.storage().version;
      }
    }
  }

 private:
  std::array<const Tensors*, kLists> lists_;
  size_t written_;
  std::array<Tensors, kLists> dense_;
  std::vector<std::pair<size_t, int64_t>> chunks_;
  int64_t elements_ = 0;
};

Tensors grads_of(const Tensors& parameters, bool required) {
  Tensors grads;
  for (const Tensor& parameter : parameters) {
    const Tensor& grad = parameter.history().grad;
    require(grad || !required, Fault::kState, "optimizer: a parameter of shape ", parameter.shape(),
            " has no gradient");
    if (grad) grads.push_back(grad);
  }
  return grads;
}

}  // namespace

void sgd_step(const Tensors& parameters, const Tensors& velocities, float lr, float momentum, float dampening,
              float weight_decay, bool nesterov) {
  const Tensors grads = grads_of(parameters, true);
  if (velocities.empty()) {
    Chunks<2>({&parameters, &grads}, 1).run(0.2, [&](int64_t, const auto& data, int64_t count) {
      if (weight_decay != 0) kernels().scale(data[0], 1 - lr * weight_decay, count, data[0]);
      kernels().add_scaled(data[1], -lr, count, data[0]);
    });
    return;
  }
  Chunks<3>({&parameters, &velocities, &grads}, 2).run(0.4, [=](int64_t, const auto& data, int64_t count) {
    const auto [parameter, velocity, grad] = data;
    for (int64_t i = 0; i < count; ++i) {
      const float g = grad[i] + weight_decay * parameter[i];
      const float v = velocity[i] = momentum * velocity[i] + (1 - dampening) * g;
      parameter[i] -= lr * (nesterov ? g + momentum * v : v);
    }
  });
}

void adam_step(const Tensors& parameters, const Tensors& means, const Tensors& squares, int64_t step,
               double lr, double beta1, double beta2, double eps, double weight_decay, bool decoupled) {
  require(step >= 1, Fault::kArgument, "adam: steps count from 1, not from ", step);
  const auto f = [](double value) { return static_cast<float>(value); };
  const AdamUpdate update = {.beta1 = f(beta1),
                             .beta2 = f(beta2),
                             .one_minus_beta1 = f(1 - beta1),
                             .one_minus_beta2 = f(1 - beta2),
                             .eps = f(eps),
                             .step_size = f(lr / (1 - std::pow(beta1, step))),
                             .root_correction = f(std::sqrt(1 - std::pow(beta2, step))),
                             .coupled_decay = f(decoupled ? 0 : weight_decay),
                             .shrink = f(decoupled ? 1 - lr * weight_decay : 1)};
  const Tensors grads = grads_of(parameters, true);
  Chunks<4>({&parameters, &means, &squares, &grads}, 3)
      .run(0.6, [&](int64_t, const auto& data, int64_t count) {
        kernels().adam(update, data[3], count, data[0], data[1], data[2]);
      });
}

double grad_norm(const Tensors& parameters) {
  const Tensors grads = grads_of(parameters, false);
  const Chunks<1> chunks({&grads}, 0);
  std::vector<float> squares(chunks.size());
  chunks.run(0.1, [&](int64_t chunk, const auto& data, int64_t count) {
    kernels().dot_rows(data[0], data[0], 1, count, &squares[chunk]);
  });
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

void scale_grads(const Tensors& parameters, float factor) {
  const Tensors grads = grads_of(parameters, false);
  Chunks<1>({&grads}, 1).run(0.1, [&](int64_t, const auto& data, int64_t count) {
    kernels().scale(data[0], factor, count, data[0]);
  });
}

}  // namespace budwood
