// Compiled once for each instruction set, with BUDWOOD_ISA as its namespace and BUDWOOD_SIMD as its header.
// Nothing here may call an inline function that other units share, the standard library's included: the
// linker could hand this unit's copy, and its instructions, to a CPU that lacks them.
#include "kernels/kernels.h"
#include "kernels/loops/activations.h"
#include "kernels/loops/attention.h"
#include "kernels/loops/bidirectional.h"
#include "kernels/loops/cells.h"
#include "kernels/loops/dots.h"
#include "kernels/loops/feedback.h"
#include "kernels/loops/gemm.h"
#include "kernels/loops/gemv.h"
#include "kernels/loops/layers.h"
#include "kernels/loops/packing.h"
#include "kernels/loops/planes.h"
#include "kernels/loops/quantize.h"
#include "kernels/loops/quantize_bytes.h"
#include "kernels/loops/recurrences.h"
#include "kernels/loops/sampling.h"
#include "kernels/loops/vectors.h"

namespace budwood::BUDWOOD_ISA {

extern const Kernels kTable;
constinit const Kernels kTable = {
    .name = BUDWOOD_ISA_NAME,
    .panel_width = kWidth,
    .tile_rows = kTileRows,
    .tile_format = tile_format,
    .widen = widen,
    .pack_tile = pack_tile,
    .quantize_tile = quantize_tile,
    .quantize_byte_tile = quantize_byte_tile,
    .round_tile = round_tile,
    .pack_panel = pack_panel,
    .encode_panel = encode_panel,
    .round_with_feedback = round_with_feedback,
    .decode_panel = decode_panel,
    .expand_panel = kSplitsInt16 ? nullptr : expand_panel,
    .gemm = gemm,
    .gemv = gemv,
    .dot_rows = dot_rows,
    .dot_table = dot_table,
    .store_kv = store_kv,
    .attend = attend,
    .merge_attention = merge_attention,
    .attend_both_ways = attend_both_ways,
    .activate = activate,
    .activate_backward = activate_backward,
    .normalize = normalize,
    .normalize_backward = normalize_backward,
    .rotate = rotate,
    .adam = adam,
    .delta_step = delta_step,
    .delta_step_backward = delta_step_backward,
    .scale = scale,
    .add_scaled = add_scaled,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .transpose = transpose_matrix,
    .add_products = add_products_of,
    .keep_greater = keep_greater,
    .sum = sum,
    .centered_dot = centered_dot,
    .rescale = rescale,
    .advance_cell = advance_cell,
    .cell_backward = cell_backward,
    .find_first = find_first,
    .weigh = weigh,
    .draw = draw,
};

}  // namespace budwood::BUDWOOD_ISA
