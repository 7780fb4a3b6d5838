"""Kernels for wide blocks, whose volumes are small: one writes the hidden values, and cuBLAS does the rest."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from wmcg_nnunet.ops.block.triton_gelu import compute_gelu_and_slope
from wmcg_nnunet.ops.block.triton_weights import FoldedWeights

HIDDEN_MULTIPLE = 128
FINISH_VOXELS = tl.constexpr(1024)


@triton.jit
def _multiply_tile(
    weights: tl.tensor, volume: tl.tensor, unit: tl.tensor, v: tl.tensor, voxels: tl.tensor, channels: tl.tensor,
    padded: tl.tensor, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((unit.shape[0], v.shape[1]), tl.float32)
    for start in range(0, channels, DEPTH):
        c = start + tl.arange(0, DEPTH)
        rows = tl.load(weights + unit[:, None] * padded + c[None, :], (c < padded)[None, :], 0.0)
        values = tl.load(volume + c[:, None] * voxels + v, (c < channels)[:, None] & (v < voxels), 0.0)
        total = tl.dot(rows, values, total)
    return total


@triton.jit
def hidden_kernel(
    y: tl.tensor, expand: tl.tensor, bias: tl.tensor, compress: tl.tensor, grad: tl.tensor, mask: tl.tensor,
    activation: tl.tensor, grad_h: tl.tensor, grad_b1: tl.tensor, voxels: tl.tensor, hidden: tl.tensor,
    channels: tl.tensor, padded: tl.tensor, outputs: tl.tensor, outputs_padded: tl.tensor, UNITS: tl.constexpr,
    VOXELS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write GELU's output and, if `grad` is given, the gradient of GELU's input."""
    dtype: tl.constexpr = y.dtype.element_ty
    sample = tl.program_id(1).to(tl.int64)
    unit_tile_count = hidden // UNITS
    voxel_tile = tl.program_id(0) // unit_tile_count
    unit = tl.program_id(0) % unit_tile_count * UNITS + tl.arange(0, UNITS)
    v = voxel_tile * VOXELS + tl.arange(0, VOXELS)[None, :]
    expand += sample * hidden * padded
    h = _multiply_tile(expand, y + sample * channels * voxels, unit, v, voxels, channels, padded, DEPTH)
    half = 0.5 if mask is None else 0.5 * tl.load(mask + v, v < voxels, 0.0).to(tl.float32)
    value, slope = compute_gelu_and_slope(h + tl.load(bias + sample * hidden + unit)[:, None], half)
    offsets = sample * hidden * voxels + (unit[:, None] * voxels + v)
    tl.store(activation + offsets, value.to(dtype), v < voxels)
    if grad is not None:
        grad_activation = _multiply_tile(
            compress, grad + sample * outputs * voxels, unit, v, voxels, outputs, outputs_padded, DEPTH
        )
        rounded = (grad_activation * slope).to(dtype)
        tl.store(grad_h + offsets, rounded, v < voxels)
        partial_index = sample * tl.cdiv(voxels, VOXELS) + voxel_tile
        tl.store(grad_b1 + partial_index * hidden + unit, tl.sum(rounded.to(tl.float32), 1))


