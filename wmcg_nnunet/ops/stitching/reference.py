"""Stitching in native PyTorch. Logits have the shape (classes, D, H, W)."""

from collections.abc import Sequence

import torch
from torch import Tensor


def add_window(sums: Tensor, logits: Tensor, weights: Tensor, top: int, left: int) -> None:
    """Add `logits * weights` to `sums` in place, at the offset `top` along H and `left` along W."""
    sums[:, :, top : top + logits.shape[2], left : left + logits.shape[3]].addcmul_(logits, weights)


def _interpolate_axis(volume: Tensor, axis: int, positions: Tensor) -> Tensor:
    lower_positions = positions.floor()
    if torch.equal(positions, torch.arange(volume.shape[axis], dtype=positions.dtype)):
        return volume
    lower = volume.index_select(axis, lower_positions.long().to(volume.device))
    if torch.equal(lower_positions, positions):
        return lower
    weights = (positions - lower_positions).to(volume.device).view(-1, *[1] * (volume.ndim - 1 - axis))
    return lower.lerp_(volume.index_select(axis, positions.ceil().long().to(volume.device)), weights)


def interpolate(logits: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """Interpolate `logits` linearly at `positions`: one CPU tensor of voxel coordinates per spatial axis."""
    for axis, axis_positions in enumerate(positions, 1):
        logits = _interpolate_axis(logits, axis, axis_positions)
    return logits


def interpolate_argmax(logits: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """Return the class of the largest interpolated logit, as int16."""
    return interpolate(logits, positions).max(0).indices.short()
