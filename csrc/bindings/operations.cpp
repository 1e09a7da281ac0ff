// The operations on tensors. None releases the GIL here: the thread pool does, around each large kernel.
#include <pybind11/native_enum.h>

#include "bindings/bindings.h"
#include "ops/layers/channel_norm.h"
#include "ops/layers/convolution.h"
#include "ops/layers/embedding.h"
#include "ops/layers/experts.h"
#include "ops/layers/linear.h"
#include "ops/layers/loss.h"
#include "ops/layers/norm.h"
#include "ops/layers/pooling.h"
#include "ops/layers/recurrent.h"
#include "ops/step/recording.h"
#include "ops/tensor/create.h"
#include "ops/tensor/dropout.h"
#include "ops/tensor/elementwise.h"
#include "ops/tensor/indexing.h"
#include "ops/tensor/optimizers.h"
#include "ops/tensor/reduce.h"
#include "ops/tensor/softmax.h"
#include "ops/tensor/views.h"
#include "tensor/calibrated.h"
#include "tensor/ggml.h"
#include "tensor/prequantized.h"
#include "tensor/screen.h"

namespace budwood::bindings {
namespace {

using namespace py::literals;

template <class Enum, class Names>
void bind_enum(py::module_& m, const char* name, const Names& names) {
  py::native_enum<Enum> members(m, name, "enum.Enum");
  for (size_t i = 0; i < names.size(); ++i) members.value(names[i], static_cast<Enum>(i));
  members.finalize();
}

void bind_general(py::module_& m) {
  bind_enum<Unary>(m, "Unary", kUnaryNames);
  bind_enum<Binary>(m, "Binary", kBinaryNames);
  bind_enum<Reduction>(m, "Reduction", kReductionNames);

  m.def("empty", Tensor::empty, "shape"_a, "dtype"_a);
  m.def("full", full, "shape"_a, "value"_a, "dtype"_a);
  m.def("random", random, "shape"_a, "key"_a, "distribution"_a);
  m.def("item", item, "x"_a);
  m.def("detach", [](const Tensor& x) { return x.detached(); }, "x"_a);
  m.def("bitcast", [](const Tensor& x, DType dtype) { return x.reinterpreted(dtype); }, "x"_a, "dtype"_a);
  m.def("reshape", reshape, "x"_a, "shape"_a);
  m.def("permute", permute, "x"_a, "axes"_a);
  m.def("expand", expand, "x"_a, "shape"_a);
  m.def("slice", kReplayable<slice>, "x"_a, "axis"_a, "start"_a, "stop"_a, "step"_a);
  m.def("cat", cat, "parts"_a, "axis"_a);
  m.def("clone", clone, "x"_a);
  m.def("cast", cast, "x"_a, "dtype"_a);
  m.def("assign", assign, "target"_a, "value"_a);
  m.def("rebind", rebind, "target"_a, "value"_a);
  m.def("unary", kReplayable<unary>, "op"_a, "x"_a);
  m.def("binary", kReplayable<binary>, "op"_a, "a"_a, "b"_a);
  m.def("where", where, "condition"_a, "a"_a, "b"_a);
  m.def("reduce", reduce, "op"_a, "x"_a, "axes"_a, "keepdim"_a);
  m.def("arg_extreme", arg_extreme, "x"_a, "axis"_a, "largest"_a);
  m.def("argsort", argsort, "x"_a, "axis"_a, "descending"_a);
  m.def("cumsum", cumsum, "x"_a, "axis"_a);
  m.def("softmax", kReplayable<softmax>, "x"_a, "axis"_a, "log"_a);
  m.def("matmul", matmul, "a"_a, "b"_a);
  m.def("index_select", index_select, "x"_a, "axis"_a, "index"_a);
  m.def("gather", gather, "x"_a, "axis"_a, "index"_a);
  m.def("scatter", scatter, "x"_a, "axis"_a, "index"_a, "source"_a, "add"_a);
}

void bind_layers(py::module_& m) {
  py::class_<PackedWeight>(m, "PackedWeight")
      .def(py::init([](const Tensor& weight, std::string_view format) {
             return PackedWeight(weight, parse_format(format));
           }),
           "weight"_a, "format"_a)
      .def_static(
          "empty",
          [](const Dims& shape, std::string_view format) {
            return PackedWeight(shape, parse_format(format));
          },
          "shape"_a, "format"_a)
      .def_static("calibrated_int4", calibrated_int4, "weight"_a, "order"_a, "lower"_a, "costs"_a)
      .def_static(
          "from_ggml",
          [](const Tensor& rows, std::string_view type, std::string_view format) {
            return from_ggml(rows, type, parse_format(format));
          },
          "rows"_a, "type"_a, "format"_a)
      .def_static(
          "from_panels",
          [](const Tensor& panels, const Dims& shape, std::string_view format, int64_t panel_width) {
            return from_panels(panels, shape, parse_format(format), panel_width);
          },
          "panels"_a, "shape"_a, "format"_a, "panel_width"_a)
      .def("panels", panels_of)
      .def_property_readonly("panel_width", [](const PackedWeight&) { return kernels().panel_width; })
      .def_static("fill", &PackedWeight::fill, "pieces"_a)
      .def_property_readonly("shape", [](const PackedWeight& w) { return shape_of(w); })
      .def_property_readonly("format", [](const PackedWeight& w) { return format_name(w.format()); })
      .def_property_readonly("compute", [](const PackedWeight& w) { return compute_name(w.compute()); })
      .def(
          "with_compute",
          [](const PackedWeight& w, std::string_view compute) {
            return w.with_compute(parse_compute(compute));
          },
          "compute"_a)
      .def_property_readonly("large_inputs",
                             [](const PackedWeight& w) {
                               return w.screen() != nullptr ? w.screen()->large_inputs()
                                                            : std::vector<int64_t>();
                             })
      .def(
          "with_screen",
          [](const PackedWeight& w, const std::vector<int64_t>& large_inputs) {
            return w.with_screen(large_inputs.empty() ? nullptr : std::make_shared<Screen>(w, large_inputs));
          },
          "large_inputs"_a)
      .def_property_readonly("nbytes", &PackedWeight::bytes)
      .def("unpack", &PackedWeight::unpack);

  bind_enum<Rows>(m, "Rows", std::array{"tokens", "logits"});
  m.def("linear", kReplayable<linear>, "x"_a, "weight"_a, "bias"_a);
  m.def("project", kReplayable<project>, "x"_a, "projections"_a, "residual"_a = py::none(),
        "batch"_a = py::none(), "rows"_a = py::none());
  m.def("reshape_rows", kReplayable<reshape_rows>, "x"_a, "shape"_a);
  m.def("top_k_gates", kReplayable<top_k_gates>, "scores"_a, "bias"_a, "k"_a, "normalize"_a, "eps"_a);
  m.def("mix_experts", kReplayable<mix_experts>, "x"_a, "gates"_a, "experts"_a, "activation"_a);
  m.def("add_low_rank", kReplayable<add_low_rank>, "y"_a, "x"_a, "down"_a, "up"_a, "scale"_a);
  m.def("embedding", embedding, "weight"_a, "ids"_a);
  m.def("rms_norm", kReplayable<rms_norm>, "x"_a, "weight"_a, "eps"_a, "offset"_a = 0.0);
  m.def("layer_norm", kReplayable<layer_norm>, "x"_a, "weight"_a, "bias"_a, "eps"_a);
  m.def("gated", kReplayable<gated>, "activation"_a, "gate"_a, "up"_a);
  m.def("dropout", dropout, "x"_a, "p"_a, "key"_a, "row_keys"_a = py::none());
  m.def("cross_entropy", cross_entropy, "logits"_a, "targets"_a, "ignore_index"_a, "mean"_a);
  m.def("mse_loss", mse_loss, "prediction"_a, "target"_a);
  m.def("head_loss", head_loss, "hidden"_a, "weight"_a, "targets"_a, "softcap"_a = 0.0);
}

void bind_planes_and_cells(py::module_& m) {
  bind_enum<Cell>(m, "Cell", kCellNames);
  m.def("convolve", convolve, "x"_a, "weight"_a, "bias"_a, "stride"_a, "padding"_a, "dilation"_a, "groups"_a);
  m.def("max_pool", max_pool, "x"_a, "rows"_a, "columns"_a);
  m.def("sum_pool", sum_pool, "x"_a, "rows"_a, "columns"_a);
  m.def("batch_norm", batch_norm, "x"_a, "weight"_a, "bias"_a, "eps"_a, "moments"_a);
  m.def("group_norm", group_norm, "x"_a, "weight"_a, "bias"_a, "eps"_a, "groups"_a);
  m.def("recur", recur, "cell"_a, "x"_a, "batch_sizes"_a, "hidden"_a, "memory"_a, "weight"_a, "bias"_a,
        "reverse"_a);
}

void bind_optimizers(py::module_& m) {
  m.def("sgd_step", sgd_step, "parameters"_a, "velocities"_a, "lr"_a, "momentum"_a, "dampening"_a,
        "weight_decay"_a, "nesterov"_a);
  m.def("adam_step", adam_step, "parameters"_a, "means"_a, "squares"_a, "step"_a, "lr"_a, "beta1"_a,
        "beta2"_a, "eps"_a, "weight_decay"_a, "decoupled"_a);
  m.def("grad_norm", grad_norm, "parameters"_a);
  m.def("scale_grads", scale_grads, "parameters"_a, "factor"_a);
}

}  // namespace

void bind_operations(py::module_& m) {
  bind_general(m);
  bind_layers(m);
  bind_planes_and_cells(m);
  bind_optimizers(m);
}

}  // namespace budwood::bindings
