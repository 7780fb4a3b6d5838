"""The depthwise ops in native PyTorch: the fallback backend, and in float64 the reference for tests."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wmcg_nnunet.ops.moments.reference import moments
from wmcg_nnunet.ops.volumes import get_valid_voxel_mask, to_standard_layout


def _pad_to_receptive_field(
    fine: Tensor, coarse_size: Sequence[int], stride: int, padding: int, kernel_size: int
) -> Tensor:
    """Pad or crop `fine` to exactly the voxels that the taps of the coarse grid read."""
    extent = [(n - 1) * stride + kernel_size for n in coarse_size]
    return F.pad(fine, [side for axis in (-1, -2, -3) for side in (padding, extent[axis] - padding - fine.shape[axis])])


def _to_symmetric_padding(
    fine: Tensor, size: Sequence[int], stride: int, padding: int, kernel_size: int
) -> tuple[Tensor, int]:
    """Return an input and a symmetric padding for `F.conv3d`. An asymmetric geometry needs a padded copy."""
    if [(n + 2 * padding - kernel_size) // stride + 1 for n in fine.shape[2:]] == list(size):
        return fine, padding
    return _pad_to_receptive_field(fine, size, stride, padding, kernel_size), 0


def conv(fine: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int]) -> Tensor:
    fine, padding = _to_symmetric_padding(fine, size, stride, padding, weight.shape[-1])
    return F.conv3d(fine, weight.to(fine.dtype), None, stride, padding, groups=len(weight))


def conv_transpose(coarse: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int]) -> Tensor:
    weight = weight.to(coarse.dtype)
    if stride == 1:
        return conv(coarse, weight.flip(2, 3, 4), 1, weight.shape[-1] - 1 - padding, size)
    uncropped = F.conv_transpose3d(coarse, weight, None, stride, groups=len(weight))
    return _pad_to_receptive_field(uncropped, size, 1, -padding, 1)


def weight_grad(fine: Tensor, coarse: Tensor, stride: int, padding: int, kernel_size: int) -> Tensor:
    fine, padding = _to_symmetric_padding(fine, coarse.shape[2:], stride, padding, kernel_size)
    weight = fine.new_empty((fine.shape[1], 1, *(kernel_size,) * 3))
    geometry = [stride] * 3, [padding] * 3, [1] * 3, False, [0] * 3, len(weight)
    return torch.ops.aten.convolution_backward(coarse, fine, weight, None, *geometry, [False, True, False])[1]


def conv_add(x: Tensor, weight: Tensor, stride: int, padding: int, addend: Tensor, transposed: bool) -> Tensor:
    return (conv_transpose if transposed else conv)(x, weight, stride, padding, addend.shape[2:]).add_(addend)


def conv_with_moments(
    x: Tensor, weight: Tensor, stride: int, padding: int, size: Sequence[int], up: bool
) -> tuple[Tensor, Tensor]:
    y = to_standard_layout((conv_transpose if up else conv)(x, weight, stride, padding, size))
    return y, moments(y, *get_valid_voxel_mask(y, up))
