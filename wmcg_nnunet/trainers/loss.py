"""nnU-Net's Dice and cross-entropy loss and its marginal form, from fused sums, and the targets of the heads."""

from collections.abc import Sequence

import torch
from batchgeneratorsv2.transforms.base.basic_transform import SegOnlyTransform
from torch import Tensor, nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.integration.compatibility import sum_over_ranks
from wmcg_nnunet.ops.overlap import compute_overlap_sums

SMOOTH = 1e-5
Heads = Tensor | Sequence[Tensor]


class DiceCrossEntropy(nn.Module):
    """Equal to nnU-Net's `DC_and_CE_loss`, or with `regions` its `DC_and_BCE_loss`, summed over weighted heads.

    Args:
        head_weights: The weight of each deep-supervision head, from the finest to the coarsest.
        batch_dice: Whether Dice is computed over the entire batch instead of per sample.
        regions: Whether the targets are binary masks of overlapping regions instead of label maps.
        ignore_label: The label of voxels that do not contribute, if any.
        ddp: Whether batch Dice sums over all ranks.
    """

    def __init__(
        self,
        head_weights: Sequence[float],
        batch_dice: bool,
        regions: bool,
        ignore_label: int | None,
        ddp: bool = False,
    ) -> None:
        super().__init__()
        self.batch_dice = batch_dice
        self.regions = regions
        self.ignore_label = ignore_label
        self.ddp = ddp
        self.head_weights: Tensor
        self.register_buffer("head_weights", torch.tensor(head_weights, dtype=torch.float32), persistent=False)

    def _compute_sums(self, outputs: Heads, targets: Heads, merged: Tensor | None = None) -> Tensor:
        """Return the sums of all heads, in a tensor of shape (term, head, batch, class)."""
        if isinstance(outputs, Tensor):
            outputs = [outputs]
            targets = [targets]  # type: ignore[list-item]
        pairs = zip(outputs, targets, strict=True)
        return torch.stack([compute_overlap_sums(*pair, self.regions, self.ignore_label, merged) for pair in pairs], 1)

    def _pool_samples(self, sums: Tensor) -> Tensor:
        if not self.batch_dice:
            return sums
        sums = sums.sum(2, keepdim=True)
        return sum_over_ranks(sums) if self.ddp else sums

    def forward(self, outputs: Heads, targets: Heads) -> Tensor:
        sums = self._compute_sums(outputs, targets)
        # With an ignore label, nnU-Net 2.8 sums over the regions instead of averaging. 2.9 averages, as here.
        voxel_counts = sums[4] if self.regions else sums[4, :, :, :1]
        entropy = sums[2].sum((1, 2)) / voxel_counts.sum((1, 2)).clamp_min(1)
        sums = self._pool_samples(sums)
        overlap, prediction_sums, _, target_sums, _ = sums if self.regions else sums[..., 1:]
        dice = _compute_dice(overlap, prediction_sums, target_sums).mean((1, 2))
        return ((entropy - dice) * self.head_weights).sum()


class MarginalLoss(DiceCrossEntropy):
    """The loss for partly labeled cases (Shi et al. 2021). If every label is drawn, it equals `DiceCrossEntropy`.

    With label maps, a sample's undrawn classes merge into its background: the probability of label 0 is the sum over
    the background and those classes. Regions are independent, so marginalizing an undrawn one removes its terms. Dice
    averages the drawn classes, each over the samples in which it is drawn.
    """

    def forward(self, outputs: Heads, targets: Heads, drawn: Tensor | None = None) -> Tensor:
        """`drawn` is boolean (batch, classes). The background of a label map counts as not drawn."""
        if drawn is None:
            raise InputError(
                "This dataset has undrawn labels, and the trainer calls its loss without `drawn`. Call the inherited "
                "train_step and validation_step."
            )
        sums = self._compute_sums(outputs, targets, None if self.regions else ~drawn)
        overlap, prediction_sums, entropies, target_sums, voxel_counts = sums
        weights = drawn.to(sums.dtype)
        if self.regions:
            entropies = entropies * _normalize_weights(weights)
        entropy = entropies.sum((1, 2)) / voxel_counts[..., 0].sum(1).clamp_min(1)
        terms = torch.stack([overlap, prediction_sums, target_sums, torch.ones_like(overlap)])
        *dice_sums, sample_counts = self._pool_samples(terms * weights)
        class_weights = _normalize_weights((sample_counts > 0).to(sums.dtype))
        dice = (_compute_dice(*dice_sums) * class_weights).sum(2).mean(1)
        return ((entropy - dice) * self.head_weights).sum()


def _compute_dice(overlap: Tensor, prediction_sums: Tensor, target_sums: Tensor) -> Tensor:
    return (2 * overlap + SMOOTH) / (prediction_sums + target_sums + SMOOTH)


def _normalize_weights(weights: Tensor) -> Tensor:
    """Scale 0/1 weights so that they sum to 1 over the classes, unless all are 0."""
    return weights / weights.sum(-1, keepdim=True).clamp_min(1)


def compute_head_weights(head_count: int) -> list[float]:
    """Return nnU-Net's loss weights, which halve with each level and are zero for the coarsest head.

    That head stays in the loss, so it still gets the gradient that DDP needs.
    """
    weights = [0.5**level for level in range(head_count - 1)] + [float(head_count == 1)]
    return [weight / sum(weights) for weight in weights]


class HeadTargets(SegOnlyTransform):
    """Takes the label at the center of each head's voxel. Equals nnU-Net's resizing if the strides divide the patch."""

    def __init__(self, scales: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.strides = [[round(1 / scale) for scale in head] for head in scales]

    def _apply_to_segmentation(self, segmentation: Tensor, **params: object) -> list[Tensor]:
        return [self._sample(segmentation, strides) for strides in self.strides]

    @staticmethod
    def _sample(labels: Tensor, strides: list[int]) -> Tensor:
        for axis, stride in enumerate(strides, 1):
            if stride > 1:
                size = labels.shape[axis]
                centers = torch.arange(stride // 2, size + stride // 2, stride, device=labels.device)
                labels = labels.index_select(axis, centers.clamp_(max=size - 1))
        return labels
