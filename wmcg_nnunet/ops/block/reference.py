"""The fused block as matrix products over chunks of voxels, on any device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from wmcg_nnunet.ops.chunks import iterate_chunks, view_voxel_rows
from wmcg_nnunet.ops.volumes import allocate_volume


def compute_norm_corrections(w1: Tensor, grad_w1: Tensor, grad_b1: Tensor, voxel_count: int) -> tuple[Tensor, Tensor]:
    """Return mean(dz) and mean(dz * z) for the norm's backward pass, from the expansion's per-sample gradients."""
    w1 = w1.to(grad_w1.dtype) / voxel_count
    return (grad_b1[:, :, None] * w1).sum(1), (grad_w1 * w1).sum(1)


def _normalize(values: Tensor, mean: Tensor, rstd: Tensor) -> Tensor:
    return (values - mean).mul_(rstd).to(values.dtype)


def _accumulate(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Compute `total += left @ right` in the dtype of `total`. A sum over many voxels would overflow fp16."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda:
        total += torch.mm(left, right, out_dtype=total.dtype)
    else:
        total += left.float() @ right.float()


def activate(hidden: Tensor, grad: Tensor | None = None) -> None:
    """Multiply `grad` by GELU's derivative at `hidden`, then apply GELU to `hidden`. Both change in place."""
    if grad is not None:
        torch.ops.aten.gelu_backward(grad, hidden, grad_input=grad)
    torch.ops.aten.gelu_(hidden)


def backpropagate_norm(
    grad: Tensor, y: Tensor, mean: Tensor, rstd: Tensor, shift: Tensor, slope: Tensor, mask: Tensor | None
) -> None:
    """Backpropagate `grad` through the norm in place. `shift` and `slope` come from `compute_norm_corrections`."""
    y_rows = view_voxel_rows(y)
    grad_rows = view_voxel_rows(grad)
    slope = slope * rstd
    for sample, voxel_slice in iterate_chunks(y, y.shape[1]):
        correction = torch.addcmul(shift[sample], y_rows[sample, voxel_slice] - mean[sample], slope[sample])
        torch.sub(grad_rows[sample, voxel_slice], correction, out=correction)
        if mask is not None:
            correction *= mask[voxel_slice, None]
        torch.mul(correction, rstd[sample], out=grad_rows[sample, voxel_slice])


def compute_norm_statistics(y: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the norm's mean and reciprocal standard deviation, in float32 or wider."""
    dtype = torch.promote_types(y.dtype, torch.float32)
    rstd = (moments[1] - moments[0].square()).clamp_min(0).add(eps).rsqrt()
    return moments[0].to(dtype), rstd.to(dtype)


def fold_norm(
    y: Tensor, moments: Tensor, eps: float, gamma: Tensor, beta: Tensor, w1: Tensor, b1: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the norm's mean and reciprocal standard deviation, and `w1` and `b1` with `gamma` and `beta` folded in."""
    mean, rstd = compute_norm_statistics(y, moments, eps)
    w1 = w1.to(mean.dtype)
    return mean, rstd, w1 * gamma, (w1 * beta).sum(1) + b1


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
    mean, rstd, folded_w1, folded_b1 = fold_norm(y, moments, eps, gamma, beta, w1, b1)
    return run_folded_forward(y, mean, rstd, folded_w1, folded_b1, w2, b2, residual, mask)


def run_folded_forward(
    y: Tensor,
    mean: Tensor,
    rstd: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    residual: Tensor,
    mask: Tensor | None,
    activate: Callable[..., None] = activate,
) -> Tensor:
    w1, b1, w2, b2 = (parameter.to(y.dtype) for parameter in (w1, b1, w2, b2))
    out = allocate_volume(y, *residual.shape)
    y_rows, residual_rows, out_rows = map(view_voxel_rows, (y, residual, out))
    # In full precision, the statistics can be folded into the weights. That is faster if the volume exceeds them.
    fold_statistics = y.dtype == mean.dtype and y_rows.shape[1] > len(w1)
    if fold_statistics:
        weights = w1 * rstd[:, None]
        biases = b1 - (weights * mean[:, None]).sum(2)
    for sample, voxel_slice in iterate_chunks(y, len(w1)):
        if fold_statistics:
            hidden = F.linear(y_rows[sample, voxel_slice], weights[sample], biases[sample])
        else:
            hidden = F.linear(_normalize(y_rows[sample, voxel_slice], mean[sample], rstd[sample]), w1, b1)
        activate(hidden)
        update = F.linear(hidden, w2, b2)
        if mask is None:
            torch.add(residual_rows[sample, voxel_slice], update, out=out_rows[sample, voxel_slice])
        else:
            torch.addcmul(
                residual_rows[sample, voxel_slice], update, mask[voxel_slice, None], out=out_rows[sample, voxel_slice]
            )
    return out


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
    activate: Callable[..., None] = activate,
    backpropagate_norm: Callable[..., None] = backpropagate_norm,
) -> tuple[Tensor, ...]:
    mean, rstd, folded_w1, folded_b1 = fold_norm(y, moments, eps, gamma, beta, w1, b1)
    grad_y, grad_w1, grad_b1, grad_w2, grad_b2 = _run_folded_backward(
        y, mean, rstd, folded_w1, folded_b1, w2, grad, mask, voxel_count, activate, backpropagate_norm
    )
    grad_gamma = (grad_w1 * w1).sum(0)
    grad_beta = (grad_b1[:, None] * w1).sum(0)
    grad_w1.mul_(gamma).addr_(grad_b1, beta.to(grad_b1))
    return grad_y, grad_gamma, grad_beta, grad_w1, grad_b1, grad_w2, grad_b2


def _run_folded_backward(
    y: Tensor,
    mean: Tensor,
    rstd: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    grad: Tensor,
    mask: Tensor | None,
    voxel_count: int,
    activate: Callable[..., None],
    backpropagate_norm: Callable[..., None],
) -> tuple[Tensor, ...]:
    w1, b1, w2 = (parameter.to(y.dtype) for parameter in (w1, b1, w2))
    grad_y = allocate_volume(y, *y.shape)
    grad_w1 = mean.new_zeros(len(y), *w1.shape)
    grad_b1 = mean.new_zeros(len(y), len(w1))
    grad_w2 = mean.new_zeros(w2.shape)
    grad_b2 = mean.new_zeros(len(w2))
    y_rows, grad_rows, grad_y_rows = map(view_voxel_rows, (y, grad, grad_y))
    for sample, voxel_slice in iterate_chunks(y, len(w1)):
        z = _normalize(y_rows[sample, voxel_slice], mean[sample], rstd[sample])
        grad_out = (
            grad_rows[sample, voxel_slice] if mask is None else grad_rows[sample, voxel_slice] * mask[voxel_slice, None]
        )
        hidden = F.linear(z, w1, b1)
        grad_hidden = grad_out @ w2
        activate(hidden, grad_hidden)
        _accumulate(grad_w2, grad_out.T, hidden)
        _accumulate(grad_w1[sample], grad_hidden.T, z)
        grad_b2 += grad_out.sum(0, dtype=mean.dtype)
        grad_b1[sample] += grad_hidden.sum(0, dtype=mean.dtype)
        torch.mm(grad_hidden, w1, out=grad_y_rows[sample, voxel_slice])
    backpropagate_norm(grad_y, y, mean, rstd, *compute_norm_corrections(w1, grad_w1, grad_b1, voxel_count), mask)
    return grad_y, grad_w1.sum(0), grad_b1.sum(0), grad_w2, grad_b2
