"""The forward pass of a narrow block as one kernel. BLAS is slow with few channels, and needs one pass per step."""

from math import gcd

import numpy as np
import torch
from numba import prange
from torch import Tensor

from wmcg_nnunet.ops.block.cpu_gelu import compute_gelu
from wmcg_nnunet.ops.chunks import view_voxel_rows
from wmcg_nnunet.ops.numba_support.panels import PANEL_ROWS, PANEL_VECTORS, multiply_panel, pack_panels
from wmcg_nnunet.ops.numba_support.threads import (
    allocate_workspace,
    get_mask_flags,
    get_worker_count,
    jit_helper,
    jit_kernel,
    require_sizes,
    run_partitions,
)
from wmcg_nnunet.ops.numba_support.vectors import (
    CACHE_LINE_VALUES,
    Lanes,
    load_vector,
    prefetch_line,
    select_lanes,
    store_vector,
)
from wmcg_nnunet.ops.volumes import allocate_volume

TILE_VOXELS = 8 * PANEL_ROWS  # per tile, so that the tile's hidden values stay in the cache


@jit_helper
def _apply_linear(
    out: np.ndarray, rows: np.ndarray, row_count: int, panels: np.ndarray, next_arrays: tuple, next_voxel: int,
    lanes: Lanes,
) -> None:  # fmt: skip
    """Write the layer's output for `rows`, and meanwhile prefetch the tile of `next_arrays` at `next_voxel`."""
    channels = next_arrays[0].shape[2]
    index = next_voxel * channels
    line_count = (channels * PANEL_ROWS - 1) // (CACHE_LINE_VALUES * len(panels)) + 1
    for panel in range(len(panels)):
        for row in range(0, row_count, PANEL_ROWS):
            for _ in range(line_count):
                for array in next_arrays:
                    prefetch_line(array, index)
                index += CACHE_LINE_VALUES
            multiply_panel(out, rows, row, panels, panel, lanes)


@jit_helper
def _normalize_voxel(z: np.ndarray, row: int, y: np.ndarray, index: int, norm: np.ndarray, lanes: Lanes) -> None:
    """`norm` holds the mean, the scale and the shift of each channel."""
    channels = y.shape[2]
    vector_end = channels - channels % len(lanes)
    for c in range(0, vector_end, len(lanes)):
        centered = load_vector(y, index + c, lanes) - load_vector(norm, c, lanes)
        value = centered * load_vector(norm, channels + c, lanes) + load_vector(norm, 2 * channels + c, lanes)
        store_vector(z, row * z.shape[1] + c, value)
    for c in range(vector_end, channels):
        z[row, c] = (y.flat[index + c] - norm[0, c]) * norm[1, c] + norm[2, c]


@jit_helper
def _add_residual(
    out: np.ndarray, residual: np.ndarray, index: int, update: np.ndarray, row: int, lanes: Lanes
) -> None:
    channels = out.shape[2]
    vector_end = channels - channels % len(lanes)
    for c in range(0, vector_end, len(lanes)):
        value = load_vector(residual, index + c, lanes) + load_vector(update, row * update.shape[1] + c, lanes)
        store_vector(out, index + c, value)
    for c in range(vector_end, channels):
        out.flat[index + c] = residual.flat[index + c] + update[row, c]


@jit_helper
def _process_voxels(
    first: int, end: int, y: np.ndarray, norms: np.ndarray, w1_panels: np.ndarray, w2_panels: np.ndarray,
    residual: np.ndarray, mask: np.ndarray, out: np.ndarray, z: np.ndarray, hidden: np.ndarray, update: np.ndarray,
    indices: np.ndarray, lanes: Lanes,
) -> None:  # fmt: skip
    """Process the voxels from `first` to `end`, counted over all samples. A tile gathers only the unmasked ones."""
    _, voxel_count, channels = y.shape
    sample, voxel = divmod(first, voxel_count)
    row_count = 0
    for index in range(first, end):
        if len(mask) == 0 or mask[voxel]:
            _normalize_voxel(z, row_count, y, index * channels, norms[sample], lanes)
            indices[row_count] = index
            row_count += 1
        else:
            for c in range(out.shape[2]):
                out[sample, voxel, c] = residual[sample, voxel, c]
        voxel += 1
        if voxel == voxel_count:
            sample += 1
            voxel = 0
        if row_count == TILE_VOXELS or index + 1 == end:
            _apply_linear(hidden, z, row_count, w1_panels, (residual, out), indices[0], lanes)
            # Four vectors at once hide the latency of GELU's dependent operations. The last may reach an unused row.
            wide_lanes = lanes + lanes + lanes + lanes
            for start in range(0, row_count * hidden.shape[1], len(wide_lanes)):
                store_vector(hidden, start, compute_gelu(load_vector(hidden, start, wide_lanes)))
            _apply_linear(update, hidden, row_count, w2_panels, (y,), index + 1, lanes)
            for row in range(row_count):
                _add_residual(out, residual, indices[row] * out.shape[2], update, row, lanes)
            row_count = 0


