"""Depthwise convolution as custom ops. The gradients of each of its three passes are given by the other two.

Along each axis, the passes relate a fine and a coarse grid by `fine index = stride * coarse index + tap - padding`.
Weights have the shape (channels, 1, k, k, k), and any floating-point dtype.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wmcg_nnunet.ops.custom_ops import call_op, define_op
from wmcg_nnunet.ops.dispatch import Operation
from wmcg_nnunet.ops.precision import cast_for_autocast
from wmcg_nnunet.ops.volumes import create_empty_volume, to_standard_layout

DEPTHWISE = Operation("depthwise convolution", __name__)


def _get_unsupported_reason(kernel_size: int, *sizes: Sequence[int]) -> str:
    if kernel_size > 7:
        return "the kernels support kernel sizes up to 7"
    if max(torch.Size(size).numel() for size in sizes) >= 2**30:
        return "a channel has 2^30 voxels or more"
    return ""


def _convolve(function: str, x: Tensor, weight: Tensor, stride: int, padding: int, size: list[int]) -> Tensor:
    if x.numel() == 0:
        return _create_empty_output(x, weight, stride, padding, size)
    reason = _get_unsupported_reason(weight.shape[-1], x.shape[2:], size)
    result = DEPTHWISE.run(function, x, weight, stride, padding, tuple(size), unsupported_reason=reason)
    return to_standard_layout(result).detach()  # autograd forbids in-place changes to a view that an op returns


@define_op("wmcg::depthwise_conv3d")
def conv(fine: Tensor, weight: Tensor, stride: int, padding: int, size: list[int]) -> Tensor:
    """Convolve from the fine grid to a coarse grid of spatial `size`."""
    return _convolve("conv", fine, weight, stride, padding, size)


@define_op("wmcg::depthwise_conv_transpose3d")
def conv_transpose(coarse: Tensor, weight: Tensor, stride: int, padding: int, size: list[int]) -> Tensor:
    """Apply the transposed convolution from the coarse grid to a fine grid of spatial `size`."""
    return _convolve("conv_transpose", coarse, weight, stride, padding, size)


@define_op("wmcg::depthwise_weight_grad3d")
def weight_grad(fine: Tensor, coarse: Tensor, stride: int, padding: int, kernel_size: int) -> Tensor:
    """Return the weight gradient of `conv` or `conv_transpose`, in float32 or wider."""
    empty_weight = _create_empty_weight(fine, coarse, stride, padding, kernel_size)
    if fine.numel() == 0:
        return empty_weight.zero_()
    reason = _get_unsupported_reason(kernel_size, fine.shape[2:])
    result = DEPTHWISE.run("weight_grad", fine, coarse, stride, padding, kernel_size, unsupported_reason=reason)
    return (
        result
        if (result.dtype, result.stride()) == (empty_weight.dtype, empty_weight.stride())
        else empty_weight.copy_(result)
    )


@define_op("wmcg::depthwise_conv3d_onto")
def conv_add(x: Tensor, weight: Tensor, stride: int, padding: int, addend: Tensor, transposed: bool) -> Tensor:
    """Return `conv` or `conv_transpose` plus `addend`, computed in one pass. The op has no gradient."""
    reason = _get_unsupported_reason(weight.shape[-1], x.shape[2:], addend.shape[2:])
    operands = to_standard_layout(x), weight, stride, padding, to_standard_layout(addend), transposed
    return to_standard_layout(DEPTHWISE.run("conv_add", *operands, unsupported_reason=reason))


@define_op("wmcg::depthwise_conv3d_with_moments")
def conv_with_moments(
    x: Tensor, weight: Tensor, stride: int, padding: int, size: list[int], up: bool
) -> tuple[Tensor, Tensor]:
    """Return `conv` (`conv_transpose` if `up`) and the result's `moments`, in one pass. The op has no gradient."""
    reason = _get_unsupported_reason(weight.shape[-1], x.shape[2:], size)
    y, moments = DEPTHWISE.run(
        "conv_with_moments", x, weight, stride, padding, tuple(size), up, unsupported_reason=reason
    )
    return to_standard_layout(y), moments.contiguous()


@conv_add.register_fake
def _(x: Tensor, weight: Tensor, stride: int, padding: int, addend: Tensor, transposed: bool) -> Tensor:
    return create_empty_volume(x, *addend.shape)


@conv_with_moments.register_fake
def _(x: Tensor, weight: Tensor, stride: int, padding: int, size: list[int], up: bool) -> tuple[Tensor, Tensor]:
    return _create_empty_output(x, weight, stride, padding, size), x.new_empty((2, *x.shape[:2]), dtype=torch.float64)


def _create_empty_output(x: Tensor, weight: Tensor, stride: int, padding: int, size: list[int]) -> Tensor:
    return create_empty_volume(x, *x.shape[:2], *size)


def _create_empty_weight(fine: Tensor, coarse: Tensor, stride: int, padding: int, kernel_size: int) -> Tensor:
    dtype = torch.promote_types(fine.dtype, torch.float32)
    return fine.new_empty((fine.shape[1], 1, *(kernel_size,) * 3), dtype=dtype)


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = inputs[2:4]


def _create_backward(transposed: bool) -> Callable[[Any, Tensor], tuple]:
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, weight = ctx.saved_tensors
        adjoint = conv if transposed else conv_transpose
        grids = (grad, x) if transposed else (x, grad)
        grad_x = adjoint(grad, weight, *ctx.geometry, list(x.shape[2:])) if ctx.needs_input_grad[0] else None
        grad_weight = weight_grad(*grids, *ctx.geometry, weight.shape[-1]) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None, None, None

    return backward


def _weight_grad_backward(ctx: Any, grad: Tensor) -> tuple:
    fine, coarse = ctx.saved_tensors
    grad_fine = conv_transpose(coarse, grad, *ctx.geometry, list(fine.shape[2:]))
    grad_coarse = conv(fine, grad, *ctx.geometry, list(coarse.shape[2:]))
    return grad_fine, grad_coarse, None, None, None


conv.register_fake(_create_empty_output)
conv_transpose.register_fake(_create_empty_output)
weight_grad.register_fake(_create_empty_weight)
conv.register_autograd(_create_backward(transposed=False), setup_context=_setup_context)
conv_transpose.register_autograd(_create_backward(transposed=True), setup_context=_setup_context)
weight_grad.register_autograd(_weight_grad_backward, setup_context=_setup_context)


def depthwise_conv3d(x: Tensor, weight: Tensor, stride: int = 1) -> Tensor:
    """`F.conv3d(x, weight, None, stride, k // 2, groups=channels)`, for stride 1 or 2."""
    size = [(n - 1) // stride + 1 for n in x.shape[2:]]
    return call_op(conv, cast_for_autocast(x), weight, stride, weight.shape[-1] // 2, size)


def depthwise_conv_transpose3d(x: Tensor, weight: Tensor, stride: int = 1, output_padding: int = 0) -> Tensor:
    """`F.conv_transpose3d(x, weight, None, stride, k // 2, output_padding, channels)`, for stride 1 or 2."""
    size = [(n - 1) * stride + 1 + output_padding for n in x.shape[2:]]
    return call_op(conv_transpose, cast_for_autocast(x), weight, stride, weight.shape[-1] // 2, size)
