"""Matrix products of a few voxels with a layer's weights, which are packed into panels of two vectors of outputs."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from wmcg_nnunet.ops.numba_support.threads import allocate_workspace, jit_kernel, require_sizes
from wmcg_nnunet.ops.numba_support.vectors import (
    Lanes,
    emit_broadcast,
    emit_load,
    emit_multiply_add,
    emit_pointer,
    emit_store,
)

# The sums of a panel occupy 12 of AVX2's 16 registers.
PANEL_ROWS = 6
PANEL_VECTORS = 2
TRANSPOSED_ROWS = 64  # rows of a panel that are filled together, within the L1 cache


@jit_kernel()
def _fill_panels(panels: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> None:
    panel_count, _, column_count = panels.shape
    for panel in range(panel_count):
        first_output = panel * column_count
        output_count = min(column_count, len(bias) - first_output)
        for column in range(output_count):
            panels[panel, 0, column] = bias[first_output + column]
        for start in range(0, weight.shape[1], TRANSPOSED_ROWS):
            for column in range(np.uintp(output_count)):
                for row in range(np.uintp(start), np.uintp(min(start + TRANSPOSED_ROWS, weight.shape[1]))):
                    panels[panel, row + np.uintp(1), column] = weight[np.uintp(first_output) + column, row]


def pack_panels(weight: Tensor, bias: Tensor, lanes: Lanes) -> np.ndarray:
    """Return (panels, 1 + inputs, outputs per panel), with the bias as the first row and zero-padded outputs."""
    require_sizes(bias.shape, weight.shape[:1])
    column_count = PANEL_VECTORS * len(lanes)
    panel_count = -(-len(weight) // column_count)
    panels = allocate_workspace(panel_count, (1 + weight.shape[1]) * column_count).reshape(
        panel_count, -1, column_count
    )
    panels[-1] = 0
    _fill_panels(panels, *(tensor.detach().float().contiguous().numpy() for tensor in (weight, bias)))
    return panels


@intrinsic
def multiply_panel(_: Any, out: Any, rows: Any, first_row: Any, panels: Any, panel: Any, lanes: Any) -> Any:
    """Apply `panels[panel]` to `PANEL_ROWS` of `rows` from `first_row`, and write its columns to `out`."""
    lane_count = len(lanes)
    column_count = PANEL_VECTORS * lane_count

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        index = args[2].type

        def get_row_length(array_type: types.Array, array: Any) -> Any:
            return builder.extract_value(context.make_array(array_type)(context, builder, array).shape, 1)

        def get_row_pointers(array_type: types.Array, array: Any, column: Any) -> list[Any]:
            length = get_row_length(array_type, array)
            starts = [builder.mul(builder.add(args[2], index(row)), length) for row in range(PANEL_ROWS)]
            return [emit_pointer(context, builder, array_type, array, builder.add(start, column)) for start in starts]

        def load_weights(row: Any) -> list[Any]:
            pointer = builder.gep(panel_start, [builder.mul(row, index(column_count))])
            return [emit_load(builder, pointer, lane_count, vector) for vector in range(PANEL_VECTORS)]

        first_column = builder.mul(args[4], index(column_count))
        panel_length = get_row_length(panels, args[3])
        panel_start = emit_pointer(context, builder, panels, args[3], builder.mul(first_column, panel_length))
        sources = get_row_pointers(rows, args[1], index(-1))  # the first row of a panel is its bias
        biases = load_weights(index(0))
        sums = [[cgutils.alloca_once_value(builder, bias) for bias in biases] for _ in range(PANEL_ROWS)]
        with cgutils.for_range(builder, panel_length, index(1)) as loop:
            weights = load_weights(loop.index)
            for source, row_sums in zip(sources, sums, strict=True):
                value = emit_broadcast(builder, builder.load(builder.gep(source, [loop.index])), lane_count)
                for total, weight in zip(row_sums, weights, strict=True):
                    builder.store(emit_multiply_add(builder, builder.load(total), value, weight), total)
        for target, row_sums in zip(get_row_pointers(out, args[0], first_column), sums, strict=True):
            for vector, total in enumerate(row_sums):
                emit_store(builder, builder.load(total), target, vector)

    return types.void(out, rows, types.intp, panels, types.intp, lanes), generate_code
