// Fused updates over whole lists of parameters, with PyTorch's formulas.
#pragma once

#include <cstdint>

#include "autograd/tape.h"

namespace budwood {

void sgd_step(const Tensors& parameters, const Tensors& velocities, float lr, float momentum, float dampening,
              float weight_decay, bool nesterov);
void adam_step(const Tensors& parameters, const Tensors& means, const Tensors& squares, int64_t step,
               double lr, double beta1, double beta2, double eps, double weight_decay, bool decoupled);
double grad_norm(const Tensors& parameters);
void scale_grads(const Tensors& parameters, float factor);

}  // namespace budwood
