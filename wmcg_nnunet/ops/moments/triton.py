"""The moments on a GPU. Each tile of voxels is centered on its own mean."""

import torch
import triton
import triton.language as tl
from torch import Tensor

SUM_VOXELS = tl.constexpr(4096)


@triton.jit
def power_sums_kernel(y: tl.tensor, mask: tl.tensor, partial_sums: tl.tensor, voxels: tl.tensor) -> None:
    tile_count = tl.cdiv(voxels, SUM_VOXELS)
    plane = (tl.program_id(0) // tile_count).to(tl.int64)
    voxel = tl.program_id(0) % tile_count * SUM_VOXELS + tl.arange(0, SUM_VOXELS)
    is_valid = voxel < voxels
    if mask is not None:
        is_valid &= tl.load(mask + voxel, voxel < voxels, 0.0) != 0
    values = tl.where(is_valid, tl.load(y + plane * voxels + voxel, voxel < voxels, 0.0).to(tl.float32), 0.0)
    valid_count = tl.sum(is_valid.to(tl.float32))
    pivot = tl.sum(values) / tl.maximum(valid_count, 1.0)
    centered = tl.where(is_valid, values - pivot, 0.0)
    total = valid_count.to(tl.float64) * pivot.to(tl.float64)
    tl.store(partial_sums + tl.program_id(0), total)
    square = tl.sum(centered * centered).to(tl.float64) + total * pivot.to(tl.float64)
    tl.store(partial_sums + tl.num_programs(0) + tl.program_id(0), square)


def moments(y: Tensor, mask: Tensor | None, voxel_count: int) -> Tensor:
    voxels = y.shape[2:].numel()
    partial_sums = y.new_empty((2, *y.shape[:2], triton.cdiv(voxels, SUM_VOXELS.value)), dtype=torch.float64)
    power_sums_kernel[(partial_sums[0].numel(),)](y.contiguous(), mask, partial_sums, voxels)
    return partial_sums.sum(-1) / voxel_count
