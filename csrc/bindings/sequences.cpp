// Batches, the KV cache, the operations that read them, and sampling.
#include "bindings/bindings.h"
#include "kv/cache.h"
#include "ops/layers/attention.h"
#include "ops/layers/delta_rule.h"
#include "ops/layers/embedding.h"
#include "ops/layers/rope.h"
#include "ops/layers/short_conv.h"
#include "ops/step/batch.h"
#include "ops/step/recording.h"
#include "ops/step/sampling.h"
#include "ops/tensor/checks.h"

namespace budwood::bindings {
namespace {

using namespace py::literals;

template <class T>
using OptionalList = const std::optional<std::vector<T>>&;

void bind_cache(py::module_& m) {
  py::class_<LayerState>(m, "LayerState")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>(), py::kw_only(),
           "kv_heads"_a = 0, "head_dim"_a = 0, "window"_a = 0, "source"_a = -1, "conv_floats"_a = 0,
           "matrix_rows"_a = 0, "matrix_columns"_a = 0);
  py::class_<CacheLayout>(m, "CacheLayout")
      .def(py::init<const std::vector<LayerState>&, DType>(), "layers"_a, "dtype"_a)
      .def_property_readonly("page_bytes", &CacheLayout::page_bytes)
      .def_property_readonly("recurrent_bytes", &CacheLayout::recurrent_bytes)
      .def("peak_pages", &CacheLayout::peak_pages, "length"_a, "step"_a);

  const py::class_<KVSnapshot> snapshot(m, "KVSnapshot");
  py::class_<KVPage>(m, "KVPage").def_property_readonly("holders", [](const KVPage& page) {
    return page.memory.use_count();
  });

  py::class_<KVSequence, std::shared_ptr<KVSequence>>(m, "KVSequence")
      .def_property_readonly("length", &KVSequence::length)
      .def_readwrite("planned_length", &KVSequence::planned_length)
      .def("pages_needed", &KVSequence::pages_needed, "tokens"_a, "checkpoints"_a = 0)
      .def("pages_to_reach", &KVSequence::pages_to_reach, "length"_a, "step"_a)
      .def("restorable", &KVSequence::restorable, "length"_a)
      .def("release_history", &KVSequence::release_history)
      .def("snapshot", &KVSequence::snapshot, "length"_a)
      .def("restore", &KVSequence::restore, "snapshot"_a)
      .def("truncate", &KVSequence::truncate, "length"_a)
      .def("fork", &KVSequence::fork)
      .def("page", &KVSequence::page, "index"_a)
      .def("append_page", &KVSequence::append_page, "page"_a);

