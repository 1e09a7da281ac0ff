// Batches, the KV cache, the operations that read them, and sampling.
#include "bindings/bindings.h"
#include "kv/cache.h"
#include "ops/layers/attention.h"
#include "ops/layers/embedding.h"
#include "ops/layers/rope.h"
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
  py::class_<KVPage>(m, "KVPage").def_property_readonly("holders", [](const KVPage& page) {
    return page.memory.use_count();
  });

  py::class_<KVSequence, std::shared_ptr<KVSequence>>(m, "KVSequence")
      .def_property_readonly("length", &KVSequence::length)
      .def("pages_needed", &KVSequence::pages_needed, "tokens"_a)
      .def("truncate", &KVSequence::truncate, "length"_a)
      .def("fork", &KVSequence::fork)
      .def("page", &KVSequence::page, "index"_a)
      .def("append_page", &KVSequence::append_page, "page"_a);

  py::class_<KVCache>(m, "KVCache")
      .def(py::init<int64_t, int64_t, int64_t, DType, int64_t>(), "layers"_a, "kv_heads"_a, "head_dim"_a,
           "dtype"_a, "max_bytes"_a)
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
                    OptionalList<int64_t>, OptionalList<int64_t>, OptionalList<std::shared_ptr<Adapter>>>(),
           "tokens"_a, py::kw_only(), "sequences"_a = py::none(), "starts"_a = py::none(),
           "logit_rows"_a = py::none(), "adapters"_a = py::none())
      .def_property_readonly("tokens", [](const Batch& b) { return index_tensor(b.tokens()); })
      .def_property_readonly("positions", [](const Batch& b) { return index_tensor(b.positions()); })
      .def_property_readonly("offsets", [](const Batch& b) { return index_tensor(b.offsets()); })
      .def_property_readonly("logit_rows", [](const Batch& b) { return index_tensor(b.logit_rows()); })
      .def("__len__", &Batch::size)
      .def("adapts", &Batch::adapts, "site"_a)
      .def("commit", &Batch::commit);

  m.def("embed_tokens", kReplayable<embed_tokens>, "weight"_a, "batch"_a, "site"_a);
  m.def("embed_positions", kReplayable<embed_positions>, "weight"_a, "batch"_a, "site"_a);
  m.def("select_logit_rows", kReplayable<select_logit_rows>, "x"_a, "batch"_a);
  m.def("rotary_table", kReplayable<rotary_table>, "frequencies"_a, "batch"_a, "scale"_a);
  m.def("rope", kReplayable<rope>, "x"_a, "table"_a);
  m.def("attention", kReplayable<attention>, "q"_a, "k"_a, "v"_a, "batch"_a, "cache"_a, "layer"_a,
        "head_dim"_a, "scale"_a, "window"_a = 0);
  m.def("bidirectional_attention", bidirectional_attention, "q"_a, "k"_a, "v"_a, "batch"_a, "head_dim"_a,
        "scale"_a, "window"_a = 0, "bias"_a = py::none());

  py::class_<Recording>(m, "Recording")
      .def(py::init([](const py::function& forward) {
             return std::make_unique<Recording>([&] { return forward().cast<Tensor>(); });
           }),
           "forward"_a)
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
