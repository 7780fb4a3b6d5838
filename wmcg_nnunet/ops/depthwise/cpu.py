"""The depthwise ops on a CPU. `cpu_k5` has the convolutions of kernel size 5, and this module's kernel the rest.

It copies a tile of eight channels, with its halo and zero padding, into a buffer that stays in the cache. There every
tap is a fixed offset, whatever the kernel size, the stride or the pass.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from wmcg_nnunet.ops.depthwise import cpu_k5, reference
from wmcg_nnunet.ops.depthwise.cpu_k5_plan import KERNEL_SIZE
from wmcg_nnunet.ops.moments.cpu import moments
from wmcg_nnunet.ops.numba_support.simd import (
    LANES,
    RUN_VOXELS,
    add_products,
    add_weighted,
    copy_voxel,
    create_zero_run,
    load_run,
    store_run,
)
from wmcg_nnunet.ops.numba_support.threads import get_worker_count, jit_kernel, require_sizes, run_partitions
from wmcg_nnunet.ops.volumes import allocate_volume, get_valid_voxel_mask, to_standard_layout

TILE = (8, 8, 24)  # in coarse voxels; the last is a multiple of RUN_VOXELS


class Plan(NamedTuple):
    """The mapping of a tile of coarse voxels to the `source` volume, which is buffered, and to the `other` volume.

    `other` is the output of a convolution, or the coarse input of a weight gradient.
    """

    tile: np.ndarray  # tile size in coarse voxels
    tile_counts: np.ndarray  # number of tiles along each axis
    extent: np.ndarray  # buffer size in source voxels
    origin: int  # source coordinate at which the first tile's buffer starts
    source_stride: int
    other_stride: int
    offsets: np.ndarray  # buffer offset of each tap, grouped by the parity of its voxel in `other`
    groups: np.ndarray  # index of the first tap of each parity


@jit_kernel()
def _fill_buffer(buffer: np.ndarray, source: np.ndarray, corner: tuple, lane: int, plan: Plan) -> None:
    """Copy a tile into `buffer`. With stride 2, a row's even voxels come first, so each tap reads contiguous voxels."""
    depth, height, width, channels = source.shape
    stride = plan.source_stride
    zero_offset = len(buffer) - LANES
    d0 = plan.origin + stride * corner[0]
    h0 = plan.origin + stride * corner[1]
    w0 = plan.origin + stride * corner[2]
    column_count = plan.extent[2] // stride
    for parity in range(stride):
        # The range of a row's voxels that lies within the volume.
        first = min(column_count, max(0, (stride - 1 - w0 - parity) // stride))
        last = min(column_count, max(0, (width + stride - 1 - w0 - parity) // stride))
        offset = parity * column_count * LANES
        for d in range(d0, d0 + plan.extent[0]):
            for h in range(h0, h0 + plan.extent[1]):
                row = ((d * height + h) * width + w0 + parity) * channels + lane
                end = last if 0 <= d < depth and 0 <= h < height else first
                for w in range(first):
                    copy_voxel(buffer, offset + w * LANES, buffer, zero_offset)
                for w in range(first, end):
                    copy_voxel(buffer, offset + w * LANES, source, row + w * stride * channels)
                for w in range(end, column_count):
                    copy_voxel(buffer, offset + w * LANES, buffer, zero_offset)
                offset += stride * column_count * LANES


@jit_kernel()
def _process_tile(
    buffer: np.ndarray,
    other: np.ndarray,
    weights: np.ndarray,
    corner: tuple,
    lane: int,
    plan: Plan,
    is_weight_grad: bool,
) -> None:
    """Write the tile's part of `other`. If `is_weight_grad`, read that part instead and accumulate into `weights`."""
    depth, height, width, channels = other.shape
    stride = plan.other_stride
    offsets = plan.offsets
    staging = len(buffer) - (RUN_VOXELS + 1) * LANES
    for group in range(stride**3):
        d0 = stride * corner[0] + group // stride**2
        h0 = stride * corner[1] + group // stride % stride
        w0 = stride * corner[2] + group % stride
        first = plan.groups[group]
        last = plan.groups[group + 1]
        for d in range(min(plan.tile[0], (depth - d0 + stride - 1) // stride)):
            columns = min(plan.tile[2], (width - w0 + stride - 1) // stride)
            for w in range(0, columns, RUN_VOXELS):
                for h in range(min(plan.tile[1], (height - h0 + stride - 1) // stride)):
                    base = ((d * plan.extent[1] + h) * plan.source_stride * plan.extent[2] + w) * LANES
                    offset = (
                        ((d0 + stride * d) * height + h0 + stride * h) * width + w0 + stride * w
                    ) * channels + lane
                    run = create_zero_run()
                    voxel_count = min(RUN_VOXELS, columns - w)
                    if is_weight_grad:
                        store_run(buffer, staging, run)
                        for voxel in range(voxel_count):
                            copy_voxel(buffer, staging + voxel * LANES, other, offset + voxel * channels)
                        run = load_run(buffer, staging)
                        for tap in range(np.uintp(first), np.uintp(last)):
                            add_products(weights, tap * LANES, run, load_run(buffer, base + offsets[tap]))
                        continue
                    for tap in range(np.uintp(first), np.uintp(last)):
                        run = add_weighted(run, load_run(buffer, base + offsets[tap]), weights, tap * LANES)
                    store_run(buffer, staging, run)
                    for voxel in range(RUN_VOXELS):  # a fixed count, so that it is unrolled
                        if voxel < voxel_count:
                            copy_voxel(other, offset + voxel * stride * channels, buffer, staging + voxel * LANES)


@jit_kernel()
def _process_partition(
    worker: int,
    worker_count: int,
    source: np.ndarray,
    other: np.ndarray,
    weights: np.ndarray,
    plan: Plan,
    is_weight_grad: bool,
) -> None:
    """Volumes are (batch, D, H, W, channels), and `weights` is (worker_count or 1, channel blocks, taps * LANES)."""
    buffer_size = (plan.extent[0] * plan.extent[1] * plan.extent[2] + RUN_VOXELS + 1) * LANES
    # Numba aligns the buffer for vector loads. It ends with a staging area for one run, and one voxel of zeros.
    buffer = np.zeros(buffer_size, np.float32)
    tile_sums = np.zeros(weights.shape[2], np.float32)
    block_count = weights.shape[1]
    tiles_per_sample = plan.tile_counts[0] * plan.tile_counts[1] * plan.tile_counts[2]
    task_count = len(source) * tiles_per_sample * block_count
    for task in range(task_count * worker // worker_count, task_count * (worker + 1) // worker_count):
        sample = task // block_count // tiles_per_sample
        index = task // block_count % tiles_per_sample
        block = task % block_count
        row, column = divmod(index, plan.tile_counts[2])
        corner = (
            row // plan.tile_counts[1] * plan.tile[0],
            row % plan.tile_counts[1] * plan.tile[1],
            column * plan.tile[2],
        )
        _fill_buffer(buffer, source[sample], corner, block * LANES, plan)
        _process_tile(
            buffer,
            other[sample],
            tile_sums if is_weight_grad else weights[0, block],
            corner,
            block * LANES,
            plan,
            is_weight_grad,
        )
        if is_weight_grad:
            # Summing by tiles keeps float32 accurate on large volumes.
            for value in range(len(tile_sums)):
                weights[worker, block, value] += tile_sums[value]
                tile_sums[value] = 0


@jit_kernel(parallel=True)
def _process_parallel(
    worker_count: int, source: np.ndarray, other: np.ndarray, weights: np.ndarray, plan: Plan, is_weight_grad: bool
) -> None:
    for worker in prange(worker_count):
        _process_partition(np.intp(worker), worker_count, source, other, weights, plan, is_weight_grad)


@lru_cache(256)
def _create_plan(
    size: Sequence[int], kernel_size: int, stride: int, padding: int, transposed: bool
) -> tuple[Plan, Tensor]:
    """Return the `Plan` for an `other` volume of spatial `size`, and the permutation of the taps."""
    taps = np.indices((kernel_size,) * 3).reshape(3, -1) - padding
    source_stride, other_stride = (1, stride) if transposed else (stride, 1)
    # The offset that each tap reads, relative to the source voxel that corresponds to a coarse voxel.
    source_offsets = -(taps // stride) if transposed else taps
    parity = other_stride ** np.arange(3)[::-1] @ (taps % other_stride)
    coarse = -(-np.array(size) // other_stride)
    tile_multiples = np.array([1, 1, RUN_VOXELS])
    tile_counts = -(-coarse // np.array(TILE))
    tile = -(-coarse // (tile_counts * tile_multiples)) * tile_multiples
    extent = -(-(source_stride * (tile - 1) + np.ptp(source_offsets) + 1) // source_stride) * source_stride
    d, h, w = source_offsets - source_offsets.min()
    offsets = (d * extent[1] + h) * extent[2] + w % source_stride * extent[2] // source_stride + w // source_stride
    order = np.lexsort((offsets, parity)) if transposed else np.arange(len(offsets))
    groups = np.searchsorted(parity[order], np.arange(other_stride**3 + 1))
    plan = Plan(
        tile,
        tile_counts,
        extent,
        int(source_offsets.min()),
        source_stride,
        other_stride,
        offsets[order] * LANES,
        groups,
    )
    return plan, torch.from_numpy(order)


def _to_voxel_array(volume: Tensor) -> np.ndarray:
    """Return float32 (batch, D, H, W, channels), padded to a multiple of `LANES` channels. It copies only if needed."""
    voxels = volume.detach().movedim(1, -1).float()
    channel_padding = -volume.shape[1] % LANES
    return (F.pad(voxels, (0, channel_padding)) if channel_padding else voxels).contiguous().numpy()


def _convolve(
    x: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int], transposed: bool, margin: int = 0
) -> tuple[Tensor, Tensor | None]:
    """Return the convolution, and the sums of `cpu_k5.convolve` if that kernel applies."""
    kernel_size = weight.shape[-1]
    require_sizes(weight.shape, (x.shape[1], 1, *[kernel_size] * 3))
    is_strided = stride == 2 and not transposed
    if kernel_size != KERNEL_SIZE and is_strided and padding == kernel_size // 2 and x.dtype == torch.float32:
        # With so few taps per input voxel, filling this module's buffer costs more than it saves.
        return reference.conv(to_standard_layout(x), weight, stride, padding, size), None
    source = _to_voxel_array(x)
    taps = F.pad(weight.detach().float()[:, 0], (0, 0) * 3 + (0, source.shape[-1] - len(weight)))
    out = allocate_volume(x.new_empty(0, dtype=torch.float32), len(x), source.shape[-1], *size)
    sums = None
    if kernel_size == KERNEL_SIZE and stride <= 2:
        sums = cpu_k5.convolve(source, taps, _to_voxel_array(out), stride, padding, transposed, margin)
    else:
        plan, order = _create_plan(tuple(size), kernel_size, stride, padding, transposed)
        taps = taps.flatten(1)
        taps = (taps[:, order] if transposed else taps).unflatten(0, (1, -1, LANES)).transpose(2, 3).flatten(2)
        operands = source, _to_voxel_array(out), taps.contiguous().numpy(), plan, False
        run_partitions(_process_partition, _process_parallel, get_worker_count(), *operands)
    return out[:, : len(weight)].to(x.dtype), sums


def conv(fine: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int]) -> Tensor:
    return _convolve(fine, weight, stride, padding, size, False)[0]


def conv_transpose(coarse: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int]) -> Tensor:
    return _convolve(coarse, weight, stride, padding, size, True)[0]


def weight_grad(fine: Tensor, coarse: Tensor, stride: int, padding: int, kernel_size: int) -> Tensor:
    require_sizes(coarse.shape[:2], fine.shape[:2])
    plan, _ = _create_plan(tuple(coarse.shape[2:]), kernel_size, stride, padding, False)
    source = _to_voxel_array(fine)
    worker_count = get_worker_count()
    sums = np.zeros((worker_count, source.shape[-1] // LANES, kernel_size**3 * LANES), np.float32)
    run_partitions(
        _process_partition, _process_parallel, worker_count, source, _to_voxel_array(coarse), sums, plan, True
    )
    total = torch.from_numpy(sums).sum(0).unflatten(1, (-1, LANES)).transpose(1, 2)
    return total.reshape(-1, 1, *(kernel_size,) * 3)[: fine.shape[1]]


def conv_add(x: Tensor, weight: Tensor, stride: int, padding: int, addend: Tensor, transposed: bool) -> Tensor:
    return (conv_transpose if transposed else conv)(x, weight, stride, padding, addend.shape[2:]).add_(addend)


def conv_with_moments(
    x: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int], up: bool
) -> tuple[Tensor, Tensor]:
    y, sums = _convolve(x, weight, stride, padding, size, up, margin=int(up))
    y = to_standard_layout(y)
    if sums is None or y.dtype != torch.float32:  # the moments must be those of the rounded values
        return y, moments(y, *get_valid_voxel_mask(y, up))
    return y, sums[..., : len(weight)] / prod(length - up for length in size)
