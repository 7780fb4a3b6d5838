"""Measures a preprocessed scan and its mask. Training cases and predictions are measured alike, so they compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from wmcg_nnunet.results.models import get_label_groups

MAX_LATTICE_POINTS = 2**21
MAX_INTENSITY_POINTS = 2**16
AIR_FRACTION = 0.05  # the lowest part of a channel's range is air or padding, whose amount depends on the field of view
MIN_COMPONENT_FRACTION = 0.1  # of the structure's volume
QUARTILE_COUNT = 4
ROUGHNESS_INDEX = QUARTILE_COUNT

type Lattice = tuple[slice, ...]


@dataclass
class Features:
    """The arrays have one row per structure, which is a label or a region, unless noted. NaN marks a missing value."""

    intensities: np.ndarray  # one row per channel: the mean of each quartile, then the logarithm of the roughness
    extent_mm: np.ndarray  # the field of view along each axis
    volumes_ml: np.ndarray
    means: np.ndarray  # one column per channel
    component_counts: np.ndarray
    centroids_mm: np.ndarray  # one column per axis
    touches_border: np.ndarray


def list_structures(dataset_json: dict[str, Any]) -> dict[str, list[int]]:
    """Return the mask values of each structure by name, in an order that does not depend on that of `dataset_json`."""
    groups = {name: sorted(values) for name, values in get_label_groups(dataset_json).items() if any(values)}
    return dict(sorted(groups.items(), key=lambda item: item[1]))


def create_lattice(shape: Sequence[int], spacing: Sequence[float], max_points: int = MAX_LATTICE_POINTS) -> Lattice:
    """Return the slices that select at most `max_points` voxels, as evenly in mm as whole strides allow."""
    strides = np.ones(len(shape), int)
    while (counts := np.ceil(np.divide(shape, strides))).prod() > max_points:
        strides[np.where(counts > 1, (strides + 1) * spacing, np.inf).argmin()] += 1
    return tuple(slice(0, None, stride) for stride in strides.tolist())


def count_voxels(mask: np.ndarray, groups: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the number of voxels of each group of mask values."""
    values = mask.ravel("K")
    counts = np.bincount(values[values > 0], minlength=max(map(max, groups)) + 1)
    return np.array([counts[group].sum() for group in map(list, groups)])


def _measure_intensities(channel: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """The roughness is the mean difference between neighbors along the finest axis, in standard deviations."""
    lattice = create_lattice(channel.shape, spacing, MAX_INTENSITY_POINTS)
    axis = int(np.where(np.array(channel.shape) > 1, spacing, np.inf).argmin())
    values, neighbors = (
        channel[(slice(None),) * axis + (bounds,)][lattice].astype(float) for bounds in (slice(-1), slice(1, None))
    )
    low, high = np.percentile(values, (0, 99.5))
    is_body = values >= low + AIR_FRACTION * (high - low)
    body = np.sort(values[is_body]).repeat(QUARTILE_COUNT)
    roughness = np.abs(values - neighbors)[is_body].mean() / max(body.std(), 1e-6)
    return np.append(body.reshape(QUARTILE_COUNT, -1).mean(1), np.log(max(roughness, 1e-3)))


def _count_components(is_member: np.ndarray) -> int:
    components, _ = ndimage.label(is_member, np.ones((3, 3, 3)))
    sizes = np.bincount(components[is_member])
    return max(int((sizes >= MIN_COMPONENT_FRACTION * sizes.sum()).sum()), 1)


def measure_features(
    voxels: np.ndarray,
    spacing: Sequence[float],
    sampled_mask: np.ndarray,
    volumes_ml: np.ndarray,
    groups: Sequence[Sequence[int]],
) -> Features:
    """Measure one case on the network's grid.

    Args:
        voxels: The normalized scan, as (channels, D, H, W).
        spacing: Its voxel size in mm.
        sampled_mask: The mask at the points of `create_lattice`.
        volumes_ml: Each structure's volume in the whole mask, since a small one can lie between those points.
        groups: The mask values of each structure.
    """
    lattice = create_lattice(voxels.shape[1:], spacing)
    samples = voxels[:, *lattice]
    lattice_spacing = np.multiply(spacing, [bounds.step for bounds in lattice])
    features = Features(
        intensities=np.array([_measure_intensities(channel, spacing) for channel in voxels]),
        extent_mm=np.multiply(voxels.shape[1:], spacing),
        volumes_ml=volumes_ml,
        means=np.full((len(groups), len(voxels)), np.nan),
        component_counts=np.full(len(groups), np.nan),
        centroids_mm=np.full((len(groups), 3), np.nan),
        touches_border=np.zeros(len(groups), bool),
    )
    boxes = ndimage.find_objects(sampled_mask, max(map(max, groups)))
    for index, values in enumerate(groups):
        corners = [[(bounds.start, bounds.stop) for bounds in box] for value in values if (box := boxes[value - 1])]
        if not corners:
            continue
        start = np.min(corners, (0, 2))
        stop = np.max(corners, (0, 2))
        box = tuple(map(slice, start, stop))
        is_member = np.isin(sampled_mask[box], values)
        features.means[index] = samples[:, *box][:, is_member].mean(1)
        features.component_counts[index] = _count_components(is_member)
        features.centroids_mm[index] = (start + np.mean(is_member.nonzero(), 1)) * lattice_spacing
        features.touches_border[index] = (start == 0).any() or (stop == sampled_mask.shape).any()
    return features
