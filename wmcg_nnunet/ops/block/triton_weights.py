"""The fused block's small kernels, which fold the norm into the weights and unfold it from their gradients.

With per-sample weights, the large kernels multiply y without normalizing it. The bias cancels the mean through the
same rounded weights, so a large mean causes no loss of precision.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

UNITS = tl.constexpr(32)  # hidden units of one program
CHANNELS = tl.constexpr(64)


class FoldedWeights(NamedTuple):
    """Weights with the norm folded in. They are zero-padded, so that the large kernels load them without masks."""

    expand: Tensor  # (batch, hidden, channels)
    bias: Tensor  # (batch, hidden), float32
    compress: Tensor  # (hidden, output channels)
    statistics: Tensor  # (batch, 2, channels), float32 and unpadded: the mean and the reciprocal standard deviation


@triton.jit(do_not_specialize=["batch"])
def fold_kernel(
    moments: tl.tensor, gamma: tl.tensor, beta: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor,
    expand: tl.tensor, bias: tl.tensor, compress: tl.tensor, statistics: tl.tensor, eps: tl.tensor, batch: tl.tensor,
    hidden: tl.tensor, channels: tl.tensor, padded: tl.tensor, outputs: tl.tensor, outputs_padded: tl.tensor,
) -> None:  # fmt: skip
    sample = tl.program_id(1).to(tl.int64)
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    row = sample * tl.num_programs(0) * UNITS + unit
    is_valid_unit = (unit < hidden)[:, None]
    offset = tl.zeros((UNITS, CHANNELS), tl.float32)
    for start in range(0, padded, CHANNELS):
        c = start + tl.arange(0, CHANNELS)
        exact_mean = tl.load(moments + sample * channels + c, c < channels, 0.0)
        variance = tl.load(moments + (batch + sample) * channels + c, c < channels, 1.0) - exact_mean * exact_mean
        mean = exact_mean.to(tl.float32)
        rstd = tl.rsqrt(tl.maximum(variance.to(tl.float32), 0.0) + eps)
        if tl.program_id(0) == 0:
            tl.store(statistics + 2 * sample * channels + c, mean, c < channels)
            tl.store(statistics + (2 * sample + 1) * channels + c, rstd, c < channels)
        weight = tl.load(w1 + unit[:, None] * channels + c[None, :], is_valid_unit & (c < channels)[None, :], 0.0)
        rounded = (weight * (tl.load(gamma + c, c < channels, 0.0) * rstd)[None, :]).to(expand.dtype.element_ty)
        tl.store(expand + row[:, None] * padded + c[None, :], rounded, (c < padded)[None, :])
        offset += weight * tl.load(beta + c, c < channels, 0.0)[None, :] - rounded.to(tl.float32) * mean[None, :]
    tl.store(bias + row, tl.sum(offset, 1) + tl.load(b1 + unit, unit < hidden, 0.0))
    if sample == 0:
        for start in range(0, outputs_padded, CHANNELS):
            o = start + tl.arange(0, CHANNELS)[None, :]
            column = tl.load(w2 + o * hidden + unit[:, None], is_valid_unit & (o < outputs), 0.0)
            tl.store(compress + unit[:, None] * outputs_padded + o, column, o < outputs_padded)


@triton.jit(do_not_specialize=["batch"])
def unfold_kernel(
    sum_w1: tl.tensor, sum_b1: tl.tensor, sum_w2: tl.tensor, w1_stride: tl.tensor, b1_stride: tl.tensor,
    w2_stride: tl.tensor, expand: tl.tensor, statistics: tl.tensor, gamma: tl.tensor, beta: tl.tensor, w1: tl.tensor,
    grad_w1: tl.tensor, grad_b1: tl.tensor, grad_w2: tl.tensor, partial_sums: tl.tensor, batch: tl.tensor,
    hidden: tl.tensor, channels: tl.tensor, padded: tl.tensor, outputs: tl.tensor,
) -> None:  # fmt: skip
    """Also write this program's part of four sums per sample and channel to `partial_sums`, for `norm_grad_kernel`."""
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    offsets = unit[:, None] * channels + c[None, :]
    in_bounds = (unit < hidden)[:, None] & (c < channels)[None, :]
    in_w2_bounds = (unit < hidden)[:, None] & (c < outputs)[None, :]
    weight = tl.load(w1 + offsets, in_bounds, 0.0)
    total_w1 = tl.zeros((UNITS, CHANNELS), tl.float32)
    total_w2 = tl.zeros((UNITS, CHANNELS), tl.float32)
    total_b1 = tl.zeros((UNITS,), tl.float32)
    partial_sums += tl.program_id(0).to(tl.int64) * batch * 4 * channels
    for _ in range(batch):
        mean = tl.load(statistics + c, c < channels, 0.0)
        rstd = tl.load(statistics + channels + c, c < channels, 0.0)
        sample_grad_b1 = tl.load(sum_b1 + unit)
        sample_grad_w1 = (tl.load(sum_w1 + offsets, in_bounds, 0.0) - sample_grad_b1[:, None] * mean[None, :]) * rstd[
            None, :
        ]
        folded = tl.load(expand + unit[:, None] * padded + c[None, :], in_bounds, 0.0).to(tl.float32)
        terms = (
            folded * sample_grad_b1[:, None],
            folded * sample_grad_w1,
            weight * sample_grad_b1[:, None],
            weight * sample_grad_w1,
        )
        for i in tl.static_range(4):
            tl.store(partial_sums + i * channels + c, tl.sum(terms[i], 0), c < channels)
        total_w1 += sample_grad_w1
        total_b1 += sample_grad_b1
        total_w2 += tl.load(sum_w2 + unit[:, None] * outputs + c[None, :], in_w2_bounds, 0.0)
        sum_w1 = sum_w1 + w1_stride
        sum_b1 = sum_b1 + b1_stride
        sum_w2 = sum_w2 + w2_stride
        statistics = statistics + 2 * channels
        partial_sums = partial_sums + 4 * channels
        expand += tl.num_programs(0) * UNITS * padded
    scale = tl.load(gamma + c, c < channels, 0.0)
    shift = tl.load(beta + c, c < channels, 0.0)
    tl.store(grad_w1 + offsets, total_w1 * scale[None, :] + total_b1[:, None] * shift[None, :], in_bounds)
    tl.store(grad_w2 + c[None, :] * hidden + unit[:, None], total_w2, in_w2_bounds)
    if tl.program_id(1) == 0:
        tl.store(grad_b1 + unit, total_b1, unit < hidden)


