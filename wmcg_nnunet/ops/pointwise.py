"""1x1x1 convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wmcg_nnunet.ops import volumes
from wmcg_nnunet.ops.custom_ops import call_op, define_op
from wmcg_nnunet.ops.precision import cast_for_autocast
from wmcg_nnunet.ops.volumes import allocate_volume, create_empty_volume


def _flatten_voxels(volume: Tensor) -> Tensor:
    return volume.movedim(1, -1).flatten(0, 3)


@define_op("wmcg::pointwise_cpu")
def _multiply_voxels(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """A custom op, so that it can write into a pooled buffer."""
    out = allocate_volume(x, len(x), len(matrix), *x.shape[2:])
    rows = out.movedim(1, -1).view(-1, len(matrix))
    if bias is None:
        torch.mm(_flatten_voxels(x), matrix.T, out=rows)
    elif x.shape[1] == 1:  # an outer product, which `addmm` would write in two passes
        torch.addcmul(bias, _flatten_voxels(x), matrix.T, out=rows)
    else:
        torch.addmm(bias, _flatten_voxels(x), matrix.T, out=rows)
    return out


@_multiply_voxels.register_fake
def _(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return create_empty_volume(x, x.shape[0], matrix.shape[0], *x.shape[2:])


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple:
    x, matrix = ctx.saved_tensors
    grad = grad.contiguous(memory_format=torch.channels_last_3d)
    return (
        _multiply_voxels(grad, matrix.T, None) if ctx.needs_input_grad[0] else None,
        _flatten_voxels(grad).T @ _flatten_voxels(x) if ctx.needs_input_grad[1] else None,
        _flatten_voxels(grad).sum(0) if ctx.needs_input_grad[2] else None,
    )


_multiply_voxels.register_autograd(_backward, setup_context=_setup_context)


def pointwise_conv3d(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a 1x1x1 convolution with `matrix` (out_channels, in_channels), in the memory format of the other ops.

    On a CPU it uses a matrix product, which is faster than a convolution.
    """
    x = cast_for_autocast(x)
    matrix = cast_for_autocast(matrix)
    bias = None if bias is None else cast_for_autocast(bias)
    if volumes.get_memory_format(x) == torch.channels_last_3d:
        return call_op(_multiply_voxels, x, matrix, bias)
    return F.conv3d(x, matrix[..., None, None, None], bias)