@jit_kernel()
def _forward_partition(
    worker: int, worker_count: int, y: np.ndarray, norms: np.ndarray, w1_panels: np.ndarray, w2_panels: np.ndarray,
    residual: np.ndarray, mask: np.ndarray, out: np.ndarray, z: np.ndarray, hidden: np.ndarray, update: np.ndarray,
    indices: np.ndarray, lanes: Lanes,
) -> None:  # fmt: skip
    total = y.shape[0] * y.shape[1]
    _process_voxels(
        total * worker // worker_count, total * (worker + 1) // worker_count, y, norms, w1_panels, w2_panels, residual,
        mask, out, z[worker], hidden[worker], update[worker], indices[worker], lanes,
    )  # fmt: skip


@jit_kernel(parallel=True)
def _forward_parallel(
    worker_count: int, y: np.ndarray, norms: np.ndarray, w1_panels: np.ndarray, w2_panels: np.ndarray,
    residual: np.ndarray, mask: np.ndarray, out: np.ndarray, z: np.ndarray, hidden: np.ndarray, update: np.ndarray,
    indices: np.ndarray, lanes: Lanes,
) -> None:  # fmt: skip
    for worker in prange(worker_count):
        _forward_partition(
            np.intp(worker), worker_count, y, norms, w1_panels, w2_panels, residual, mask, out, z, hidden, update,
            indices, lanes,
        )  # fmt: skip


def _allocate_tiles(worker_count: int, channels: int) -> np.ndarray:
    tiles = allocate_workspace(worker_count * TILE_VOXELS, channels)
    tiles.fill(0)  # a partial tile also multiplies its unused rows, and denormal values there would be slow
    return tiles.reshape(worker_count, TILE_VOXELS, -1)


def forward(
    y: Tensor,
    mean: Tensor,
    scale: Tensor,
    shift: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    residual: Tensor,
    mask: Tensor | None,
) -> Tensor:
    """Return `w2 @ gelu(w1 @ ((y - mean) * scale + shift) + b1) + b2` where `mask` is not 0, plus `residual`."""
    require_sizes((w1.shape[1], w2.shape[1], *residual.shape), (y.shape[1], len(w1), len(y), len(w2), *y.shape[2:]))
    require_sizes(mean.shape, y.shape[:2])
    lanes = select_lanes(gcd(len(w1), len(w2)) // PANEL_VECTORS)
    out = allocate_volume(y, *residual.shape)
    norms = torch.stack([mean, scale, shift.expand_as(mean)], 1)
    y_rows, residual_rows, norm_rows = (
        tensor.detach().float().contiguous().numpy()
        for tensor in (view_voxel_rows(y), view_voxel_rows(residual), norms)
    )
    panels = pack_panels(w1, b1, lanes), pack_panels(w2, b2, lanes)
    worker_count = get_worker_count()
    tiles = [_allocate_tiles(worker_count, count) for count in (y.shape[1], *(len(p) * p.shape[2] for p in panels))]
    indices = np.zeros((worker_count, TILE_VOXELS), np.intp)
    operands = y_rows, norm_rows, *panels, residual_rows, get_mask_flags(mask), view_voxel_rows(out).numpy()
    run_partitions(_forward_partition, _forward_parallel, worker_count, *operands, *tiles, indices, lanes)
    return out