@triton.jit
def finish_kernel(
    product: tl.tensor, terms: tl.tensor, other: tl.tensor, mask: tl.tensor, voxels: tl.tensor, channels: tl.tensor,
    FORWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Update `product` in place. If FORWARD, `terms` is b2 and `other` the residual; else the correction and y."""
    voxel_tile_count = tl.cdiv(voxels, FINISH_VOXELS)
    plane = (tl.program_id(0) // voxel_tile_count).to(tl.int64)
    v = tl.program_id(0) % voxel_tile_count * FINISH_VOXELS + tl.arange(0, FINISH_VOXELS)
    result = tl.load(product + plane * voxels + v, v < voxels, 0.0).to(tl.float32)
    values = tl.load(other + plane * voxels + v, v < voxels, 0.0).to(tl.float32)
    if FORWARD:
        result += tl.load(terms + plane % channels)
    else:
        terms += plane + plane // channels * channels
        result += tl.load(terms) + tl.load(terms + channels) * values
    if mask is not None:
        result = tl.where(tl.load(mask + v, v < voxels, 0.0) != 0, result, 0.0)
    if FORWARD:
        result += values
    tl.store(product + plane * voxels + v, result.to(product.dtype.element_ty), v < voxels)


def get_hidden_multiple(max_channels: int) -> int:
    return HIDDEN_MULTIPLE


def get_hidden_config(is_backward: bool) -> triton.Config:
    return triton.Config({"UNITS": 128, "VOXELS": 64, "DEPTH": 32}, num_warps=8, num_stages=3)


def _launch_hidden(y: Tensor, folded: FoldedWeights, outputs: int, grad: Tensor | None, mask: Tensor | None) -> tuple:
    batch, hidden, padded = folded.expand.shape
    voxels = y.shape[2:].numel()
    config = get_hidden_config(grad is not None)
    voxel_tile_count = triton.cdiv(voxels, config.kwargs["VOXELS"])
    activation = y.new_empty(batch, hidden, voxels)
    grads = (
        (None, None)
        if grad is None
        else (torch.empty_like(activation), folded.bias.new_empty(batch, voxel_tile_count, hidden))
    )
    hidden_kernel[voxel_tile_count * hidden // config.kwargs["UNITS"], batch](
        y,
        *folded[:3],
        grad,
        mask,
        activation,
        *grads,
        voxels,
        hidden,
        y.shape[1],
        padded,
        outputs,
        folded.compress.shape[1],
        **config.all_kwargs(),
    )
    return activation, *grads


def _launch_finish(product: Tensor, terms: Tensor, other: Tensor, mask: Tensor | None, forward: bool) -> Tensor:
    batch, channels, voxels = product.shape
    program_count = batch * channels * triton.cdiv(voxels, FINISH_VOXELS.value)
    finish_kernel[(program_count,)](product, terms, other, mask, voxels, channels, forward)
    return product.view(other.shape)


def _multiply_over_voxels(hidden: Tensor, volume: Tensor) -> Tensor:
    """Sum over the voxels in float32, since fp16 would overflow. Only CUDA supports `out_dtype`."""
    rows = volume.flatten(2).mT
    return torch.bmm(hidden, rows, out_dtype=torch.float32) if rows.is_cuda else hidden.float() @ rows.float()


def forward(y: Tensor, folded: FoldedWeights, b2: Tensor, residual: Tensor, mask: Tensor | None) -> Tensor:
    activation, _, _ = _launch_hidden(y, folded, len(b2), None, None)
    product = torch.bmm(folded.compress[:, : len(b2)].T.expand(len(y), -1, -1), activation)
    return _launch_finish(product, b2, residual, mask, forward=True)


@dataclass
class Backward:
    """The two stages of the backward pass."""

    y: Tensor
    folded: FoldedWeights
    grad: Tensor
    mask: Tensor | None

    def compute_weight_sums(self) -> list[Tensor]:
        activation, self.grad_h, grad_b1 = _launch_hidden(self.y, self.folded, self.grad.shape[1], self.grad, self.mask)
        return [
            _multiply_over_voxels(self.grad_h, self.y),
            grad_b1.sum(1),
            _multiply_over_voxels(activation, self.grad),
        ]

    def input_grad(self, correction: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of y and b2."""
        product = torch.bmm(self.folded.expand[..., : self.y.shape[1]].mT, self.grad_h)
        masked_grad = self.grad.flatten(2) if self.mask is None else self.grad.flatten(2) * self.mask
        grad_y = _launch_finish(product, correction, self.y, self.mask, forward=False)
        return grad_y, masked_grad.sum((0, 2), dtype=torch.float32)
