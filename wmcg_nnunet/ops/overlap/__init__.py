"""The sums that the Dice and cross-entropy losses need, computed with no temporary tensor of the logits' size."""

from typing import Any

import torch
from torch import Tensor

from wmcg_nnunet.ops.dispatch import Operation

OVERLAP = Operation("the fused loss", __name__, has_cpu_kernels=False)
MAX_KERNEL_CLASSES = 256
NO_LABEL = -1


class _OverlapSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, regions: bool, ignore_label: int, merged: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(logits, target, merged)
        ctx.label_arguments = regions, ignore_label
        has_too_many_classes = logits.shape[1] > MAX_KERNEL_CLASSES
        ctx.unsupported_reason = (
            f"the kernels support up to {MAX_KERNEL_CLASSES} classes" if has_too_many_classes else ""
        )
        return OVERLAP.run(
            "forward", logits, target, regions, ignore_label, merged, unsupported_reason=ctx.unsupported_reason
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        logits, target, merged = ctx.saved_tensors
        grad_logits = OVERLAP.run(
            "backward", logits, target, *ctx.label_arguments, grad, merged, unsupported_reason=ctx.unsupported_reason
        )
        return grad_logits, None, None, None, None


def compute_overlap_sums(
    logits: Tensor, target: Tensor, regions: bool = False, ignore_label: int | None = None, merged: Tensor | None = None
) -> Tensor:
    """Return the sums of p * truth, p, cross-entropy, truth and 1 over the labeled voxels, as (5, batch, classes).

    Args:
        logits: Tensor of shape (batch, classes, D, H, W).
        target: Labels of shape (batch, 1, D, H, W). With `regions`, one 0/1 channel per class, followed by a channel
            that marks the ignored voxels if there is an `ignore_label`.
        regions: Whether the probability p is a sigmoid instead of a softmax.
        ignore_label: Label of the voxels to exclude.
        merged: Boolean (batch, classes), true for class 0 and the classes that a sample's label 0 includes. The
            cross-entropy of label 0 is then that of their summed probability. `regions` ignores it.

    Raises:
        RuntimeError: If the shape of `target` or `merged` does not match `logits`.
    """
    channels = logits.shape[1] + (ignore_label is not None) if regions else 1
    if target.shape != (len(logits), channels, *logits.shape[2:]):
        raise RuntimeError(
            f"A target of shape {tuple(target.shape)} does not match logits of shape {tuple(logits.shape)}"
        )
    if merged is not None:
        merged = merged.expand(logits.shape[:2]).contiguous()
    if target.is_floating_point():
        target = target.short()
    return _OverlapSums.apply(logits, target, regions, NO_LABEL if ignore_label is None else ignore_label, merged)
