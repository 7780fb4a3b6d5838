"""The moments on a CPU, summed in float64."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from wmcg_nnunet.ops.chunks import view_voxel_rows
from wmcg_nnunet.ops.numba_support.threads import get_mask_flags, get_worker_count, jit_kernel, run_partitions


@jit_kernel()
def _sum_partition(worker: int, worker_count: int, rows: np.ndarray, mask: np.ndarray, sums: np.ndarray) -> None:
    batch, voxels, channels = rows.shape
    for sample in range(batch):
        total = np.zeros(channels)
        squares = np.zeros(channels)
        for voxel in range(voxels * worker // worker_count, voxels * (worker + 1) // worker_count):
            if len(mask) == 0 or mask[voxel]:
                for channel in range(channels):
                    value = np.float64(rows[sample, voxel, channel])
                    total[channel] += value
                    squares[channel] += value * value
        for channel in range(channels):
            sums[worker, 0, sample, channel] = total[channel]
            sums[worker, 1, sample, channel] = squares[channel]


@jit_kernel(parallel=True)
def _sum_parallel(worker_count: int, rows: np.ndarray, mask: np.ndarray, sums: np.ndarray) -> None:
    for worker in prange(worker_count):
        _sum_partition(np.intp(worker), worker_count, rows, mask, sums)


def moments(y: Tensor, mask: Tensor | None, voxel_count: int) -> Tensor:
    worker_count = get_worker_count()
    sums = np.empty((worker_count, 2, *y.shape[:2]))
    run_partitions(
        _sum_partition,
        _sum_parallel,
        worker_count,
        view_voxel_rows(y.detach()).float().contiguous().numpy(),
        get_mask_flags(mask),
        sums,
    )
    return torch.from_numpy(sums.sum(0) / voxel_count)
