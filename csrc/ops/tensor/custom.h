// Operations whose gradient the user supplies.
#pragma once

#include <functional>
#include <string>

#include "autograd/tape.h"

namespace budwood {

// Returns `outputs` as the results of an operation on `inputs`. `backward` maps their gradients to the
// inputs'. `always` records it even if no input needs a gradient.
Tensors attach(const std::string& name, const Tensors& inputs, const Tensors& outputs,
               const std::function<Tensors(const Tensors&)>& backward, bool always);

}  // namespace budwood
