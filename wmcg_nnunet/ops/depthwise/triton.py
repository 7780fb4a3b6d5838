# The kernels grow tuples in unrolled loops, which mypy reports as a change of type.
# mypy: disable-error-code="assignment"
"""The depthwise ops on tensor cores, in NCDHW memory.

Each row is split into overlapping windows of 16 voxels with a step of 8. Per (depth tap, height tap), the product of
a window and a banded matrix of the width taps gives that window's outputs. A program processes ROWS windows and
iterates over the depth, so each load is used for every depth tap. Sizes are run-time arguments, so a kernel compiles
once per kernel size, stride and padding, not once per shape.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

WINDOW = tl.constexpr(16)
STEP = tl.constexpr(8)
HALO = tl.constexpr(4)  # halo voxels at a window's start; a multiple of 4 keeps the loads 8 bytes wide
WEIGHT_GRAD_PROGRAMS = 4096  # enough to fill a GPU; more would only add partial sums


@triton.jit
def _load_rows(
    volume: tl.tensor, d: tl.tensor, h: tl.tensor, w: tl.tensor, valid: tl.tensor, depth: tl.tensor, height: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:  # fmt: skip
    plane = d + tl.zeros_like(h)  # the interpreter mistypes a broadcast comparison of scalars
    rows = (plane >= 0) & (plane < depth) & (h >= 0) & (h < height) & valid
    offsets = ((plane * height + h) * width)[:, None] + w  # summing before the pointer is added saves registers
    return tl.load(volume + offsets, rows[:, None] & (w >= 0) & (w < width), 0.0)


@triton.jit(do_not_specialize=["channels", "in_d", "in_h", "in_w", "out_d", "out_h", "out_w", "tile_count"])
def conv_kernel(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, addend: tl.tensor, moments: tl.tensor, channels: tl.tensor,
    in_d: tl.tensor, in_h: tl.tensor, in_w: tl.tensor, out_d: tl.tensor, out_h: tl.tensor, out_w: tl.tensor,
    tile_count: tl.tensor, K: tl.constexpr, PAD: tl.constexpr, DOWN: tl.constexpr, UP: tl.constexpr, FLIP: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, PERMUTE: tl.constexpr,
) -> None:  # fmt: skip
    """Compute a convolution of stride DOWN, or the adjoint of one of stride UP. Widths are in units of ALIGN.

    `addend` is added to the result. `moments` receives this program's partial sums of the mean and the mean square.
    """
    FRONT_PADDING: tl.constexpr = UP - 1  # the statistics exclude an up block's first plane of each axis
    TAPS: tl.constexpr = (K + UP - 1) // UP  # per axis, for one parity of the output
    ACTIVE_PLANES: tl.constexpr = (TAPS + DOWN - 1) // DOWN  # number of output planes that depend on one input plane
    OUTPUTS: tl.constexpr = STEP * UP // DOWN
    COLUMNS: tl.constexpr = STEP * UP
    dtype: tl.constexpr = x.dtype.element_ty
    in_w = in_w * ALIGN
    out_w = out_w * ALIGN

    program = tl.program_id(0)
    parity_h = program % UP
    parity_d = program // UP % UP
    tile = program // (UP * UP) % tile_count
    plane = (program // (UP * UP * tile_count)).to(tl.int64)
    x += plane * (in_d * in_h * in_w)
    y += plane * (out_d * out_h * out_w)
    weight += plane % channels * (K * K * K)

    element = tl.arange(0, WINDOW)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    if PERMUTE:  # use the tensor core's element order, which replaces shuffles between threads with moves
        element = element % 8 // 2 * 4 + element // 8 * 2 + element % 2
    element -= HALO
    if UP > 1:
        tap_w = column + PAD - UP * element
        first_d = (parity_d + PAD) % UP + UP * (TAPS - 1)
        first_h = (parity_h + PAD) % UP + UP * (TAPS - 1)
        pad_d = TAPS - 1 - (parity_d + PAD) // UP
        pad_h = TAPS - 1 - (parity_h + PAD) // UP
        direction = -UP
    else:
        tap_w = element + PAD - DOWN * column
        first_d = 0
        first_h = 0
        pad_d = PAD
        pad_h = PAD
        direction = 1
    bands = ()
    for i in tl.static_range(TAPS * TAPS):
        tap_d = first_d + direction * (i // TAPS) + tl.zeros_like(tap_w)
        tap_h = first_h + direction * (i % TAPS) + tl.zeros_like(tap_w)
        in_kernel = (tap_w >= 0) & (tap_w < K) & (tap_d < K) & (tap_h < K)
        tap = (tap_d * K + tap_h) * K + tap_w
        bands += (tl.load(weight + (K * K * K - 1 - tap if FLIP else tap), in_kernel, 0.0).to(dtype),)

    window_count = tl.cdiv(out_w, OUTPUTS)
    row = tile * ROWS + tl.arange(0, ROWS)
    h = row // window_count
    window = row % window_count
    source_w = window[:, None] * STEP - HALO + tl.arange(0, WINDOW)[None, :]
    target_h = UP * h + parity_h
    target_w = window[:, None] * OUTPUTS + column
    is_valid_row = target_h < out_h
    is_valid = is_valid_row[:, None] & (target_w < out_w) & (column < OUTPUTS)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    pending = ()
    for _ in tl.static_range(ACTIVE_PLANES - 1):
        pending += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    for step in range(tl.cdiv(out_d - parity_d, UP) + ACTIVE_PLANES - 1):
        sums = pending + (tl.zeros((ROWS, COLUMNS), tl.float32),)
        for r in tl.static_range(DOWN):
            for j in tl.static_range(TAPS):
                d = DOWN * step + r - pad_d
                rows = _load_rows(x, d, DOWN * h + j - pad_h, source_w, is_valid_row, in_d, in_h, in_w)
                if PERMUTE:
                    rows = rows.reshape(ROWS, 4, 2, 2).permute(0, 2, 1, 3).reshape(ROWS, WINDOW)
                updated = ()
                for age in tl.static_range(ACTIVE_PLANES):
                    if DOWN * (ACTIVE_PLANES - 1 - age) + r < TAPS:
                        updated += (tl.dot(rows, bands[(DOWN * (ACTIVE_PLANES - 1 - age) + r) * TAPS + j], sums[age]),)
                    else:
                        updated += (sums[age],)
                sums = updated
        if step >= ACTIVE_PLANES - 1:
            target_d = UP * (step - ACTIVE_PLANES + 1) + parity_d
            offsets = ((target_d * out_h + target_h) * out_w)[:, None] + target_w
            result = sums[0]
            if addend is not None:
                result += tl.load(addend + plane * (out_d * out_h * out_w) + offsets, is_valid, 0.0)
            rounded = result.to(dtype)
            tl.store(y + offsets, rounded, is_valid)
            if moments is not None:
                value = rounded.to(tl.float32)
                if FRONT_PADDING:
                    value = tl.where(target_d >= FRONT_PADDING, value, 0.0)
                total += value
                squares += value * value
        pending = ()
        for age in tl.static_range(1, ACTIVE_PLANES):
            pending += (sums[age],)
    if moments is not None:
        is_counted = is_valid & (target_h[:, None] >= FRONT_PADDING) & (target_w >= FRONT_PADDING)
        count = ((out_d - FRONT_PADDING) * (out_h - FRONT_PADDING) * (out_w - FRONT_PADDING)).to(tl.float64)
        tl.store(moments + program, tl.sum(tl.where(is_counted, total, 0.0)).to(tl.float64) / count)
        tl.store(
            moments + tl.num_programs(0) + program, tl.sum(tl.where(is_counted, squares, 0.0)).to(tl.float64) / count
        )


@triton.jit(do_not_specialize=["fine_d", "fine_h", "fine_w", "coarse_d", "coarse_h", "coarse_w", "partitions"])
def weight_grad_kernel(
    fine: tl.tensor, coarse: tl.tensor, partial_sums: tl.tensor, fine_d: tl.tensor, fine_h: tl.tensor,
    fine_w: tl.tensor, coarse_d: tl.tensor, coarse_h: tl.tensor, coarse_w: tl.tensor, partitions: tl.tensor,
    K: tl.constexpr, PAD: tl.constexpr, STRIDE: tl.constexpr, HEIGHT_TAPS: tl.constexpr, ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulate window^T @ outputs per (depth tap, height tap). That product's diagonals are the width taps."""
    ACTIVE_PLANES: tl.constexpr = (K + STRIDE - 1) // STRIDE
    OUTPUTS: tl.constexpr = STEP // STRIDE
    GROUPS: tl.constexpr = (K + HEIGHT_TAPS - 1) // HEIGHT_TAPS
    fine_w = fine_w * ALIGN
    coarse_w = coarse_w * ALIGN

    first_h = tl.program_id(0) % GROUPS * HEIGHT_TAPS
    partition_index = tl.program_id(0) // GROUPS
    plane = (partition_index // partitions).to(tl.int64)
    fine += plane * (fine_d * fine_h * fine_w)
    coarse += plane * (coarse_d * coarse_h * coarse_w)
    column = tl.arange(0, STEP)[None, :]
    window_count = tl.cdiv(coarse_w, OUTPUTS)

    sums = ()
    for _ in tl.static_range(K * HEIGHT_TAPS):
        sums += (tl.zeros((WINDOW, STEP), tl.float32),)
    for tile in range(partition_index % partitions, tl.cdiv(coarse_h * window_count, ROWS), partitions):
        row = tile * ROWS + tl.arange(0, ROWS)
        h = row // window_count
        window = row % window_count
        is_valid = h < coarse_h
        source_w = window[:, None] * STEP - HALO + tl.arange(0, WINDOW)[None, :]
        output_w = window[:, None] * OUTPUTS + column
        previous_outputs = ()
        for _ in tl.static_range(ACTIVE_PLANES - 1):
            previous_outputs += (tl.zeros((ROWS, STEP), fine.dtype.element_ty),)
        for step in range(coarse_d + ACTIVE_PLANES - 1):
            outputs = (
                _load_rows(coarse, step, h, output_w, is_valid, coarse_d, coarse_h, coarse_w),
            ) + previous_outputs
            updated = ()
            for j in tl.static_range(HEIGHT_TAPS):
                for r in tl.static_range(STRIDE):
                    d = STRIDE * step + r - PAD
                    source_h = STRIDE * h + first_h + j - PAD
                    rows = tl.trans(_load_rows(fine, d, source_h, source_w, is_valid, fine_d, fine_h, fine_w))
                    for age in tl.static_range((K - r + STRIDE - 1) // STRIDE):
                        updated += (tl.dot(rows, outputs[age], sums[j * K + r * ACTIVE_PLANES + age]),)
            sums = updated
            previous_outputs = ()
            for age in tl.static_range(ACTIVE_PLANES - 1):
                previous_outputs += (outputs[age],)

    tap_w = tl.arange(0, STEP)
    diagonals = tl.minimum(tap_w[:, None] + column * STRIDE + HALO - PAD, WINDOW - 1)
    partial_sums += partition_index.to(tl.int64) * (K * K * K)
    for i in tl.static_range(K * HEIGHT_TAPS):
        tap_d = STRIDE * (i % K % ACTIVE_PLANES) + i % K // ACTIVE_PLANES
        tap_h = first_h + i // K + tl.zeros_like(tap_w)
        taps = tl.sum(tl.where(column < OUTPUTS, tl.gather(sums[i], diagonals, 0), 0.0), 1)
        tl.store(partial_sums + (tap_d * K + tap_h) * K + tap_w, taps, (tap_w < K) & (tap_h < K))


def get_conv_config(down: int, up: int) -> triton.Config:
    return triton.Config({"ROWS": 32, "PERMUTE": False}, num_warps=1, num_stages=1)


def get_weight_grad_config(stride: int) -> triton.Config:
    return triton.Config({"ROWS": 32}, num_warps=1, num_stages=1)


def _get_aligned_sizes(first: Tensor, second: Tensor) -> tuple[list[int], int]:
    """Return both spatial sizes and their alignment. Widths are in units of it, which lets the compiler vectorize."""
    align = 4 if first.shape[4] % 4 == 0 and second.shape[4] % 4 == 0 else 1
    return [n for volume in (first, second) for n in (*volume.shape[2:4], volume.shape[4] // align)], align


def _launch_conv(
    x: Tensor,
    weight: Tensor,
    stride: int,
    padding: int,
    size: Sequence[int],
    transposed: bool,
    addend: Tensor | None = None,
    with_moments: bool = False,
) -> tuple[Tensor, Tensor | None]:
    down = 1 if transposed else stride
    up = stride if transposed else 1
    flip = transposed and stride == 1
    if flip:
        padding = weight.shape[-1] - 1 - padding
    y = x.new_empty((*x.shape[:2], *size))
    config = get_conv_config(down, up)
    row_count = triton.cdiv(size[1], up) * triton.cdiv(size[2], STEP.value * up // down)
    tile_count = triton.cdiv(row_count, config.kwargs["ROWS"])
    partial_sums = x.new_empty((2, *x.shape[:2], tile_count * up * up), dtype=torch.float64) if with_moments else None
    sizes, align = _get_aligned_sizes(x, y)
    # Use only the first grid axis, because the others are limited to 65,535 programs.
    conv_kernel[(x.shape[0] * x.shape[1] * tile_count * up * up,)](
        x.contiguous(),
        weight.float().contiguous(),
        y,
        None if addend is None else addend.contiguous(),
        partial_sums,
        x.shape[1],
        *sizes,
        tile_count,
        weight.shape[-1],
        padding,
        down,
        up,
        flip,
        align,
        **config.all_kwargs(),
    )
    return y, None if partial_sums is None else partial_sums.sum(-1)


def conv(fine: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int]) -> Tensor:
    return _launch_conv(fine, weight, stride, padding, size, transposed=False)[0]


def conv_transpose(coarse: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int]) -> Tensor:
    return _launch_conv(coarse, weight, stride, padding, size, transposed=True)[0]


def conv_add(x: Tensor, weight: Tensor, stride: int, padding: int, addend: Tensor, transposed: bool) -> Tensor:
    return _launch_conv(x, weight, stride, padding, addend.shape[2:], transposed, addend)[0]


def conv_with_moments(
    x: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int], up: bool
) -> tuple[Tensor, Tensor]:
    y, moments = _launch_conv(x, weight, stride, padding, size, up, with_moments=True)
    assert moments is not None
    return y, moments


def weight_grad(fine: Tensor, coarse: Tensor, stride: int, padding: int, kernel_size: int) -> Tensor:
    batch, channels, _, height, width = coarse.shape
    config = get_weight_grad_config(stride)
    tile_count = triton.cdiv(height * triton.cdiv(width, STEP.value // stride), config.kwargs["ROWS"])
    partitions = triton.cdiv(tile_count, triton.cdiv(batch * channels * tile_count, WEIGHT_GRAD_PROGRAMS))
    height_taps = kernel_size if kernel_size <= 5 else 3  # 49 accumulators do not fit in the registers
    partial_sums = fine.new_empty((batch, channels, partitions, *(kernel_size,) * 3), dtype=torch.float32)
    sizes, align = _get_aligned_sizes(fine, coarse)
    weight_grad_kernel[(batch * channels * partitions * triton.cdiv(kernel_size, height_taps),)](
        fine.contiguous(),
        coarse.contiguous(),
        partial_sums,
        *sizes,
        partitions,
        kernel_size,
        padding,
        stride,
        height_taps,
        align,
        **config.all_kwargs(),
    )
    return partial_sums.sum((0, 2)).view(channels, 1, *(kernel_size,) * 3)
