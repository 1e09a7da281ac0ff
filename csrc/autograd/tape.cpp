#include "autograd/tape.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <utility>

#include "runtime/host_lock.h"
#include "tensor/strided.h"

namespace budwood {
namespace {

thread_local bool grad_enabled = true;
std::atomic<uint64_t> nodes_made = 0;

Node::Edge edge_to(const Tensor& x) {
  if (!x.requires_grad()) return {};
  const History& history = x.history();
  return history.producer != nullptr ? Node::Edge{history.producer, history.output, {}}
                                     : Node::Edge{{}, 0, x};
}

bool same(const Node::Edge& a, const Node::Edge& b) {
  return a.leaf ? b.leaf && a.leaf.serial() == b.leaf.serial()
                : a.producer != nullptr && a.producer == b.producer && a.output == b.output;
}

void add(const Tensor& out, const Tensor& a, const Tensor& b) {
  map_pairs<float, float>(out, a, b, std::plus());
}

// total += term, in the memory of whichever of the two nothing else can see.
void accumulate(Tensor& total, Tensor term) {
  if (!total) {
    total = std::move(term);
    return;
  }
  const auto reusable = [](const Tensor& x) { return x.is_exclusive() && x.is_contiguous(); };
  const Tensor sum = reusable(total) ? total : reusable(term) ? term : Tensor::empty(total.shape());
  add(sum, total, term);
  total = sum;
}

void accumulate_into_leaf(const Tensor& leaf, const Tensor& term) {
  require(term.shape() == leaf.shape(), Fault::kAutograd, "backward: a tensor's shape changed from ",
          term.shape(), " to ", leaf.shape(), " after the forward pass");
  if (!leaf.requires_grad()) return;
  const HostKept atomic;  // threads may share a leaf
  const Tensor grad = leaf.history().grad;
  if (!grad) {
    const bool adoptable = term.is_exclusive() && term.is_contiguous() && leaf.dtype() == DType::kFloat32;
    leaf.history().grad = adoptable ? term.detached() : copy_as(term, leaf.dtype());
    return;
  }
  const Tensor sum = dense(grad);
  add(sum, sum, term);
  if (sum.data() != grad.data()) copy_into(grad, sum);
  ++grad.storage().version;
}

class BackwardPass {
 public:
  // With `inputs`, gradients are captured for them and the leaves are left alone.
  BackwardPass(const Tensors* inputs, bool retain_graph)
      : capturing_(inputs != nullptr), retain_(retain_graph) {
    for (size_t i = 0; capturing_ && i < inputs->size(); ++i) {
      require((*inputs)[i].requires_grad(), Fault::kAutograd, "grad: input ", i,
              " does not require a gradient");
      targets_.push_back(edge_to((*inputs)[i]));
    }
    captured_.resize(targets_.size());
  }

  Tensors run(const Tensors& roots, const Tensors& seeds) {
    require(roots.size() == seeds.size(), Fault::kArgument, "backward: ", roots.size(), " tensors but ",
            seeds.size(), " gradients");
    for (size_t i = 0; i < roots.size(); ++i) seed(roots[i], seeds[i]);
    while (!pending_.empty()) step(std::move(pending_.extract(pending_.begin()).mapped()));
    return std::move(captured_);
  }

 private:
  struct Pending {
    std::shared_ptr<Node> node;
    Tensors grads;
  };

  void seed(const Tensor& root, const Tensor& grad) {
    require(root.requires_grad(), Fault::kAutograd,
            "backward: this tensor does not depend on any tensor that requires a gradient");
    if (grad) {
      require(grad.shape() == root.shape(), Fault::kShape, "backward: a gradient of shape ", grad.shape(),
              " was given for a tensor of shape ", root.shape());
      return send(edge_to(root), as_f32(grad).detached());
    }
    require(root.numel() == 1, Fault::kAutograd, "backward: a tensor of shape ", root.shape(),
            " needs a gradient to start from; pass one, or reduce it to one element");
    Tensor one = Tensor::empty(root.shape());
    *one.data() = 1;
    send(edge_to(root), std::move(one));
  }

  void step(Pending pending) {
    Node& node = *pending.node;
    require(node.backward != nullptr, Fault::kAutograd, "backward: the graph through ", node.name,
            " was freed by an earlier backward pass; run the forward pass again, or pass retain_graph=True");
    // Taken out of the node first, so that its saved values die here and no other thread frees them sooner.
    auto function = retain_ ? node.backward : std::move(node.backward);
    const std::vector<Node::Edge> edges = retain_ ? node.inputs : std::exchange(node.inputs, {});

    if (!retain_) node.recompute = nullptr;

    Gradients grads = {std::move(pending.grads), Tensors(edges.size()), {}};
    for (const Node::Edge& edge : edges) grads.wanted.push_back(should_propagate(edge) || is_target(edge));
    (*function)(grads);
    function.reset();
    grads.of_outputs.clear();
    for (size_t i = 0; i < edges.size(); ++i) {
      if (grads.wanted[i] && grads.of_inputs[i]) send(edges[i], std::move(grads.of_inputs[i]));
    }
  }

