"""Depthwise convolutions of kernel size 5 on a CPU, with the moments of their output. `cpu_k5_plan` defines the terms.

Stride 1 uses Winograd's F(4, 5) along D: eight 5x5 convolutions give four planes, in 50 products a voxel, not 125.
While a step computes, it prefetches the source rows and the outputs that come next.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from wmcg_nnunet.ops.depthwise.cpu_k5_plan import (
    FORMS,
    KERNEL_SIZE,
    STEP_ROWS,
    WINOGRAD_FORM,
    WINOGRAD_PLANES,
    Plan,
    create_plan,
)
from wmcg_nnunet.ops.numba_support.simd import RUN_VOXELS
from wmcg_nnunet.ops.numba_support.threads import (
    allocate_workspace,
    get_worker_count,
    jit_helper,
    jit_kernel,
    run_partitions,
)
from wmcg_nnunet.ops.numba_support.vectors import (
    CACHE_LINE_VALUES,
    Lanes,
    create_zero_vector,
    emit_load,
    emit_multiply_add,
    emit_pointer,
    emit_store,
    load_vector,
    prefetch_line,
    select_lanes,
    store_vector,
)

WINOGRAD_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # the eighth is infinity


def _create_weight_transform() -> Tensor:
    """Return the matrix that evaluates a kernel's polynomial at each point, over the point's Lagrange denominator."""
    points = np.array(WINOGRAD_POINTS)
    denominators = (points[:, None] - points + np.eye(len(points))).prod(1)
    rows = np.vander(points, KERNEL_SIZE, increasing=True) / denominators[:, None]
    return torch.from_numpy(np.vstack([rows, np.eye(KERNEL_SIZE)[-1]]))


WEIGHT_TRANSFORM = _create_weight_transform()


@jit_helper
def _transform_source(x: tuple) -> tuple:
    """Return the Winograd components of eight planes. Opposite points share their even and their odd terms."""
    even_1 = x[2] + x[6] - 4.25 * x[4]
    odd_1 = x[1] + x[5] - 4.25 * x[3]
    even_2 = x[6] + 0.25 * x[2] - 1.25 * x[4]
    odd_2 = 0.5 * x[1] - 2.5 * x[3] + 2 * x[5]
    even_half = x[6] + 4 * x[2] - 5 * x[4]
    odd_half = 2 * x[1] - 2.5 * x[3] + 0.5 * x[5]
    return (
        x[6] - x[0] + 5.25 * (x[2] - x[4]),
        even_1 + odd_1,
        even_1 - odd_1,
        even_2 + odd_2,
        even_2 - odd_2,
        even_half + odd_half,
        even_half - odd_half,
        x[7] - x[1] + 5.25 * (x[3] - x[5]),
    )


@jit_helper
def _transform_results(x: tuple) -> tuple:
    """Return the four output planes of eight Winograd components."""
    sums = x[1] + x[2], x[3] + x[4], x[5] + x[6]
    differences = x[1] - x[2], x[3] - x[4], x[5] - x[6]
    return (
        x[0] + sums[0] + sums[1] + sums[2],
        differences[0] + 2 * differences[1] + 0.5 * differences[2],
        sums[0] + 4 * sums[1] + 0.25 * sums[2],
        x[7] + differences[0] + 8 * differences[1] + 0.125 * differences[2],
    )


@jit_helper
def _load_planes(array: np.ndarray, index: int, stride: int, valid_bits: int, lanes: Lanes) -> tuple:
    """Load a vector from each of eight planes. A plane whose bit is not in `valid_bits` gives zeros."""
    zero = create_zero_vector(lanes)
    return (
        load_vector(array, index, lanes) if valid_bits & 1 else zero,
        load_vector(array, index + stride, lanes) if valid_bits & 2 else zero,
        load_vector(array, index + 2 * stride, lanes) if valid_bits & 4 else zero,
        load_vector(array, index + 3 * stride, lanes) if valid_bits & 8 else zero,
        load_vector(array, index + 4 * stride, lanes) if valid_bits & 16 else zero,
        load_vector(array, index + 5 * stride, lanes) if valid_bits & 32 else zero,
        load_vector(array, index + 6 * stride, lanes) if valid_bits & 64 else zero,
        load_vector(array, index + 7 * stride, lanes) if valid_bits & 128 else zero,
    )


@intrinsic
def _convolve_run(
    _: Any, results: Any, result_index: Any, buffer: Any, buffer_index: Any, weights: Any, weight_index: Any,
    kernel_rows: Any, first_row: Any, end_row: Any, form_index: Any, lanes: Any,
) -> Any:  # fmt: skip
    """Write to `results` the run that sums `kernel_rows[first_row:end_row]`. Each source voxel is loaded once a row."""
    lane_count = len(lanes)

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        result_start = emit_pointer(context, builder, results, *args[0:2])
        buffer_start = emit_pointer(context, builder, buffer, *args[2:4])
        weight_start = emit_pointer(context, builder, weights, *args[4:6])
        index = args[7].type
        zero = ir.VectorType(ir.FloatType(), lane_count)(None)
        for number, form in enumerate(FORMS):
            terms = sorted((*pair, voxel) for voxel in range(RUN_VOXELS) for pair in form.list_taps(voxel))
            with builder.if_then(builder.icmp_signed("==", args[9], index(number))):
                sums = [cgutils.alloca_once_value(builder, zero) for _ in range(RUN_VOXELS)]
                with cgutils.for_range(builder, args[8], args[7]) as loop:
                    offsets = emit_pointer(context, builder, kernel_rows, args[6], builder.mul(loop.index, index(2)))
                    row = builder.gep(buffer_start, [builder.load(offsets)])
                    row_weights = builder.gep(weight_start, [builder.load(builder.gep(offsets, [index(1)]))])
                    taps = [emit_load(builder, row_weights, lane_count, tap) for tap in range(KERNEL_SIZE)]
                    for column, tap, voxel in terms:
                        value = emit_load(builder, row, lane_count, column)
                        total = emit_multiply_add(builder, builder.load(sums[voxel]), value, taps[tap])
                        builder.store(total, sums[voxel])
                for voxel, total in enumerate(sums):
                    emit_store(builder, builder.load(total), result_start, voxel)

    indexed_arrays = results, types.intp, buffer, types.intp, weights, types.intp
    return types.void(*indexed_arrays, kernel_rows, types.intp, types.intp, types.intp, lanes), generate_code


@jit_helper
def _get_index(volume: np.ndarray, sample: int, d: int, h: int, w: int) -> int:
    _, depth, height, width, channels = volume.shape
    return (((sample * depth + d) * height + h) * width + w) * channels


@jit_helper
def _fill_half(
    buffer: np.ndarray, half: int, source: np.ndarray, corner: tuple, block_count: int, plan: Plan, lanes: Lanes
) -> None:
    """Copy `STEP_ROWS` zero-padded rows from `corner` (sample, d, h, w, channel), transformed if the stride is 1."""
    sample, d0, h0, w0, channel = corner
    _, depth, height, width, _ = source.shape
    source_stride = _get_index(source, 0, 1, 0, 0)
    buffer_stride = STEP_ROWS * plan.buffer_columns * len(lanes)
    plane_bits = 0
    for plane in range(plan.buffer_planes):
        plane_bits |= (0 <= d0 + plane < depth) << plane
    for row in range(STEP_ROWS):
        for column in range(plan.buffer_columns):
            valid_bits = plane_bits if 0 <= h0 + row < height and 0 <= w0 + column < width else 0
            source_index = _get_index(source, sample, d0, h0 + row, w0 + column) + channel
            index = half * plan.buffer_planes * buffer_stride + (row * plan.buffer_columns + column) * len(lanes)
            for _ in range(block_count):
                planes = _load_planes(source, source_index, source_stride, valid_bits, lanes)
                if plan.form_index == WINOGRAD_FORM:
                    planes = _transform_source(planes)
                for plane in range(WINOGRAD_PLANES):  # a fixed count, so that it is unrolled
                    if plane < plan.buffer_planes:
                        store_vector(buffer, index + plane * buffer_stride, planes[plane])
                source_index += len(lanes)
                index += 2 * plan.buffer_planes * buffer_stride


@jit_helper
def _prefetch_lines(array: np.ndarray, start: int, segments: np.ndarray, part: int) -> None:
    for segment in range(np.uintp(segments.shape[1])):
        index = start + segments[np.uintp(part), segment]
        prefetch_line(array, index)
        prefetch_line(array, index + CACHE_LINE_VALUES)


@jit_helper
def _store_run(
    out: np.ndarray, index: int, results: np.ndarray, result_index: int, first_voxel: int, voxel_count: int,
    pivot: Any, lanes: Lanes,
) -> tuple:  # fmt: skip
    """Copy a run to `out`. Return the sums of its deviations from `pivot` and of their squares, from `first_voxel`."""
    deviations = squares = create_zero_vector(lanes)
    for voxel in range(voxel_count):
        value = load_vector(results, result_index + voxel * len(lanes), lanes)
        store_vector(out, index + voxel * out.shape[4], value)
        if voxel >= first_voxel:
            deviation = value - pivot
            deviations = deviations + deviation
            squares = squares + deviation * deviation
    return deviations, squares


@jit_helper
def _store_results(
    out: np.ndarray, sums: np.ndarray, results: np.ndarray, corner: tuple, margin: int, plan: Plan, lanes: Lanes
) -> None:
    """Copy `results` to `out` at `corner`, and add the voxels from the index `margin` of each axis to `sums`."""
    sample, d0, h0, w, channel = corner
    _, depth, height, width, _ = out.shape
    voxel_count = min(RUN_VOXELS, width - w)
    # Summing deviations from a pivot keeps the variance accurate in float32 when the mean is large.
    pivot = load_vector(results, 0, lanes)
    deviations = squares = create_zero_vector(lanes)
    summed_count = 0
    for plane in range(min(plan.plane_count, depth - d0)):
        for row in range(min(plan.row_count, height - h0)):
            index = _get_index(out, sample, d0 + plane, h0 + row, w) + channel
            result_index = (plane * plan.row_count + row) * RUN_VOXELS * len(lanes)
            first_voxel = max(0, margin - w) if min(d0 + plane, h0 + row) >= margin else voxel_count
            if voxel_count - first_voxel == RUN_VOXELS:  # constant bounds remove the branches
                run_sums = _store_run(out, index, results, result_index, 0, RUN_VOXELS, pivot, lanes)
            else:
                run_sums = _store_run(out, index, results, result_index, first_voxel, voxel_count, pivot, lanes)
            deviations = deviations + run_sums[0]
            squares = squares + run_sums[1]
            summed_count += voxel_count - first_voxel
    store_vector(results, len(lanes), deviations)
    store_vector(results, 2 * len(lanes), squares)
    for lane in range(len(lanes)):
        lane_pivot = np.float64(results[lane])
        lane_deviations = np.float64(results[len(lanes) + lane])
        total = lane_deviations + summed_count * lane_pivot
        sums[0, np.uintp(channel + lane)] += total
        sums[1, np.uintp(channel + lane)] += results[2 * len(lanes) + lane] + lane_pivot * (lane_deviations + total)


@jit_helper
def _process_step(
    buffer: np.ndarray, results: np.ndarray, weights: np.ndarray, out: np.ndarray, sums: np.ndarray, corner: tuple,
    block_count: int, source: np.ndarray, next_source_index: int, margin: int, plan: Plan, lanes: Lanes,
) -> None:  # fmt: skip
    """Write the rows of `out` at `corner` (sample, d, h, w, channel)."""
    sample, d, h, w0, channel = corner
    _, _, height, width, _ = out.shape
    run_size = RUN_VOXELS * len(lanes)
    block_size = 2 * plan.buffer_planes * STEP_ROWS * plan.buffer_columns * len(lanes)
    kernel_rows = plan.kernel_rows[h // plan.row_count % 2]
    run_count = (min(plan.column_count, width - w0) + RUN_VOXELS - 1) // RUN_VOXELS
    source_part = 0
    for run in range(run_count):
        w = w0 + run * RUN_VOXELS
        next_index = _get_index(out, sample, d, h, w + RUN_VOXELS) + channel
        if run + 1 == run_count:
            next_index = _get_index(out, sample, d, h + plan.row_count, w0) + channel
        output_part = 0
        for block in range(block_count):
            block_channel = channel + block * len(lanes)
            buffer_index = block * block_size + run * plan.run_columns * len(lanes)
            # Consecutive results read the same plane, which stays in the L1 cache.
            for first_result in range(0, len(plan.bounds) - 1, plan.row_count):
                for result in range(first_result, first_result + min(plan.row_count, height - h)):
                    # Each result prefetches a few lines, because a burst of prefetches would stall.
                    _prefetch_lines(source, next_source_index, plan.source_lines, source_part)
                    _prefetch_lines(out, next_index, plan.output_lines, output_part)
                    source_part += 1
                    output_part += 1
                    _convolve_run(
                        results, result * run_size, buffer, buffer_index, weights, block_channel * weights.shape[1],
                        kernel_rows, plan.bounds[np.uintp(result)], plan.bounds[np.uintp(result + 1)],
                        plan.form_index, lanes,
                    )  # fmt: skip
            if plan.form_index == WINOGRAD_FORM:
                for index in range(0, STEP_ROWS * run_size, len(lanes)):
                    planes = _transform_results(_load_planes(results, index, STEP_ROWS * run_size, 255, lanes))
                    for plane in range(len(planes)):
                        store_vector(results, index + plane * STEP_ROWS * run_size, planes[plane])
            _store_results(out, sums, results, (sample, d, h, w, block_channel), margin, plan, lanes)


@jit_kernel()
def _process_partition(
    worker: int, worker_count: int, source: np.ndarray, weights: np.ndarray, out: np.ndarray, sums: np.ndarray,
    buffers: np.ndarray, results: np.ndarray, margin: int, plan: Plan, lanes: Lanes,
) -> None:  # fmt: skip
    """Volumes are (batch, D, H, W, channels). `sums`, `buffers` and `results` have one entry per worker."""
    batch, depth, height, width, channels = out.shape
    slab_count = (depth + plan.plane_count - 1) // plan.plane_count
    group_count = (channels + plan.group_channels - 1) // plan.group_channels
    strip_count = (width + plan.column_count - 1) // plan.column_count
    step_count = (height + plan.row_count - 1) // plan.row_count
    task_count = batch * strip_count * group_count * slab_count * step_count
    first_task = task_count * worker // worker_count
    buffer = buffers[worker]
    for task in range(first_task, task_count * (worker + 1) // worker_count):
        # Consecutive tiles are neighbors along D, whose shared source planes are still in the cache.
        tile, step = divmod(task, step_count)
        slab = tile % slab_count
        channel = tile // slab_count % group_count * plan.group_channels
        w = tile // (slab_count * group_count) % strip_count * plan.column_count
        sample = tile // (slab_count * group_count * strip_count)
        block_count = min(plan.group_channels, channels - channel) // len(lanes)
        source_d = plan.origin + slab * plan.step_planes
        source_w = plan.origin + w // RUN_VOXELS * plan.run_columns
        has_first_half = step > 0 and task > first_task
        for half in range(step + has_first_half, step + 2):
            corner = sample, source_d, plan.origin + half * STEP_ROWS, source_w, channel
            _fill_half(buffer, half % 2, source, corner, block_count, plan, lanes)
        corner = sample, slab * plan.plane_count, step * plan.row_count, w, channel
        next_source_index = _get_index(source, sample, source_d, plan.origin + (step + 2) * STEP_ROWS, source_w)
        _process_step(
            buffer, results[worker], weights, out, sums[worker, sample], corner, block_count, source,
            next_source_index + channel, margin, plan, lanes,
        )  # fmt: skip


@jit_kernel(parallel=True)
def _process_parallel(
    worker_count: int, source: np.ndarray, weights: np.ndarray, out: np.ndarray, sums: np.ndarray,
    buffers: np.ndarray, results: np.ndarray, margin: int, plan: Plan, lanes: Lanes,
) -> None:  # fmt: skip
    for worker in prange(worker_count):
        _process_partition(
            np.intp(worker), worker_count, source, weights, out, sums, buffers, results, margin, plan, lanes
        )


def convolve(
    source: np.ndarray, weight: Tensor, out: np.ndarray, stride: int, padding: int, transposed: bool, margin: int
) -> Tensor:
    """Write the convolution of `source` to `out`. Both are float32 (batch, D, H, W, channels).

    Args:
        source: The input, whose channel count is a multiple of 8.
        weight: The kernel, of shape (channels, 5, 5, 5).
        out: The output, which also gives the size.
        stride: 1 or 2.
        padding: The padding of the fine grid.
        transposed: Whether `source` is the coarse grid.
        margin: The number of leading planes of each axis that the returned sums exclude.

    Returns:
        The sums of `out` and of its squares, as float64 of shape (2, batch, channels).
    """
    if stride == 1 and transposed:
        return convolve(source, weight.flip(1, 2, 3), out, 1, KERNEL_SIZE - 1 - padding, False, margin)
    batch, *_, channels = source.shape
    lanes = select_lanes(channels)
    plan = create_plan(source.shape[1:], out.shape[1:4], stride, padding, transposed, len(lanes))
    taps = weight.reshape(-1, len(lanes), KERNEL_SIZE, KERNEL_SIZE**2).permute(0, 2, 3, 1).flatten(2)
    if stride == 1:
        taps = WEIGHT_TRANSFORM @ taps.double()
    weights = taps.float().contiguous().view(channels, -1).numpy()
    worker_count = get_worker_count()
    sums = np.zeros((worker_count, batch, 2, channels))
    buffer_size = plan.group_channels * 2 * plan.buffer_planes * STEP_ROWS * plan.buffer_columns
    buffers = allocate_workspace(worker_count, buffer_size)
    results = allocate_workspace(worker_count, (len(plan.bounds) - 1) * RUN_VOXELS * len(lanes))
    results.fill(0)  # rows beyond the volume are transformed too, and denormal values there would be slow
    operands = source, weights, out, sums, buffers, results, margin, plan, lanes
    run_partitions(_process_partition, _process_parallel, worker_count, *operands)
    return torch.from_numpy(sums.sum(0)).transpose(0, 1)
