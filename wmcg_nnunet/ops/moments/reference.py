"""The moments over chunks of voxels, on any device."""

import torch
from torch import Tensor

from wmcg_nnunet.ops.chunks import iterate_chunks, view_voxel_rows

PIVOT_VOXELS = 1024


def moments(y: Tensor, mask: Tensor | None, voxel_count: int) -> Tensor:
    """Center the values on an approximate mean first, or a CT's large constant regions would cancel the variance."""
    rows = view_voxel_rows(y)
    dtype = torch.promote_types(y.dtype, torch.float32)
    pivot = rows[:, :: rows.shape[1] // PIVOT_VOXELS | 1].mean(1, dtype=dtype)
    partial_sums = []
    for sample, voxel_slice in iterate_chunks(y, y.shape[1]):
        centered = rows[sample, voxel_slice] - pivot[sample]
        if mask is not None:
            centered *= mask[voxel_slice, None]
        partial_sums += [centered.sum(0), centered.mul_(centered).sum(0)]
    offset, square = torch.stack(partial_sums).double().view(len(y), -1, 2, y.shape[1]).sum(1).unbind(1)
    pivot = pivot.double()
    total = offset + pivot * voxel_count
    return torch.stack([total, square + pivot * (offset + total)]) / voxel_count