  bool is_target(const Node::Edge& edge) const {
    return std::ranges::any_of(targets_, [&](const Node::Edge& target) { return same(edge, target); });
  }

  // When capturing, only a node newer than a target can lead to it. The rest of the graph is left intact.
  bool should_propagate(const Node::Edge& edge) const {
    if (!capturing_) return edge.producer != nullptr || edge.leaf;
    return edge.producer != nullptr && std::ranges::any_of(targets_, [&](const Node::Edge& target) {
             return target.leaf || target.producer->order < edge.producer->order;
           });
  }

  void send(const Node::Edge& edge, Tensor grad) {
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (same(edge, targets_[i])) accumulate(captured_[i], copy_as(grad, DType::kFloat32));
    }
    if (!should_propagate(edge)) return;
    if (edge.producer != nullptr) {
      Pending& pending = pending_[edge.producer->order];
      if (pending.node == nullptr) pending = {edge.producer, Tensors(edge.producer->outputs)};
      accumulate(pending.grads[edge.output], std::move(grad));
    } else {
      accumulate_into_leaf(edge.leaf, grad);
    }
  }

  const NoGrad no_grad_;
  bool capturing_;
  bool retain_;
  std::map<uint64_t, Pending, std::greater<>> pending_;  // newest first: all of a node's users are newer
  std::vector<Node::Edge> targets_;
  Tensors captured_;
};

}  // namespace

// Destroys the nodes that die with this one in a loop; a long chain would overflow the stack in recursion.
Node::~Node() {
  std::vector<Edge> orphans = std::move(inputs);
  while (!orphans.empty()) {
    const std::shared_ptr<Node> node = std::move(orphans.back().producer);
    orphans.pop_back();
    if (node.use_count() == 1) {
      std::ranges::move(node->inputs, std::back_inserter(orphans));
      node->inputs.clear();
    }
  }
}

SavedTensor::SavedTensor(const Tensor& tensor) {
  if (!tensor) return;
  tensor_ = tensor.detached();
  version_ = tensor.storage().version;
}

const Tensor& SavedTensor::get() const {
  if (tensor_ && tensor_.storage().version != version_) {
    fail(
        Fault::kAutograd, "backward: a tensor of shape ", tensor_.shape(),
        " that the gradient needs was changed in place after the forward pass; change a clone of it instead");
  }
  return tensor_;
}

std::function<Tensor()> save_or_recompute(const Tensor& x, const Tensor& values) {
  const Node* producer = x.history().producer.get();
  if (producer != nullptr && producer->recompute && x.storage().version == 0) return producer->recompute;
  return [saved = SavedTensor(values)] { return saved.get(); };
}

bool is_grad_enabled() { return grad_enabled; }
bool set_grad_enabled(bool enabled) { return std::exchange(grad_enabled, enabled); }

bool is_tracked(const Tensor& input) {
  if (!grad_enabled || !input) return false;
  const History& history = input.history();
  require(!history.rewrites || history.rewrites == input.storage().rewrites, Fault::kAutograd,
          "this tensor of shape ", input.shape(),
          " shares memory with one that was since changed in place, so its ",
          "gradient would be wrong; use the out-of-place operation there, or take the view again");
  return history.requires_grad;
}

void record(const char* name, const Tensors& outputs, const Tensors& inputs, Backward backward) {
  const auto node = std::make_shared<Node>();
  node->name = name;
  node->order = nodes_made.fetch_add(1, std::memory_order_relaxed);
  node->outputs = static_cast<int>(outputs.size());
  node->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) node->inputs.push_back(edge_to(input));
  node->backward = std::make_shared<const Backward>(std::move(backward));
  for (int i = 0; i < node->outputs; ++i) {
    if (!is_floating(outputs[i].dtype())) continue;
    History& history = outputs[i].history();
    history.producer = node;
    history.output = i;
    history.requires_grad = true;
    history.rewrites = outputs[i].storage().rewrites;
  }
}

void backward(const Tensors& roots, const Tensors& seeds, bool retain_graph) {
  BackwardPass(nullptr, retain_graph).run(roots, seeds);
}

Tensors gradients(const Tensors& roots, const Tensors& seeds, const Tensors& inputs, bool retain_graph) {
  return BackwardPass(&inputs, retain_graph).run(roots, seeds);
}

void set_requires_grad(const Tensor& x, bool requires_grad) {
  if (requires_grad == x.requires_grad()) return;
  require(x.history().producer == nullptr, Fault::kAutograd,
          "requires_grad can be changed only on a leaf; use detach() to cut a tensor from its history");
  require(is_floating(x.dtype()), Fault::kDType,
          "only a tensor of floats can require a gradient, not one of ", x.dtype());
  x.history().requires_grad = requires_grad;
}

void set_grad(const Tensor& x, const Tensor& grad) {
  if (grad) {
    require(grad.shape() == x.shape(), Fault::kShape, "grad: shape ", grad.shape(),
            " does not match the tensor's ", x.shape());
    require(grad.dtype() == x.dtype(), Fault::kDType, "grad: ", grad.dtype(), " does not match the tensor's ",
            x.dtype());
  }
  x.history().grad = grad ? dense(grad, grad.dtype()).detached() : Tensor();
}

}  // namespace budwood
