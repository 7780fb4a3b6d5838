"""Kernels for blocks whose channels fit in one tile. The hidden values stay in registers, and may have any width."""

from dataclasses import dataclass
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from wmcg_nnunet.ops.block.triton_gelu import compute_gelu_and_slope
from wmcg_nnunet.ops.block.triton_weights import FoldedWeights, get_padded_channel_count

MIN_HIDDEN_MULTIPLE = 32
WEIGHT_GRAD_WARPS = 4096  # enough to fill a GPU; more would only add partial sums


@triton.jit
def _get_tile_offsets(
    sample: tl.tensor, v: tl.tensor, c: tl.tensor, voxels: tl.tensor, CHANNELS: tl.constexpr
) -> tuple:
    """Return a tile's offsets and mask. The voxel indices `v` and channel indices `c` lie on different axes."""
    return sample * CHANNELS * voxels + (c * voxels + v), (v < voxels) & (c < CHANNELS)


@triton.jit
def _load_tile(
    volume: tl.tensor, sample: tl.tensor, v: tl.tensor, c: tl.tensor, voxels: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    offsets, in_bounds = _get_tile_offsets(sample, v, c, voxels, CHANNELS)
    return tl.load(volume + offsets, in_bounds, 0.0)


@triton.jit
def _apply_mask(tile: tl.tensor, mask: tl.tensor, v: tl.tensor, voxels: tl.tensor) -> tl.tensor:
    if mask is not None:
        tile = tl.where(tl.load(mask + v, v < voxels, 0.0) != 0, tile, 0.0)
    return tile


@triton.jit
def _load_weights(
    expand: tl.tensor, bias: tl.tensor, compress: tl.tensor, sample: tl.tensor, unit: tl.tensor, hidden: tl.tensor,
    CP: tl.constexpr, COP: tl.constexpr,
) -> tuple:  # fmt: skip
    """Load the rows of `expand`, `bias` and `compress` for the hidden units `unit`."""
    expand += sample * hidden * CP
    w1 = tl.load(expand + unit[:, None] * CP + tl.arange(0, CP)[None, :])
    w2 = tl.load(compress + unit[:, None] * COP + tl.arange(0, COP)[None, :])
    return w1, tl.load(bias + sample * hidden + unit), w2


@triton.jit
def forward_kernel(
    y: tl.tensor, expand: tl.tensor, bias: tl.tensor, compress: tl.tensor, b2: tl.tensor, residual: tl.tensor,
    mask: tl.tensor, out: tl.tensor, voxels: tl.tensor, hidden: tl.tensor, C: tl.constexpr, CP: tl.constexpr,
    CO: tl.constexpr, COP: tl.constexpr, VOXELS: tl.constexpr, HIDDEN_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are (voxels, channels), and each warp processes separate voxels."""
    dtype: tl.constexpr = y.dtype.element_ty
    sample = tl.program_id(1).to(tl.int64)
    v = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)[:, None]
    o = tl.arange(0, COP)[None, :]
    values = _load_tile(y, sample, v, tl.arange(0, CP)[None, :], voxels, C)
    update = tl.zeros((VOXELS, COP), tl.float32) + tl.load(b2 + o, o < CO, 0.0)
    for start in range(0, hidden, HIDDEN_TILE):
        w1, b1, w2 = _load_weights(expand, bias, compress, sample, start + tl.arange(0, HIDDEN_TILE), hidden, CP, COP)
        h = tl.dot(values, tl.trans(w1), tl.broadcast_to(b1[None, :], (VOXELS, HIDDEN_TILE)))
        activation, _ = compute_gelu_and_slope(h, 0.5)
        update = tl.dot(activation.to(dtype), w2, update)
    offsets, in_bounds = _get_tile_offsets(sample, v, o, voxels, CO)
    tl.store(
        out + offsets,
        (_apply_mask(update, mask, v, voxels) + tl.load(residual + offsets, in_bounds, 0.0)).to(dtype),
        in_bounds,
    )


@triton.jit
def weight_grad_kernel(
    y: tl.tensor, expand: tl.tensor, bias: tl.tensor, compress: tl.tensor, grad: tl.tensor, mask: tl.tensor,
    sums: tl.tensor, voxels: tl.tensor, hidden: tl.tensor, C: tl.constexpr, CP: tl.constexpr, CO: tl.constexpr,
    COP: tl.constexpr, UNITS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are (channels, voxels), and each warp processes separate hidden units, so each GELU is computed once.

    The units are the fastest grid axis, so programs that read the same voxels run together and share the L2 cache.
    """
    dtype: tl.constexpr = y.dtype.element_ty
    sample = tl.program_id(2).to(tl.int64)
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    c = tl.arange(0, CP)
    o = tl.arange(0, COP)
    w1, b1, w2 = _load_weights(expand, bias, compress, sample, unit, hidden, CP, COP)
    sum_w1 = tl.zeros((UNITS, CP), tl.float32)
    sum_w2 = tl.zeros((UNITS, COP), tl.float32)
    sum_b1 = tl.zeros((UNITS, 8), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(voxels, RUN), tl.num_programs(1)):
        v = tile * RUN + tl.arange(0, RUN)[None, :]
        values = _load_tile(y, sample, v, c[:, None], voxels, C)
        grad_out = _load_tile(grad, sample, v, o[:, None], voxels, CO)
        h = tl.dot(w1, values, tl.broadcast_to(b1[:, None], (UNITS, RUN)))
        activation, slope = compute_gelu_and_slope(
            h, 0.5 if mask is None else 0.5 * tl.load(mask + v, v < voxels, 0.0).to(tl.float32)
        )
        grad_h = (tl.dot(w2, grad_out) * slope).to(dtype)
        sum_w1 = tl.dot(grad_h, tl.trans(values), sum_w1)
        sum_w2 = tl.dot(activation.to(dtype), tl.trans(grad_out), sum_w2)
        # Sum the rounded values, as sum_w1 does, so that y's mean cancels between the two sums.
        sum_b1 = tl.dot(grad_h, tl.full((RUN, 8), 0.125, tl.float32).to(dtype), sum_b1)
    sums += (sample * tl.num_programs(1) + tl.program_id(1)) * hidden * (C + 1 + CO)
    tl.store(sums + unit[:, None] * C + c[None, :], sum_w1, (c < C)[None, :])
    tl.store(sums + hidden * C + unit, tl.sum(sum_b1, 1))
    tl.store(sums + hidden * (C + 1) + unit[:, None] * CO + o[None, :], sum_w2, (o < CO)[None, :])


@triton.jit
def input_grad_kernel(
    y: tl.tensor, expand: tl.tensor, bias: tl.tensor, compress: tl.tensor, grad: tl.tensor, mask: tl.tensor,
    correction: tl.tensor, grad_y: tl.tensor, grad_b2: tl.tensor, voxels: tl.tensor, hidden: tl.tensor,
    C: tl.constexpr, CP: tl.constexpr, CO: tl.constexpr, COP: tl.constexpr, VOXELS: tl.constexpr,
    HIDDEN_TILE: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = y.dtype.element_ty
    sample = tl.program_id(1).to(tl.int64)
    v = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)[:, None]
    c = tl.arange(0, CP)[None, :]
    o = tl.arange(0, COP)
    values = _load_tile(y, sample, v, c, voxels, C)
    grad_out = _load_tile(grad, sample, v, o[None, :], voxels, CO)
    partial_sum = tl.sum(_apply_mask(grad_out.to(tl.float32), mask, v, voxels), 0)
    tl.store(grad_b2 + (sample * tl.num_programs(0) + tl.program_id(0)) * CO + o, partial_sum, o < CO)
    correction += 2 * sample * C + c
    result = tl.load(correction, c < C, 0.0) + tl.load(correction + C, c < C, 0.0) * values
    for start in range(0, hidden, HIDDEN_TILE):
        w1, b1, w2 = _load_weights(expand, bias, compress, sample, start + tl.arange(0, HIDDEN_TILE), hidden, CP, COP)
        h = tl.dot(values, tl.trans(w1), tl.broadcast_to(b1[None, :], (VOXELS, HIDDEN_TILE)))
        _, slope = compute_gelu_and_slope(h, 0.5)
        result = tl.dot((tl.dot(grad_out, tl.trans(w2)) * slope).to(dtype), w1, result)
    offsets, in_bounds = _get_tile_offsets(sample, v, c, voxels, C)
    tl.store(grad_y + offsets, _apply_mask(result, mask, v, voxels).to(dtype), in_bounds)


def get_hidden_multiple(max_channels: int) -> int:
    """Return the multiple to which the hidden width is padded.

    The compiler assigns separate rows to each warp only if a product has at least as many rows as columns.
    """
    return max(MIN_HIDDEN_MULTIPLE, get_padded_channel_count(max_channels))


def _get_sizes(y: Tensor, folded: FoldedWeights, outputs: int) -> dict[str, int]:
    hidden, padded = folded.expand.shape[1:]
    outputs_padded = folded.compress.shape[1]
    sizes = {"voxels": y.shape[2:].numel(), "hidden": hidden}
    return sizes | {"C": y.shape[1], "CP": padded, "CO": outputs, "COP": outputs_padded}


def get_forward_config(sizes: dict[str, int]) -> triton.Config:
    return triton.Config({"VOXELS": 128, "HIDDEN_TILE": 32}, num_warps=4, num_stages=2)


def get_weight_grad_config(sizes: dict[str, int]) -> triton.Config:
    units = gcd(sizes["hidden"], 128)
    return triton.Config({"UNITS": units, "RUN": 32}, num_warps=units // 16, num_stages=3)


def get_input_grad_config(sizes: dict[str, int]) -> triton.Config:
    warps = 4 if sizes["CP"] + sizes["COP"] <= 96 else 8
    return triton.Config({"VOXELS": 128, "HIDDEN_TILE": 32}, num_warps=warps, num_stages=2)


def forward(y: Tensor, folded: FoldedWeights, b2: Tensor, residual: Tensor, mask: Tensor | None) -> Tensor:
    sizes = _get_sizes(y, folded, len(b2))
    out = y.new_empty(residual.shape)
    config = get_forward_config(sizes)
    tile_count = triton.cdiv(sizes["voxels"], config.kwargs["VOXELS"])
    forward_kernel[tile_count, len(y)](y, *folded[:3], b2, residual, mask, out, **sizes, **config.all_kwargs())
    return out


@dataclass
class Backward:
    """The two stages of the backward pass."""

    y: Tensor
    folded: FoldedWeights
    grad: Tensor
    mask: Tensor | None

    def __post_init__(self) -> None:
        self.sizes = _get_sizes(self.y, self.folded, self.grad.shape[1])
        self.operands = self.y, *self.folded[:3], self.grad, self.mask

    def compute_weight_sums(self) -> list[Tensor]:
        batch = len(self.y)
        hidden = self.sizes["hidden"]
        sizes = self.sizes
        config = get_weight_grad_config(sizes)
        unit_tiles = hidden // config.kwargs["UNITS"]
        tile_count = triton.cdiv(sizes["voxels"], config.kwargs["RUN"])
        partition_count = min(tile_count, triton.cdiv(WEIGHT_GRAD_WARPS, batch * unit_tiles * config.num_warps))
        lengths = [hidden * sizes["C"], hidden, hidden * sizes["CO"]]
        sums = self.y.new_empty((batch, partition_count, sum(lengths)), dtype=torch.float32)
        weight_grad_kernel[unit_tiles, partition_count, batch](*self.operands, sums, **sizes, **config.all_kwargs())
        return list(sums.sum(1).split(lengths, 1))

    def input_grad(self, correction: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of y and b2."""
        config = get_input_grad_config(self.sizes)
        batch = len(self.y)
        tile_count = triton.cdiv(self.sizes["voxels"], config.kwargs["VOXELS"])
        grad_y = torch.empty_like(self.y)
        partial_sums = correction.new_empty(batch * tile_count, self.sizes["CO"])
        input_grad_kernel[tile_count, batch](
            *self.operands, correction, grad_y, partial_sums, **self.sizes, **config.all_kwargs()
        )
        return grad_y, partial_sums.sum(0)
