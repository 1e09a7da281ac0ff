#include "ops/step/adapter.h"

#include <algorithm>

#include "runtime/arithmetic.h"
#include "tensor/strided.h"

namespace budwood {
Tensor as_panels(const Tensor& up) {
  const int64_t width = kernels().panel_width;
  const int64_t outputs = up.size(0);
  const int64_t rank = up.size(1);
  Tensor panels = Tensor::empty({ceil_div(outputs, width), rank, width});
  for (int64_t first = 0; first < outputs; first += width) {
    kernels().pack_panel(transposed(row_range(matrix_of(up), first, std::min(width, outputs - first))), rank,
                         panels.data() + first * rank);
  }
  return panels;
}

void LowRank::check_fits(int64_t layer_outputs, int64_t layer_inputs) const {
  require(outputs == layer_outputs && down.size(1) == layer_inputs, Fault::kShape,
          "an adapter for a weight of [", outputs, ", ", down.size(1), "] was applied to one of [",
          layer_outputs, ", ", layer_inputs, "]");
}

Adapter::Adapter(const std::vector<std::tuple<int64_t, Tensor, Tensor, std::optional<Tensor>>>& sites) {
  for (const auto& [site, down, up, gain] : sites) {
    require(down.ndim() == 2 && up.ndim() == 2 && up.size(1) == down.size(0), Fault::kShape,
            "Adapter: factors of shapes ", down.shape(), " and ", up.shape(),
            " are not [rank, in] and [out, rank]");
    if (gain) {
      require(gain->shape() == Dims{up.size(0)}, Fault::kShape, "Adapter: a gain of shape ", gain->shape(),
              " does not fit an up factor of shape ", up.shape());
    }
    const LowRank change = {copy_as(down, DType::kFloat32), as_panels(as_f32(up)),
                            gain ? copy_as(*gain, DType::kFloat32) : Tensor(), up.size(0)};
    require(sites_.emplace(site, change).second, Fault::kArgument, "Adapter: site ", site, " appears twice");
  }
}

const LowRank* Adapter::find(int64_t site) const {
  const auto found = sites_.find(site);
  return found != sites_.end() ? &found->second : nullptr;
}

}  // namespace budwood
