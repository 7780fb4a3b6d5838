"""Training on partly labeled cases: which classes each sample supervises, and the pseudo Dice over those."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from wmcg_nnunet.config.undrawn_labels import RECORD_KEY, UndrawnLabels
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.results.splits import SPLITS
from wmcg_nnunet.trainers.loss import MarginalLoss

SUPPORT_ATTRIBUTE = "supports_undrawn_labels"
LOSS_METHODS = ("_build_loss", "train_step", "validation_step")


def check_trainer_class(trainer: type) -> None:
    """Reject a subclass that overrides how the loss is computed, unless it declares that it honors undrawn labels."""
    for ancestor in trainer.__mro__:
        members = vars(ancestor)
        if members.get(SUPPORT_ATTRIBUTE):
            return
        if overridden := [name for name in LOSS_METHODS if name in members]:
            raise InputError(
                f'{ancestor.__name__} overrides {overridden[0]}, so it could learn the "{RECORD_KEY}" of dataset.json '
                f"as background. If it keeps the inherited loss, set `{SUPPORT_ATTRIBUTE} = True` in it."
            )


class PartialSupervision:
    """Holds each case's drawn classes on `device`, so that a step copies nothing from the host for them."""

    def __init__(
        self,
        record: UndrawnLabels,
        training_cases: Sequence[str],
        validation_cases: Sequence[str],
        labels: LabelManager,
        device: torch.device,
    ) -> None:
        """Raise InputError if a label is drawn in none of `training_cases`."""
        self.labels = labels
        self.device = device
        annotations = {case: record.get_annotation(case) for case in (*training_cases, *validation_cases)}
        training_annotations = [annotations[case] for case in training_cases]
        for name, ids in record.label_groups.items():
            if not any(annotation.is_drawn(ids) for annotation in training_annotations):
                raise InputError(
                    f"{name} is drawn in none of this fold's training cases, so the model could predict it anywhere. "
                    f"Give each fold such a case in {SPLITS}, and raise num_training_cases if it is set."
                )
        classes = labels.foreground_regions if labels.has_regions else labels.foreground_labels
        background = [] if labels.has_regions else [False]
        table = [[*background, *map(annotation.is_drawn, classes)] for annotation in annotations.values()]
        self._drawn_by_case = dict(zip(annotations, torch.tensor(table).to(device), strict=True))
        partial_count = sum(bool(annotation.undrawn) for annotation in training_annotations)
        self.description = f"{partial_count} training cases have undrawn labels, so the loss is marginal."

    def _get_drawn(self, batch: dict[str, Any]) -> Tensor:
        return torch.stack([self._drawn_by_case[case] for case in batch["keys"]])

    def bind_loss(self, loss: nn.Module, batch: dict[str, Any]) -> Callable[..., Tensor]:
        """Return `loss` as a function of the outputs and targets of `batch`."""
        if not isinstance(loss, MarginalLoss):
            raise InputError(
                f'The trainer\'s loss is {type(loss).__name__}, which would learn the "{RECORD_KEY}" of dataset.json '
                "as background. Keep the inherited loss, or subclass MarginalLoss."
            )
        return partial(loss, drawn=self._get_drawn(batch))

    def run_validation_step(self, network: nn.Module, loss: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Return what nnU-Net's `validation_step` does, with each class counted only where it is drawn."""
        image, targets = tree_map(
            lambda part: part.to(self.device, non_blocking=True), (batch["data"], batch["target"])
        )
        outputs = network(image)
        count_voxels = _count_region_voxels if self.labels.has_regions else _count_label_voxels
        counts = count_voxels(tree_leaves(outputs)[0].flatten(2), tree_leaves(targets)[0].flatten(2))
        counts = (counts * self._get_drawn(batch)).sum(1)
        overlap, predicted, reference = counts if self.labels.has_regions else counts[:, 1:]
        return {
            "loss": self.bind_loss(loss, batch)(outputs, targets),
            "tp_hard": overlap,
            "fp_hard": predicted - overlap,
            "fn_hard": reference - overlap,
        }


def _count_region_voxels(logits: Tensor, target: Tensor) -> Tensor:
    """Return the voxel counts of the overlap, the prediction and the reference, as (3, batch, classes)."""
    class_count = logits.shape[1]
    is_labeled = (target[:, class_count:] == 0).all(1, keepdim=True)
    predicted = (logits > 0) & is_labeled
    reference = (target[:, :class_count] != 0) & is_labeled
    return torch.stack([mask.sum(2) for mask in (predicted & reference, predicted, reference)])


def _count_label_voxels(logits: Tensor, target: Tensor) -> Tensor:
    """As `_count_region_voxels`, from a confusion matrix. `bincount` would synchronize with the host."""
    batch_size, class_count, _ = logits.shape
    indices = target[:, 0].long() * class_count + logits.argmax(1)
    # The last row is for the ignore label, which follows the classes.
    counts = indices.new_zeros(batch_size, (class_count + 1) * class_count)
    counts.scatter_add_(1, indices, torch.ones_like(indices))
    confusion = counts.unflatten(1, (-1, class_count))[:, :class_count]
    return torch.stack([confusion.diagonal(0, 1, 2), confusion.sum(1), confusion.sum(2)])
