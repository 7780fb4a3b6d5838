"""Measures how each label of one case agrees with its prediction, and how much each possible correction gains."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from wmcg_nnunet.evaluation.audit.alignment import LabelSample
from wmcg_nnunet.evaluation.masks import Mask
from wmcg_nnunet.images.geometry import get_array, get_spacing_in_mm, reorient_image
from wmcg_nnunet.images.label_lists import LabelGroups

# The two ends of each RAS axis.
DIRECTIONS = ("left", "right", "posterior", "anterior", "inferior", "superior")
MAX_SWAP_LOSS = 0.1  # of the Dice of either predicted structure; a larger loss indicates merged labels


@dataclass
class Measurements:
    """The values of one case, each with a leading axis of structures unless noted. A gain is an increase in Dice."""

    is_drawn: np.ndarray
    label_ml: np.ndarray
    predicted_ml: np.ndarray
    dice: np.ndarray
    centroid_mm: np.ndarray  # of the label, in RAS
    shift_mm: np.ndarray  # from the prediction to the label, in RAS
    shift_gain: np.ndarray
    end_area_ratio: np.ndarray  # by direction: the label's last slice to its largest; NaN at the border of the grid
    cut_gain: np.ndarray  # by direction: of removing the unlabeled prediction beyond that slice
    swap_partner: np.ndarray  # the index of the structure with the best `swap_gain`
    swap_gain: np.ndarray  # the sum over both structures
    covering_structure: np.ndarray  # the index of the other label that covers the most of the prediction
    covered_ml: np.ndarray
    case_shift_mm: np.ndarray  # of all labels together, of shape (3,)
    case_shift_gain: np.ndarray
    flipped_axes: np.ndarray  # of shape (3,)
    flip_gain: np.ndarray
    has_ignored_voxels: np.ndarray  # a scalar
    voxel_ml: np.ndarray  # a scalar

    @classmethod
    def stack(cls, cases: Sequence[Self]) -> Self:
        """Return the values of `cases` with an additional leading axis."""
        return cls(*(np.stack([getattr(case, field.name) for case in cases]) for field in fields(cls)))


class _IndexedMap:
    """A label map in Fortran order, with the flat voxel indices of each structure."""

    def __init__(self, voxels: np.ndarray, value_groups: Sequence[list[int]]) -> None:
        self.voxels = voxels
        self.flat = voxels.ravel("F")
        foreground = np.flatnonzero(self.flat != 0)
        values = self.flat[foreground]
        value_count = max([int(values.max(initial=0)), *(value for group in value_groups for value in group)]) + 1
        boundaries = np.bincount(values, minlength=value_count).cumsum()
        indices_by_value = np.split(foreground[values.argsort(kind="stable")], boundaries[:-1])
        self.indices = [np.concatenate([indices_by_value[value] for value in (0, *group)]) for group in value_groups]
        self.counts = np.array([len(indices) for indices in self.indices])
        self.is_member = np.zeros((len(value_groups), value_count), bool)
        for row, group in zip(self.is_member, value_groups, strict=True):
            row[group] = True

    def count_per_slice(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return, for each axis, the number of `indices` in each slice."""
        profiles = []
        for length in self.voxels.shape:
            quotients = indices // length
            profiles.append(np.bincount(indices - quotients * length, minlength=length))
            indices = quotients
        return profiles

    def count_overlaps(self, indices: np.ndarray) -> np.ndarray:
        """Return how many of `indices` lie in each structure."""
        counts = np.bincount(self.flat[indices], minlength=self.is_member.shape[1])
        values = np.flatnonzero(counts)
        return self.is_member[:, values] @ counts[values]


def _find_center(profiles: list[np.ndarray]) -> list[float]:
    """Return the median voxel index along each axis, which distant false positives affect less than the mean."""
    totals = [profile.cumsum() for profile in profiles]
    return [total.searchsorted(total[-1] / 2) if total[-1] else np.nan for total in totals]


def _compute_centroid(profiles: list[np.ndarray]) -> list[float]:
    return [profile @ np.arange(len(profile)) / max(profile.sum(), 1) for profile in profiles]


def _measure_end(label_areas: np.ndarray, unlabeled_areas: np.ndarray) -> tuple[float, int]:
    """Return the relative area of the label's last slice, and the number of unlabeled predicted voxels beyond it."""
    # The most abrupt end is used, so that isolated voxels or a gap do not hide it.
    index = int((label_areas - 2 * np.append(label_areas[1:], 0)).argmax())
    if index == len(label_areas) - 1 or not label_areas[index]:
        return np.nan, 0
    beyond = unlabeled_areas[index + 1 :]
    is_continued = np.logical_and.accumulate((beyond > 0) & (2 * label_areas[index + 1 :] < label_areas[index]))
    return label_areas[index] / label_areas.max(), beyond[is_continued].sum()