@triton.jit(do_not_specialize=["batch", "tile_count"])
def norm_grad_kernel(
    partial_sums: tl.tensor, statistics: tl.tensor, correction: tl.tensor, grad_gamma: tl.tensor, grad_beta: tl.tensor,
    inverse_count: tl.tensor, batch: tl.tensor, tile_count: tl.tensor, channels: tl.tensor,
) -> None:  # fmt: skip
    c = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    total_gamma = tl.zeros((CHANNELS,), tl.float32)
    total_beta = tl.zeros((CHANNELS,), tl.float32)
    for sample in range(batch):
        shift = tl.zeros((CHANNELS,), tl.float32)
        slope = tl.zeros((CHANNELS,), tl.float32)
        for start in range(0, tile_count, UNITS):
            tile = start + tl.arange(0, UNITS)[:, None]
            offsets = (tile * batch + sample) * 4 * channels + c[None, :]
            in_bounds = (tile < tile_count) & (c < channels)[None, :]
            shift += tl.sum(tl.load(partial_sums + offsets, in_bounds, 0.0), 0)
            slope += tl.sum(tl.load(partial_sums + offsets + channels, in_bounds, 0.0), 0)
            total_beta += tl.sum(tl.load(partial_sums + offsets + 2 * channels, in_bounds, 0.0), 0)
            total_gamma += tl.sum(tl.load(partial_sums + offsets + 3 * channels, in_bounds, 0.0), 0)
        sample_offsets = 2 * sample * channels + c
        slope *= -inverse_count * tl.load(statistics + sample_offsets + channels, c < channels, 0.0)
        shift = -inverse_count * shift - slope * tl.load(statistics + sample_offsets, c < channels, 0.0)
        tl.store(correction + sample_offsets, shift, c < channels)
        tl.store(correction + sample_offsets + channels, slope, c < channels)
    tl.store(grad_gamma + c, total_gamma, c < channels)
    tl.store(grad_beta + c, total_beta, c < channels)


def get_padded_channel_count(channels: int) -> int:
    return max(16, triton.next_power_of_2(channels))


def fold_norm(y: Tensor, moments: Tensor, eps: float, weights: list[Tensor], hidden_multiple: int) -> FoldedWeights:
    """Fold the norm into the weights. `weights` are gamma, beta, w1, b1 and w2, contiguous and in float32."""
    batch, channels = y.shape[:2]
    outputs, hidden = weights[4].shape
    padded_hidden = triton.cdiv(hidden, hidden_multiple) * hidden_multiple
    padded = get_padded_channel_count(channels)
    outputs_padded = get_padded_channel_count(outputs)
    bias = y.new_empty((batch, padded_hidden), dtype=torch.float32)
    statistics = y.new_empty((batch, 2, channels), dtype=torch.float32)
    folded = FoldedWeights(
        y.new_empty(batch, padded_hidden, padded), bias, y.new_empty(padded_hidden, outputs_padded), statistics
    )
    fold_kernel[padded_hidden // UNITS.value, batch](
        moments.contiguous(), *weights, *folded, eps, batch, hidden, channels, padded, outputs, outputs_padded
    )
    return folded


def unfold_gradients(
    sums: list[Tensor], folded: FoldedWeights, weights: list[Tensor], voxel_count: int
) -> tuple[Tensor, list[Tensor]]:
    """Return the norm's correction, of shape (batch, 2, channels), and the gradients of `weights`.

    `sums` holds each sample's sums over the voxels of grad_h y^T, grad_h and activation grad^T. The gradient of y is
    `expand^T grad_h + correction[:, 0] + correction[:, 1] * y`.
    """
    gamma, beta, w1, _, w2 = weights
    batch, padded_hidden, padded = folded.expand.shape
    hidden, channels = w1.shape
    grads = [torch.empty_like(weight) for weight in weights]
    tile_count = padded_hidden // UNITS.value
    partial_sums = w1.new_empty(tile_count, batch, 4, channels)
    correction = torch.empty_like(folded.statistics)
    unfold_kernel[tile_count, triton.cdiv(max(channels, len(w2)), CHANNELS.value)](
        *sums,
        *(tensor.stride(0) for tensor in sums),
        folded.expand,
        folded.statistics,
        gamma,
        beta,
        w1,
        *grads[2:],
        partial_sums,
        batch,
        hidden,
        channels,
        padded,
        len(w2),
    )
    norm_grad_kernel[(triton.cdiv(channels, CHANNELS.value),)](
        partial_sums, folded.statistics, correction, *grads[:2], 1 / voxel_count, batch, tile_count, channels
    )
    return correction, grads
