"""Overlap and surface distances of each label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.ndimage import find_objects

from wmcg_nnunet.evaluation.surfaces import compute_hd95, compute_surface_dice
from wmcg_nnunet.images.label_lists import LabelGroups

Outcome = Literal["found", "missed", "absent", "false positive", "not drawn"]
Box = tuple[slice, ...]

METRICS = {"dice": "Dice", "hd95": "HD95 (mm)", "surface_dice": "Surface Dice"}


@dataclass(frozen=True)
class Score:
    """The metrics of one label in one case. They are NaN if `outcome` is "absent" or "not drawn"."""

    dice: float
    hd95: float  # in mm
    surface_dice: float
    outcome: Outcome


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Dice coefficient of two boolean masks, of which at least one must be non-empty."""
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))


def score_label(
    predicted: np.ndarray, reference: np.ndarray, spacing: Sequence[float], tolerance: float, diagonal: float
) -> Score:
    """Score two boolean masks. If exactly one is empty, Dice is 0 and HD95 is `diagonal`, the scan's diagonal in mm."""
    if not reference.any():
        if predicted.any():
            return Score(0.0, diagonal, 0.0, "false positive")
        return Score(np.nan, np.nan, np.nan, "absent")
    if not predicted.any():
        return Score(0.0, diagonal, 0.0, "missed")
    hd95 = compute_hd95(predicted, reference, spacing)
    surface_dice = compute_surface_dice(predicted, reference, spacing, tolerance)
    return Score(compute_dice(predicted, reference), hd95, surface_dice, "found")


def compute_label_dice(
    predicted: np.ndarray, reference: np.ndarray, label_groups: LabelGroups, scored_mask: np.ndarray | None = None
) -> list[float | None]:
    """Compute the Dice coefficient of each label from one confusion matrix.

    Args:
        predicted: Integer label map.
        reference: Integer label map of the same shape.
        label_groups: The ids of each label to score.
        scored_mask: Boolean mask of the voxels to count. Default: all voxels.

    Returns:
        One Dice coefficient per entry of `label_groups`, or None where both maps lack the label.
    """
    id_count = max(int(predicted.max()), int(reference.max()), *map(max, label_groups.values())) + 1
    pair_counts = np.zeros(id_count**2, np.int64)
    # Count plane by plane along the axis with the largest stride, and only where either map has foreground.
    axis = int(np.argmax(np.abs(predicted.strides)))
    for index in range(predicted.shape[axis]):
        plane: tuple[slice | int, ...] = (*[slice(None)] * axis, index)
        predicted_plane = predicted[plane]
        reference_plane = reference[plane]
        is_counted = (predicted_plane != 0) | (reference_plane != 0)
        if scored_mask is not None:
            is_counted = is_counted & scored_mask[plane]
        pair_ids = predicted_plane[is_counted].astype(np.intp) * id_count + reference_plane[is_counted].astype(np.intp)
        pair_counts += np.bincount(pair_ids, minlength=id_count**2)
    confusion = pair_counts.reshape(id_count, id_count)
    scores = []
    for labels in label_groups.values():
        total = confusion[labels].sum() + confusion[:, labels].sum()
        scores.append(float(2 * confusion[np.ix_(labels, labels)].sum() / total) if total else None)
    return scores


def _has_label(volume: np.ndarray, labels: list[int]) -> np.ndarray:
    return volume == labels[0] if len(labels) == 1 else np.isin(volume, labels)


def _merge_boxes(boxes: list[Box]) -> Box:
    if not boxes:
        return (slice(0, 1),) * 3
    return tuple(
        slice(min(side.start for side in sides), max(side.stop for side in sides)) for sides in zip(*boxes, strict=True)
    )


def _find_foreground_box(volume: np.ndarray) -> list[Box]:
    """Return the bounding box of all labels, if there are any. Projections find it faster than `find_objects`."""
    plane = volume.max(0)
    indices = [np.flatnonzero(profile) for profile in (volume.max((1, 2)), plane.max(1), plane.max(0))]
    return [tuple(slice(axis[0], axis[-1] + 1) for axis in indices)] if plane.any() else []


def _find_label_boxes(volume: np.ndarray, label_groups: LabelGroups) -> dict[str, list[Box]]:
    """Return the bounding box of each id of each label group that occurs in `volume`."""
    boxes = find_objects(volume, max((label for labels in label_groups.values() for label in labels), default=1))
    return {
        label_name: [box for label in labels if (box := boxes[label - 1])]
        for label_name, labels in label_groups.items()
    }


def score_case(
    predicted: np.ndarray,
    reference: np.ndarray,
    label_groups: LabelGroups,
    spacing: Sequence[float],
    tolerance: float,
    ignore_label: int | list[int] | None = None,
    predicted_groups: LabelGroups | None = None,
) -> dict[str, Score]:
    """Score two label maps, each label within its bounding box.

    Args:
        predicted: Integer label map of shape (D, H, W).
        reference: Integer label map of the same shape.
        label_groups: The ids in `reference` of each label to score.
        spacing: Voxel size along each axis, in mm.
        tolerance: Tolerance of the surface Dice, in mm.
        ignore_label: The id or ids in `reference` whose voxels are excluded from both maps.
        predicted_groups: The ids in `predicted` of each label, if they differ from `label_groups`.

    Returns:
        The score of each label, by name.
    """
    predicted_groups = predicted_groups or label_groups
    diagonal = float(np.linalg.norm(np.multiply(reference.shape, spacing)))
    foreground_box = _merge_boxes([*_find_foreground_box(predicted), *_find_foreground_box(reference)])
    predicted = predicted[foreground_box]
    reference = reference[foreground_box]
    if ignore_label:
        is_ignored = _has_label(reference, np.atleast_1d(ignore_label).tolist())
        predicted = np.where(is_ignored, 0, predicted)
        reference = np.where(is_ignored, 0, reference)
    predicted_boxes = _find_label_boxes(predicted, predicted_groups)
    reference_boxes = _find_label_boxes(reference, label_groups)
    scores = {}
    for label_name, labels in label_groups.items():
        box = _merge_boxes(predicted_boxes[label_name] + reference_boxes[label_name])
        predicted_mask = _has_label(predicted[box], predicted_groups[label_name])
        reference_mask = _has_label(reference[box], labels)
        scores[label_name] = score_label(predicted_mask, reference_mask, spacing, tolerance, diagonal)
    return scores
