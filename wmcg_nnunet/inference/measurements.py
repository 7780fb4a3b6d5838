"""Measures each label's volume and mean intensities: the rows of volumes.csv."""

from collections.abc import Mapping, Sequence

import nibabel as nib
import numpy as np

from wmcg_nnunet.images.geometry import get_affine_in_mm, get_array, get_orientation, reorient_image
from wmcg_nnunet.inference.records import VolumeRow

VOLUME_COLUMNS = ("case", "organ", "volume_ml", "label")
MEAN_COLUMN_PREFIX = "mean_intensity_"
SIGNIFICANT_DIGITS = 6  # not decimals, since a diffusion coefficient is near 0.001


def _compute_mean(total: float, voxel_count: int) -> float | None:
    return float(f"{total / voxel_count:.{SIGNIFICANT_DIGITS}g}") if voxel_count else None


def compute_volume_rows(
    case_name: str, mask: nib.Nifti1Image, channels: Mapping[str, nib.Nifti1Image], label_groups: dict[str, list[int]]
) -> list[VolumeRow]:
    """Return a row for each label or region. `channels` are on the grid of `mask`, in any axis order."""
    axes = np.argsort(np.abs(get_array(mask).strides))[::-1]  # in memory order
    labels = get_array(mask).transpose(axes)
    is_foreground = labels > 0
    foreground_labels = labels[is_foreground]
    label_count = max(map(max, label_groups.values())) + 1
    voxel_counts = np.bincount(foreground_labels, minlength=label_count)
    intensity_sums = {}
    for channel_name, channel in channels.items():
        intensities = get_array(reorient_image(channel, get_orientation(mask))).transpose(axes)[is_foreground]
        intensity_sums[channel_name] = np.bincount(foreground_labels, intensities.astype(float), label_count)
    voxel_ml = abs(np.linalg.det(get_affine_in_mm(mask))) / 1000
    rows = []
    for name, values in label_groups.items():
        voxel_count = int(voxel_counts[values].sum())
        means = {channel: _compute_mean(sums[values].sum(), voxel_count) for channel, sums in intensity_sums.items()}
        volume_ml = round(float(voxel_count * voxel_ml), 3)
        label = " ".join(map(str, values))
        rows.append(VolumeRow(case=case_name, organ=name, volume_ml=volume_ml, label=label, mean_intensities=means))
    return rows


def _get_volume_cells(row: Mapping[str, object]) -> dict[str, object]:
    return {column: row[column] for column in VOLUME_COLUMNS}


def has_same_volumes(first: Sequence[VolumeRow], second: Sequence[VolumeRow]) -> bool:
    """Compare rows without their mean intensities, which older records lack."""
    return list(map(_get_volume_cells, first)) == list(map(_get_volume_cells, second))


def flatten_volume_rows(rows: Sequence[VolumeRow]) -> list[dict[str, object]]:
    """Return `rows` with a column for every channel that any of them has. A missing mean is None."""
    channel_names = dict.fromkeys(name for row in rows for name in row.get("mean_intensities", {}))
    table = []
    for row in rows:
        means = row.get("mean_intensities", {})
        table.append(_get_volume_cells(row) | {MEAN_COLUMN_PREFIX + name: means.get(name) for name in channel_names})
    return table
