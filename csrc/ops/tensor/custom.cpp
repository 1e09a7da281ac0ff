#include "ops/tensor/custom.h"

#include <mutex>
#include <set>

#include "tensor/strided.h"

namespace budwood {
namespace {

// Nodes hold their names as bare pointers, so each distinct name is kept for good.
const char* interned(const std::string& name) {
  static std::mutex mutex;
  static auto* const names = new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  return names->insert(name).first->c_str();
}

}  // namespace

Tensors attach(const std::string& name, const Tensors& inputs, const Tensors& outputs,
               const std::function<Tensors(const Tensors&)>& backward, bool always) {
  Tensors results;
  for (const Tensor& output : outputs) results.push_back(output.detached());
  bool tracked = always && is_grad_enabled();
  std::vector<Dims> shapes;
  for (const Tensor& input : inputs) {
    tracked |= is_tracked(input);
    shapes.push_back(input.shape());
  }
  if (!tracked) return results;

  record(interned(name), results, inputs, [name, shapes, backward](Gradients& g) {
    const Tensors grads = backward(g.of_outputs);
    require(grads.size() == shapes.size(), Fault::kAutograd, name, ": backward returned ", grads.size(),
            " gradients for ", shapes.size(), " inputs");
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i] || !g.wanted[i]) continue;
      require(grads[i].shape() == shapes[i], Fault::kShape, name, ": backward returned a gradient of shape ",
              grads[i].shape(), " for an input of shape ", shapes[i]);
      g.of_inputs[i] = as_f32(grads[i]).detached();
    }
  });
  return results;
}

}  // namespace budwood