  py::class_<KVCache>(m, "KVCache")
      .def(py::init<const CacheLayout&, int64_t>(), "layout"_a, "max_bytes"_a)
      .def("pages_used_without", &KVCache::pages_used_without, "pages"_a, "snapshots"_a)
      .def_property_readonly("page_bytes", &KVCache::page_bytes)
      .def_property_readonly("total_pages", &KVCache::total_pages)
      .def_property_readonly("free_pages", &KVCache::free_pages)
      .def("sequence", &KVCache::sequence)
      .def("trim", &KVCache::trim)
      .attr("page_tokens") = kPageTokens;
}

void bind_batch(py::module_& m) {
  py::class_<Adapter, std::shared_ptr<Adapter>>(m, "Adapter")
      .def(py::init<const std::vector<std::tuple<int64_t, Tensor, Tensor, std::optional<Tensor>>>&>(),
           "sites"_a);

  py::class_<Batch>(m, "Batch", "The ragged input of one forward pass: sequences' new tokens, end to end.")
      .def(py::init<const std::vector<std::vector<int64_t>>&, OptionalList<std::shared_ptr<KVSequence>>,
                    OptionalList<int64_t>, OptionalList<int64_t>, OptionalList<std::shared_ptr<Adapter>>,
                    OptionalList<std::vector<int64_t>>>(),
           "tokens"_a, py::kw_only(), "sequences"_a = py::none(), "starts"_a = py::none(),
           "logit_rows"_a = py::none(), "adapters"_a = py::none(), "checkpoints"_a = py::none())
      .def_property_readonly("tokens", [](const Batch& b) { return index_tensor(b.tokens()); })
      .def_property_readonly("positions", [](const Batch& b) { return index_tensor(b.positions()); })
      .def_property_readonly("offsets", [](const Batch& b) { return index_tensor(b.offsets()); })
      .def_property_readonly("logit_rows", [](const Batch& b) { return index_tensor(b.logit_rows()); })
      .def(
          "sequence_ids", [](const Batch& b, Rows rows) { return index_tensor(b.sequence_ids(rows)); },
          "rows"_a)
      .def("__len__", &Batch::size)
      .def("adapts", &Batch::adapts, "site"_a)
      .def("commit", &Batch::commit);

  m.def("embed_tokens", kReplayable<embed_tokens>, "weight"_a, "batch"_a, "site"_a);
  m.def("embed_positions", kReplayable<embed_positions>, "weight"_a, "batch"_a, "site"_a);
  m.def("select_logit_rows", kReplayable<select_logit_rows>, "x"_a, "batch"_a);
  m.def("rotary_table", kReplayable<rotary_table>, "frequencies"_a, "batch"_a, "scale"_a);
  m.def("long_rotary_table", kReplayable<long_rotary_table>, "frequencies"_a, "batch"_a, "scale"_a,
        "threshold"_a);
  m.def("rope", kReplayable<rope>, "x"_a, "table"_a, "head_dim"_a = 0);
  m.def("position_scales", kReplayable<position_scales>, "batch"_a, "beta"_a, "period"_a);
  m.def("shared_attention", kReplayable<shared_attention>, "q"_a, "batch"_a, "cache"_a, "layer"_a, "scale"_a,
        "rows"_a);
  m.def("short_conv", kReplayable<short_conv>, "x"_a, "weight"_a, "bias"_a, "silu"_a, "batch"_a, "cache"_a,
        "layer"_a);
  m.def("gated_delta_rule", kReplayable<gated_delta_rule>, "qkv"_a, "a"_a, "b"_a, "a_log"_a, "dt_bias"_a,
        "key_heads"_a, "key_dim"_a, "batch"_a, "cache"_a, "layer"_a);
  m.def("attention", kReplayable<attention>, "q"_a, "k"_a, "v"_a, "batch"_a, "cache"_a, "layer"_a,
        "head_dim"_a, "scale"_a, "window"_a = 0);
  m.def("bidirectional_attention", bidirectional_attention, "q"_a, "k"_a, "v"_a, "batch"_a, "head_dim"_a,
        "scale"_a, "window"_a = 0, "bias"_a = py::none());

  py::class_<Recording>(m, "Recording")
      .def(py::init([](const py::function& forward, const std::optional<py::function>& caller) {
             return std::make_unique<Recording>(
                 [&] { return forward().cast<Tensor>(); },
                 [&] { return caller ? std::string(py::str((*caller)())) : ""; });
           }),
           "forward"_a, "caller"_a = py::none())
      .def_property_readonly("obstacle", &Recording::obstacle)
      .def("take_result", &Recording::take_result)
      .def_property_readonly("complete", &Recording::complete)
      .def("replay", &Recording::replay, "batch"_a, "cache"_a);
}

void bind_sampling(py::module_& m) {
  py::class_<Sampler>(m, "Sampler")
      .def(py::init<double, int64_t, double, double, uint64_t, uint64_t>(), "temperature"_a, "top_k"_a,
           "top_p"_a, "min_p"_a, "seed"_a, "stream"_a);
  m.def("choose_tokens", choose_tokens, "logits"_a, "draws"_a);
  m.def("token_probabilities", token_probabilities, "logits"_a, "row"_a, "sampler"_a);
  m.def("log_normalizers", log_normalizers, "logits"_a, "rows"_a);
  m.def("top_tokens", top_tokens, "logits"_a, "row"_a, "count"_a);
}

}  // namespace

void bind_sequences(py::module_& m) {
  bind_cache(m);
  bind_batch(m);
  bind_sampling(m);
}

}  // namespace budwood::bindings
