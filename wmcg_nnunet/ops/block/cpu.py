"""The fused block on a CPU: one kernel for narrow blocks, otherwise chunked matrix products with a faster GELU."""

from functools import partial

import torch
from torch import Tensor

from wmcg_nnunet.ops.block import cpu_mlp, cpu_norm, reference
from wmcg_nnunet.ops.block.cpu_gelu import activate

MAX_KERNEL_WEIGHTS = 2**19  # larger expansion weights do not fit in the cache, and BLAS is then faster

backward = partial(reference.backward, activate=activate, backpropagate_norm=cpu_norm.backpropagate_norm)


def forward(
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
    mask: Tensor | None,
) -> Tensor:
    if y.dtype == torch.float32 and w1.numel() <= MAX_KERNEL_WEIGHTS:
        mean, rstd = reference.compute_norm_statistics(y, moments, eps)
        return cpu_mlp.forward(y, mean, rstd * gamma, beta, w1, b1, w2, b2, residual, mask)
    folded = reference.fold_norm(y, moments, eps, gamma, beta, w1, b1)
    return reference.run_folded_forward(y, *folded, w2, b2, residual, mask, activate=activate)
