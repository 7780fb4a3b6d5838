"""The first part of a block: the depthwise convolution, the norm's statistics and the residual branch's input.

They form one autograd node, so that the convolution's backward pass can add the residual's gradient.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from wmcg_nnunet.ops import depthwise
from wmcg_nnunet.ops.custom_ops import call_op
from wmcg_nnunet.ops.volumes import get_memory_format

Form = Literal["same", "down", "up"]
EVEN_VOXELS = (..., slice(None, None, 2), slice(None, None, 2), slice(None, None, 2))


def _get_geometry(form: Form, kernel: Tensor) -> tuple[int, int]:
    """Return (stride, padding). Padding by one less shifts an up block's result onto the aligned grid of size 2n."""
    radius = kernel.shape[-1] // 2
    return {"same": (1, radius), "down": (2, radius), "up": (2, radius - 1)}[form]


class _SpatialConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor | None, form: Form) -> tuple[Tensor, Tensor, Tensor]:
        stride, padding = _get_geometry(form, kernel)
        size = [2 * n if form == "up" else (n - 1) // stride + 1 for n in x.shape[2:]]
        y, moments = call_op(depthwise.conv_with_moments, x, kernel, stride, padding, size, form == "up")
        ctx.save_for_backward(x, kernel)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        ctx.form = form
        shortcut = x[EVEN_VOXELS].clone(memory_format=get_memory_format(x)) if form == "down" else x.view_as(x)
        return y, moments, shortcut

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor, _: None, grad_shortcut: Tensor) -> tuple:
        x, kernel = ctx.saved_tensors
        form = ctx.form
        geometry = _get_geometry(form, kernel)
        grad_x = grad_kernel = None
        if ctx.needs_input_grad[0] and form == "down":
            grad_x = depthwise.conv_transpose(grad_y, kernel, *geometry, list(x.shape[2:]))
            grad_x[EVEN_VOXELS].add_(grad_shortcut)
        elif ctx.needs_input_grad[0]:
            grad_x = depthwise.conv_add(grad_y, kernel, *geometry, grad_shortcut, form == "same")
        if ctx.needs_input_grad[1]:
            grids = (grad_y, x) if form == "up" else (x, grad_y)
            grad_kernel = depthwise.weight_grad(*grids, *geometry, kernel.shape[-1])
        # The norm cancels the bias, but DDP needs a gradient for it.
        grad_bias = kernel.new_zeros(len(kernel)) if ctx.needs_input_grad[2] else None
        return grad_x, grad_kernel, grad_bias, None


def apply_spatial_conv(x: Tensor, kernel: Tensor, bias: Tensor | None, form: Form) -> tuple[Tensor, Tensor, Tensor]:
    """Return the convolution without its bias, its moments, and the voxels of `x` that the residual branch reads."""
    return _SpatialConv.apply(x, kernel, bias, form)
