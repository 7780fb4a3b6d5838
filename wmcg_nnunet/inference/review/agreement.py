"""The pairwise Dice between the folds of a model, or between the models of an ensemble."""

from collections.abc import Sequence
from math import ceil, prod

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

MAX_WINDOW_POINTS = 2**16


def convert_to_labels(logits: Tensor, labels: LabelManager) -> Tensor:
    """Return the mask values of `logits`, whose first axis is the classes or regions."""
    if labels.has_regions:
        return labels.convert_logits_to_segmentation(logits)
    return logits.max(0).indices  # several times faster than `argmax` on a CPU


def sample_windows(windows: Tensor) -> Tensor:
    """Return a view of at most about MAX_WINDOW_POINTS points of each window in `windows` (batch, channels, ...)."""
    shape = windows.shape[2:]
    stride = ceil((prod(shape) / MAX_WINDOW_POINTS) ** (1 / len(shape)))
    return windows[:, :, *(slice(min(stride, length) // 2, None, stride) for length in shape)]


class Agreement:
    """Accumulates a confusion matrix for each pair of members, so that no member's mask has to be stored."""

    def __init__(self, member_count: int, labels: LabelManager) -> None:
        value_count = max(labels.all_labels) + 1
        self.pairs = torch.triu_indices(member_count, member_count, 1)
        self.confusions = torch.zeros(self.pairs.shape[1], value_count, value_count, dtype=torch.float64)

    def add(self, masks: Sequence[Tensor], weights: Tensor | None = None) -> None:
        """Add one mask per member. All have the shape of `weights`, which says how much each point counts."""
        votes = torch.stack(list(masks)).flatten(1)
        foreground = votes.any(0).nonzero()[:, 0]
        first, second = votes[:, foreground].long()[self.pairs.to(votes.device)]
        pair_count, value_count, _ = self.confusions.shape
        pair_indices = torch.arange(pair_count, device=votes.device)[:, None]
        bins = (pair_indices * value_count + first) * value_count + second
        if weights is not None:
            weights = weights.flatten()[foreground].repeat(pair_count)
        counts = torch.bincount(bins.flatten(), weights, self.confusions.numel())
        self.confusions += counts.view_as(self.confusions).cpu()

    def compute_dice(self, groups: Sequence[Sequence[int]]) -> np.ndarray:
        """Return the mean Dice over the pairs for each group of mask values. A pair in which both lack it scores 0."""
        confusions = self.confusions.numpy()
        dice = []
        for values in groups:
            rows = confusions[:, values]
            total = rows.sum((1, 2)) + confusions[:, :, values].sum((1, 2))
            dice.append(np.mean(2 * rows[:, :, values].sum((1, 2)) / total.clip(1e-12)))
        return np.array(dice)
