"""The loss's sums over chunks of voxels, on any device."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from wmcg_nnunet.ops.chunks import iterate_chunks
from wmcg_nnunet.ops.volumes import allocate_volume


def _iterate_loss_chunks(logits: Tensor, target: Tensor, regions: bool, ignore_label: int) -> Iterator[tuple]:
    """Yield each chunk's sample index, voxel slice, logits and truth (classes, voxels), and labeled mask (voxels,)."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    classes = logits.shape[1]
    labels = torch.arange(classes, device=logits.device)[:, None]
    scores = logits.flatten(2)
    target = target.flatten(2)
    for sample, voxel_slice in iterate_chunks(logits, classes):
        target_chunk = target[sample, :, voxel_slice]
        if regions:
            truth = target_chunk[:classes]
            labeled = (target_chunk[classes:] == 0).all(0)
        else:
            truth = target_chunk == labels
            labeled = target_chunk[0] != ignore_label
        yield (
            sample,
            voxel_slice,
            scores[sample, :, voxel_slice].to(dtype).contiguous(),
            truth.to(dtype),
            labeled.to(dtype),
        )


def _select_merged(scores: Tensor, merged: Tensor) -> Tensor:
    """Return `scores` (classes, voxels) with -inf for the classes that are not `merged` into the background."""
    return scores.where(merged[:, None], -torch.inf)


def forward(logits: Tensor, target: Tensor, regions: bool, ignore_label: int, merged: Tensor | None = None) -> Tensor:
    sums = logits.new_zeros((5, *logits.shape[:2]), dtype=torch.promote_types(logits.dtype, torch.float32))
    for sample, _, scores, truth, labeled in _iterate_loss_chunks(logits, target, regions, ignore_label):
        if regions:
            p = scores.sigmoid()
            entropy = F.binary_cross_entropy_with_logits(scores, truth, reduction="none")
        else:
            log_p = scores.log_softmax(0)
            p = log_p.exp()
            if merged is not None:
                log_p[0] = _select_merged(log_p, merged[sample]).logsumexp(0)
            entropy = log_p.mul_(truth).neg_()
        sums[:4, sample] += torch.stack([term @ labeled for term in (p * truth, p, entropy, truth)])
        sums[4, sample] += labeled.sum()
    return sums


def backward(
    logits: Tensor, target: Tensor, regions: bool, ignore_label: int, grad: Tensor, merged: Tensor | None = None
) -> Tensor:
    grad_logits = allocate_volume(logits, *logits.shape)
    for sample, voxel_slice, scores, truth, labeled in _iterate_loss_chunks(logits, target, regions, ignore_label):
        grad_overlap, grad_sum, grad_entropy = grad[:3, sample, :, None]
        grad_p = torch.addcmul(grad_sum, grad_overlap, truth)
        if regions:
            p = scores.sigmoid()
            result = grad_p * p * (1 - p) + grad_entropy * (p - truth)
        else:
            p = scores.softmax(0)
            if merged is not None:
                # A background voxel's gradient is divided among the merged classes by their posterior probabilities.
                grad_entropy = (grad_entropy * truth).sum(0)
                truth = _select_merged(scores, merged[sample]).softmax(0).where(truth[0] > 0, truth)
            grad_log_p = grad_p.mul_(p).addcmul_(grad_entropy, truth, value=-1)
            result = grad_log_p.addcmul_(p, grad_log_p.sum(0), value=-1)
        grad_logits.flatten(2)[sample, :, voxel_slice] = result.mul_(labeled)
    return grad_logits
