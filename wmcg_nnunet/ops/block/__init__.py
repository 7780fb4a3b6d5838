"""A MedNeXt block after its depthwise convolution as one op: norm, expansion, GELU, compression and residual.

The hidden tensor is not saved: the backward pass recomputes it.
"""

from typing import Any

import torch
from torch import Tensor

from wmcg_nnunet.ops.custom_ops import define_op
from wmcg_nnunet.ops.dispatch import Operation
from wmcg_nnunet.ops.volumes import create_empty_volume, get_valid_voxel_mask, to_standard_layout

BLOCK = Operation("the fused block", __name__)
MAX_FUSED_CHANNELS = 128  # wider tiles do not fit in a GPU's registers
ODD_VOXELS = (..., slice(1, None, 2), slice(1, None, 2), slice(1, None, 2))


def _dispatch(function: str, y: Tensor, moments: Tensor, eps: float, weights: tuple[Tensor, ...], *args: Any) -> Any:
    out_channels, hidden = weights[4].shape
    max_channels = max(y.shape[1], out_channels)
    values_per_voxel = (
        max_channels if max_channels <= MAX_FUSED_CHANNELS else max(max_channels, hidden + MAX_FUSED_CHANNELS)
    )
    reason = "a sample has 2^31 values or more" if values_per_voxel * y.shape[2:].numel() >= 2**31 else ""
    return BLOCK.run(function, to_standard_layout(y), moments, eps, *weights, *args, unsupported_reason=reason)


@define_op("wmcg::norm_mlp")
def norm_mlp(
    y: Tensor,
    moments: Tensor,
    eps: float,
    gamma: Tensor,
    beta: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    residual: Tensor,
    coarse: Tensor | None,
) -> Tensor:
    """Compute `w2 @ gelu(w1 @ (gamma * instance_norm(y) + beta) + b1) + b2 + residual`.

    Args:
        y: Output of the depthwise convolution, of shape (batch, channels, D, H, W).
        moments: Mean and mean square of `y`, of shape (2, batch, channels). The gradient of `y` accounts for them.
        eps: Epsilon of the norm.
        gamma: Weight of the norm, of shape (channels,).
        beta: Bias of the norm, of shape (channels,).
        w1: Expansion weight, of shape (hidden, channels).
        b1: Expansion bias, of shape (hidden,).
        w2: Compression weight, of shape (out_channels, hidden).
        b2: Compression bias, of shape (out_channels,).
        residual: Tensor of the output's shape, (batch, out_channels, D, H, W).
        coarse: For an up block, a tensor of half the resolution that is added at the odd voxels. The first plane of
            each axis is then padding: the statistics exclude it, and its output is `residual` alone.
    """
    mask, _ = get_valid_voxel_mask(y, coarse is not None)
    out = _dispatch("forward", y, moments, eps, (gamma, beta, w1, b1, w2), b2, to_standard_layout(residual), mask)
    if coarse is not None:
        out[ODD_VOXELS].add_(coarse)
    return to_standard_layout(out)


@define_op("wmcg::norm_mlp_backward")
def norm_mlp_backward(
    y: Tensor,
    moments: Tensor,
    eps: float,
    gamma: Tensor,
    beta: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    grad: Tensor,
    front_padded: bool,
) -> list[Tensor]:
    """Return the gradients of y, gamma, beta, w1, b1, w2 and b2."""
    rest = to_standard_layout(grad), *get_valid_voxel_mask(y, front_padded)
    grad_y, *grads = _dispatch("backward", y, moments, eps, (gamma, beta, w1, b1, w2), *rest)
    return [to_standard_layout(grad_y), *(tensor.contiguous() for tensor in grads)]


@norm_mlp.register_fake
def _(y: Tensor, *rest: Any) -> Tensor:
    return create_empty_volume(y, *rest[-2].shape)


@norm_mlp_backward.register_fake
def _(y: Tensor, moments: Tensor, eps: float, *rest: Any) -> list[Tensor]:
    shapes = [*(weight.shape for weight in rest[:5]), rest[4].shape[:1]]
    dtype = torch.promote_types(y.dtype, torch.float32)
    return [create_empty_volume(y, *y.shape), *(y.new_empty(shape, dtype=dtype) for shape in shapes)]


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    y, moments, eps, *weights, _, _, coarse = inputs
    ctx.eps = eps
    ctx.save_for_backward(y, moments, *weights)
    ctx.front_padded = coarse is not None


def _backward(ctx: Any, grad: Tensor) -> tuple:
    y, moments, *weights = ctx.saved_tensors
    grad_y, *grads = norm_mlp_backward(y, moments, ctx.eps, *weights, grad, ctx.front_padded)
    grad_coarse = grad[ODD_VOXELS] if ctx.front_padded else None
    return grad_y, None, None, *grads, grad, grad_coarse


norm_mlp.register_autograd(_backward, setup_context=_setup_context)
