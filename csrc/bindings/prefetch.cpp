#include <variant>

#include "bindings/bindings.h"
#include "prefetch/prefetcher.h"
#include "prefetch/tensor_batches.h"

namespace budwood::bindings {
namespace {

using Item = std::variant<Tensors, std::shared_ptr<py::object>>;
using ItemPrefetcher = Prefetcher<Item>;

std::function<Item(int64_t)> as_fetch(const py::function& fetch) {
  if (py::isinstance<TensorBatches>(fetch)) return fetch.cast<TensorBatches>();
  return [function = share(fetch)](int64_t index) {
    const py::gil_scoped_acquire gil;
    return share((*function)(index));
  };
}

py::object next_item(ItemPrefetcher& prefetcher) {
  const std::optional<Item> item = prefetcher.next([] {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  });
  if (!item) throw py::stop_iteration();
  return item->index() == 0 ? py::cast(std::get<0>(*item)) : *std::get<1>(*item);
}

}  // namespace

void bind_prefetch(py::module_& m) {
  using namespace py::literals;
  py::class_<TensorBatches>(m, "TensorBatches")
      .def(py::init<const Tensors&, const Tensor&, const Tensor&>(), "tensors"_a, "order"_a, "offsets"_a)
      .def("__len__", &TensorBatches::size)
      .def("__call__", &TensorBatches::operator(), "index"_a);

  py::class_<ItemPrefetcher>(m, "Prefetcher")
      .def(py::init([](const py::function& fetch, int64_t count, int64_t workers, int64_t depth) {
             return std::make_unique<ItemPrefetcher>(as_fetch(fetch), count, workers, depth);
           }),
           "fetch"_a, "count"_a, "workers"_a, "depth"_a)
      .def("__iter__", [](const py::object& self) { return self; })
      .def("__next__", next_item)
      .def("close", &ItemPrefetcher::close);
}

}  // namespace budwood::bindings
