"""The index tables with which `cpu_k5` computes a convolution of stride 1 or 2, or a transposed one of stride 2.

A tile is a few output planes, a range of columns and a group of channels. The kernel moves through it along H in steps.
A step reads `2 * STEP_ROWS` source rows from a ring buffer, of which `STEP_ROWS` are new. The buffer's axes are
(channel block, half of the ring, plane, row, column, lane). A block is one vector of channels. A run is
`RUN_VOXELS` consecutive voxels of one block. A result is a run of one output plane, or of one Winograd component.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from wmcg_nnunet.ops.numba_support.simd import RUN_VOXELS
from wmcg_nnunet.ops.numba_support.vectors import CACHE_LINE_VALUES

KERNEL_SIZE = 5
STEP_ROWS = 4
WINOGRAD_PLANES = 8  # the source planes from which stride 1 computes four output planes


class Form(NamedTuple):
    stride: int
    transposed: bool
    parity: int  # of the padding, if `transposed`
    plane_count: int  # output planes per tile
    max_columns: int  # output columns per tile
    group_channels: int  # channels per tile

    def list_taps(self, output_index: int) -> list[tuple[int, int]]:
        """Return the (source index, tap) pairs of `output_index`, relative to the first source index of a tile."""
        if not self.transposed:
            return [(self.stride * output_index + tap, tap) for tap in range(KERNEL_SIZE)]
        last_index = output_index + KERNEL_SIZE - 1 - self.parity
        return [((last_index - tap) // 2, tap) for tap in range(last_index % 2, KERNEL_SIZE, 2)]

    def count_sources(self, output_count: int) -> int:
        """Return the number of source indices that the first `output_count` output indices read."""
        return 1 + max(source for index in range(output_count) for source, _ in self.list_taps(index))

    def to_source_length(self, output_length: int) -> int:
        return output_length // 2 if self.transposed else output_length * self.stride


# The tile sizes are the fastest that were measured on a CPU with 512 KB of L2 cache.
FORMS = (
    Form(1, False, 0, 4, 48, 64),
    Form(2, False, 0, 2, 16, 32),
    Form(2, True, 0, 2, 48, 64),
    Form(2, True, 1, 2, 48, 64),
)
WINOGRAD_FORM = 0


class Plan(NamedTuple):
    form_index: int
    origin: int  # source coordinate at which the first tile's buffer starts, on each axis
    group_channels: int
    plane_count: int  # output planes per tile
    row_count: int  # output rows per step
    column_count: int  # output columns per tile
    run_columns: int  # source columns between the starts of two runs
    step_planes: int  # source planes between the starts of two tiles
    buffer_planes: int
    buffer_columns: int
    bounds: np.ndarray  # the range of `kernel_rows` of each result, ordered by plane and then by row
    kernel_rows: np.ndarray  # (ring phase, entry, 2): the offsets of a source row in the buffer and of its five weights
    source_lines: np.ndarray  # per result of a step, pairs of cache lines that the next step copies from the source
    output_lines: np.ndarray  # per result of a column of runs, pairs of cache lines that the next column writes


def _list_line_pairs(counts: Sequence[int], shape: Sequence[int], part_count: int) -> np.ndarray:
    """Return the offset of each pair of cache lines in a box of size `counts`, in an array of `shape` (D, H, W, C).

    The result has `part_count` rows. Evenly spaced offsets are repeated to fill them.
    """
    pair_size = 2 * CACHE_LINE_VALUES
    d, h, w, channel = np.ogrid[: counts[0], : counts[1], : counts[2], : counts[3] : pair_size]
    offsets = np.unique((((d * shape[1] + h) * shape[2] + w) * shape[3] + channel) // pair_size * pair_size)
    padded_count = len(offsets) + -len(offsets) % part_count
    return offsets[np.arange(padded_count) * len(offsets) // padded_count].reshape(part_count, -1)


@lru_cache(256)
def create_plan(
    source_shape: Sequence[int], size: Sequence[int], stride: int, padding: int, transposed: bool, lane_count: int
) -> Plan:
    """Return the `Plan` for a source of `source_shape` (D, H, W, channels) and an output of spatial `size`."""
    form_index = [form[:3] for form in FORMS].index((stride, transposed, padding % 2 if transposed else 0))
    form = FORMS[form_index]
    tile_count = -(-size[2] // form.max_columns)
    column_count = -(-size[2] // (tile_count * RUN_VOXELS)) * RUN_VOXELS
    row_count = 2 * STEP_ROWS if transposed else STEP_ROWS // stride
    buffer_planes = form.count_sources(form.plane_count)
    buffer_columns = form.count_sources(column_count)
    group_channels = min(form.group_channels, source_shape[3])
    if form_index == WINOGRAD_FORM:
        depth_taps = [[(plane, plane)] for plane in range(WINOGRAD_PLANES)]
    else:
        depth_taps = [form.list_taps(plane) for plane in range(form.plane_count)]
    results = [list(product(taps, form.list_taps(row))) for taps in depth_taps for row in range(row_count)]
    (planes, plane_taps), (rows, row_taps) = np.concatenate(results).transpose(1, 2, 0)
    halves = (rows // STEP_ROWS + np.arange(2)[:, None]) % 2
    row_offsets = ((halves * buffer_planes + planes) * STEP_ROWS + rows % STEP_ROWS) * buffer_columns
    weight_offsets = (plane_taps * KERNEL_SIZE + row_taps) * KERNEL_SIZE
    column_results = len(results) * group_channels // lane_count
    source_box = buffer_planes, STEP_ROWS, buffer_columns, group_channels
    output_box = form.plane_count, row_count, RUN_VOXELS, group_channels
    return Plan(
        form_index=form_index,
        origin=(padding + form.parity - KERNEL_SIZE + 1) // 2 if transposed else -padding,
        group_channels=group_channels,
        plane_count=form.plane_count,
        row_count=row_count,
        column_count=column_count,
        run_columns=form.to_source_length(RUN_VOXELS),
        step_planes=form.to_source_length(form.plane_count),
        buffer_planes=buffer_planes,
        buffer_columns=buffer_columns,
        bounds=np.cumsum([0, *map(len, results)]),
        kernel_rows=np.stack(np.broadcast_arrays(row_offsets, weight_offsets), -1).copy() * lane_count,
        source_lines=_list_line_pairs(source_box, source_shape, column_results * column_count // RUN_VOXELS),
        output_lines=_list_line_pairs(output_box, (*size, source_shape[3]), column_results),
    )
