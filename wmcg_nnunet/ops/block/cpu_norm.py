"""The norm's backward pass on a CPU. PyTorch's broadcasting is slow with few channels."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from wmcg_nnunet.ops.block import reference
from wmcg_nnunet.ops.chunks import view_voxel_rows
from wmcg_nnunet.ops.numba_support.threads import (
    get_mask_flags,
    get_worker_count,
    jit_kernel,
    require_sizes,
    run_partitions,
)


@jit_kernel()
def _correct_partition(
    worker: int, worker_count: int, grad: np.ndarray, rows: np.ndarray, terms: np.ndarray, mask: np.ndarray
) -> None:
    batch, voxels, channels = rows.shape
    for sample in range(batch):
        mean = terms[0, sample]
        rstd = terms[1, sample]
        shift = terms[2, sample]
        slope = terms[3, sample]
        for voxel in range(voxels * worker // worker_count, voxels * (worker + 1) // worker_count):
            mask_value = np.float32(len(mask) == 0 or mask[voxel] != 0)
            for c in range(channels):
                correction = shift[c] + (rows[sample, voxel, c] - mean[c]) * slope[c]
                grad[sample, voxel, c] = (grad[sample, voxel, c] - correction) * rstd[c] * mask_value


@jit_kernel(parallel=True)
def _correct_parallel(
    worker_count: int, grad: np.ndarray, rows: np.ndarray, terms: np.ndarray, mask: np.ndarray
) -> None:
    for worker in prange(worker_count):
        _correct_partition(np.intp(worker), worker_count, grad, rows, terms, mask)


def backpropagate_norm(
    grad: Tensor, y: Tensor, mean: Tensor, rstd: Tensor, shift: Tensor, slope: Tensor, mask: Tensor | None
) -> None:
    """Like `reference.backpropagate_norm`, with a Numba kernel for float32."""
    if y.dtype != torch.float32:
        reference.backpropagate_norm(grad, y, mean, rstd, shift, slope, mask)
        return
    terms = torch.stack([mean, rstd, shift, slope * rstd])
    require_sizes((*grad.shape, *terms.shape[1:]), (*y.shape, *y.shape[:2]))
    operands = (tensor.detach().numpy() for tensor in (view_voxel_rows(grad), view_voxel_rows(y), terms))
    run_partitions(_correct_partition, _correct_parallel, get_worker_count(), *operands, get_mask_flags(mask))