def _find_swaps(dice_matrix: np.ndarray, is_exclusive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each structure's best partner and the gain of that swap. `dice_matrix` is label by prediction."""
    gains = dice_matrix - dice_matrix.diagonal()
    is_possible = is_exclusive & (np.minimum(gains, gains.T) > -MAX_SWAP_LOSS)
    pair_gains = np.where(is_possible, gains + gains.T, 0)
    return pair_gains.argmax(1), pair_gains.max(1)


def _find_weighted_median(offsets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.quantile(offsets, 0.5, axis=0, weights=weights + 1e-6, method="inverted_cdf")


def _find_exclusive_pairs(label_groups: LabelGroups) -> np.ndarray:
    """Return whether two structures have no id in common. Regions can overlap."""
    id_sets = [set(ids) for ids in label_groups.values()]
    return np.array([[first.isdisjoint(second) for second in id_sets] for first in id_sets])


def measure_case(
    prediction: Mask, label: Mask, label_groups: LabelGroups, is_drawn: Sequence[bool], ignore_label: int | None
) -> Measurements:
    """Measure every structure of one case.

    Args:
        prediction: The held-out mask.
        label: The training label, on the same grid.
        label_groups: The ids of each structure.
        is_drawn: Whether each structure was drawn in this case. The others count as empty in both masks.
        ignore_label: The id in `label` whose voxels are excluded from both masks.

    Returns:
        The measurements, in the order of `label_groups`.
    """
    images = [reorient_image(mask.image, "RAS") for mask in (prediction, label)]
    spacing = get_spacing_in_mm(images[1])
    volumes = [np.asfortranarray(get_array(image)) for image in images]
    if ignored_values := label.get_ignored_values(ignore_label):
        is_scored = ~np.isin(volumes[1], ignored_values)
        volumes = [np.multiply(volume, is_scored, order="F") for volume in volumes]
    groups = list(zip(label_groups.items(), is_drawn, strict=True))
    predicted, labeled = (
        _IndexedMap(volume, [mask.get_values(*group) if is_audited else [] for group, is_audited in groups])
        for volume, mask in zip(volumes, (prediction, label), strict=True)
    )
    is_exclusive = _find_exclusive_pairs(label_groups) & np.outer(is_drawn, is_drawn)

    overlaps = np.array([predicted.count_overlaps(indices) for indices in labeled.indices])
    dice_matrix = 2 * overlaps / np.maximum(labeled.counts[:, None] + predicted.counts, 1)
    dice = dice_matrix.diagonal().copy()
    swap_partner, swap_gain = _find_swaps(dice_matrix, is_exclusive)
    covered_counts = overlaps * is_exclusive

    centroids, label_centers, predicted_centers = np.empty((3, len(groups), 3))
    ends = np.empty((len(groups), len(DIRECTIONS), 2))
    for index, indices in enumerate(predicted.indices):
        label_profiles = labeled.count_per_slice(labeled.indices[index])
        centroids[index] = _compute_centroid(label_profiles)
        label_centers[index] = _find_center(label_profiles)
        predicted_centers[index] = _find_center(predicted.count_per_slice(indices))
        # A planar boundary with a neighbor is no cut.
        is_occupied = labeled.is_member[index] | labeled.is_member[is_exclusive[index]].any(0)
        unlabeled_profiles = predicted.count_per_slice(indices[~is_occupied[labeled.flat[indices]]])
        profile_pairs = zip(label_profiles, unlabeled_profiles, strict=True)
        ends[index] = [
            _measure_end(first[::step], second[::step]) for first, second in profile_pairs for step in (-1, 1)
        ]
    remaining_counts = (labeled.counts + predicted.counts)[:, None] - ends[..., 1]

    sample = LabelSample(labeled.indices, predicted.counts, predicted.voxels, predicted.is_member, spacing)
    offsets, shift_gain = sample.find_offsets(np.nan_to_num(predicted_centers - label_centers))
    median_offset = _find_weighted_median(offsets, (dice + shift_gain).clip(0))
    case_offsets, case_shift_gain = sample.find_offsets(np.tile(median_offset, (len(groups), 1)), is_shared=True)
    flipped_axes, flip_gain = sample.find_flip()

    voxel_ml = spacing.prod() / 1000
    return Measurements(
        is_drawn=np.array(is_drawn),
        label_ml=labeled.counts * voxel_ml,
        predicted_ml=predicted.counts * voxel_ml,
        dice=dice,
        centroid_mm=centroids * spacing,
        shift_mm=-offsets * spacing,
        shift_gain=shift_gain,
        end_area_ratio=ends[..., 0],
        cut_gain=dice[:, None] * ends[..., 1] / np.maximum(remaining_counts, 1),
        swap_partner=swap_partner,
        swap_gain=swap_gain,
        covering_structure=covered_counts.argmax(0),
        covered_ml=covered_counts.max(0) * voxel_ml,
        case_shift_mm=-case_offsets[0] * spacing,
        case_shift_gain=case_shift_gain,
        flipped_axes=flipped_axes,
        flip_gain=flip_gain,
        has_ignored_voxels=np.array(bool(ignored_values)),
        voxel_ml=voxel_ml,
    )
