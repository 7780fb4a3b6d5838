"""The fused block on tensor cores, in NCDHW memory.

The backward pass computes the weight gradients first. They give the norm's two sums, so the input gradient needs only
one pass.
"""

from types import ModuleType

from torch import Tensor

from wmcg_nnunet.ops.block import MAX_FUSED_CHANNELS, triton_narrow, triton_wide
from wmcg_nnunet.ops.block.triton_weights import FoldedWeights, fold_norm, unfold_gradients


def _prepare_kernels(
    y: Tensor, moments: Tensor, eps: float, *weights: Tensor
) -> tuple[ModuleType, FoldedWeights, list[Tensor]]:
    max_channels = max(y.shape[1], len(weights[4]))
    kernels = triton_narrow if max_channels <= MAX_FUSED_CHANNELS else triton_wide
    float_weights = [weight.float().contiguous() for weight in weights]
    return kernels, fold_norm(y, moments, eps, float_weights, kernels.get_hidden_multiple(max_channels)), float_weights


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
    kernels, folded, _ = _prepare_kernels(y, moments, eps, gamma, beta, w1, b1, w2)
    return kernels.forward(y.contiguous(), folded, b2.float().contiguous(), residual.contiguous(), mask)


def backward(
    y: Tensor,
    moments: Tensor,
    eps: float,
    gamma: Tensor,
    beta: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    grad: Tensor,
    mask: Tensor | None,
    voxel_count: int,
) -> tuple[Tensor, ...]:
    kernels, folded, weights = _prepare_kernels(y, moments, eps, gamma, beta, w1, b1, w2)
    passes = kernels.Backward(y.contiguous(), folded, grad.contiguous(), mask)
    correction, grads = unfold_gradients(passes.compute_weight_sums(), folded, weights, voxel_count)
    grad_y, grad_b2 = passes.input_grad(correction)
    return grad_y, *grads, grad_b2
