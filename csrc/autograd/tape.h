// Reverse-mode differentiation. There is no global tape: each node is owned by the tensors that it made and
// by the nodes that used them, and nodes run in reverse order of creation. Gradients travel as f32.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "tensor/tensor.h"

namespace budwood {

using Tensors = std::vector<Tensor>;

// What a node's backward function reads and fills in. Undefined tensors are gradients of zero.
struct Gradients {
  Tensors of_outputs;
  Tensors of_inputs;
  std::vector<bool> wanted;  // by input

  const Tensor& incoming() const { return of_outputs[0]; }
};

// It must hold only SavedTensors and detached tensors: a tensor with history would make a cycle.
using Backward = std::function<void(Gradients&)>;

struct Node {
  // Where an input's gradient goes: to its producer, to a leaf, or nowhere.
  struct Edge {
    std::shared_ptr<Node> producer;
    int output = 0;
    Tensor leaf;
  };

  const char* name = "";
  uint64_t order = 0;
  int outputs = 1;
  std::vector<Edge> inputs;
  std::shared_ptr<const Backward> backward;  // null once it has run
  std::function<Tensor()> recompute;  // its output again, if that is cheap to make from what backward saved

  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();
};

// A value that backward needs, guarded against being changed in place meanwhile.
class SavedTensor {
 public:
  SavedTensor() = default;
  explicit SavedTensor(const Tensor& tensor);
  const Tensor& get() const;

 private:
  Tensor tensor_;
  int64_t version_ = 0;
};

// A function that gives `values`, x as dense f32, to a backward pass: by computing them again if x's producer
// can, and otherwise by saving them.
std::function<Tensor()> save_or_recompute(const Tensor& x, const Tensor& values);

bool is_grad_enabled();
bool set_grad_enabled(bool enabled);  // for this thread; returns the previous mode

class NoGrad {
 public:
  NoGrad() : previous_(set_grad_enabled(false)) {}
  ~NoGrad() { set_grad_enabled(previous_); }
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;

 private:
  bool previous_;
};

// Whether an operation on this input belongs on the tape. Fails if a change in place has outdated its
// history.
bool is_tracked(const Tensor& input);

template <class... Inputs>
bool any_tracked(const Inputs&... inputs) {
  return (static_cast<int>(is_tracked(inputs)) + ...) > 0;
}

// Makes one node the producer of `outputs`, which must have no other handles yet.
void record(const char* name, const Tensors& outputs, const Tensors& inputs, Backward backward);

// Adds the gradient of `roots` to each leaf's `grad`. An undefined seed stands for 1.
void backward(const Tensors& roots, const Tensors& seeds, bool retain_graph);

// Returns the gradients of `inputs` instead, and changes no `grad`.
Tensors gradients(const Tensors& roots, const Tensors& seeds, const Tensors& inputs, bool retain_graph);

void set_requires_grad(const Tensor& x, bool requires_grad);
void set_grad(const Tensor& x, const Tensor& grad);

}  // namespace budwood
