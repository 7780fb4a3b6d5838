"""Moves label maps and channels onto a scan's voxel grid by their world coordinates."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np
import SimpleITK as sitk

from wmcg_nnunet.images.geometry import get_affine_in_mm, get_array, reorient_image

MAX_LATTICE_ERROR = 0.25  # in voxels
OVERLAP_SAMPLES_PER_AXIS = 20

Box = tuple[slice, ...]


@dataclass(frozen=True)
class ProjectedLabels:
    """The part of a label map that lies within a scan, on that scan's grid."""

    box: Box  # within the scan
    voxels: np.ndarray
    outside_values: np.ndarray  # the value of each nonzero source voxel that lies outside the scan
    is_resampled: bool


def find_bounding_box(voxels: np.ndarray) -> Box:
    """Return the slices that enclose the nonzero `voxels`. They are empty if there is none."""
    box = [slice(None)] * voxels.ndim
    # Each reduction reads only what the previous ones left, starting with the axis that is slowest in memory.
    for axis in np.argsort(np.abs(voxels.strides))[::-1]:
        other_axes = tuple(other for other in range(voxels.ndim) if other != axis)
        indices = np.flatnonzero(voxels[tuple(box)].any(other_axes))
        if not len(indices):
            return (slice(0, 0),) * voxels.ndim
        box[axis] = slice(int(indices[0]), int(indices[-1]) + 1)
    return tuple(box)


def translate_affine(affine: np.ndarray, offset: np.ndarray | list[int]) -> np.ndarray:
    """Return the affine of the grid whose first voxel is at the index `offset` of `affine`."""
    return affine @ nib.affines.from_matvec(np.eye(3), offset)


def _list_corners(shape: tuple[int, ...]) -> np.ndarray:
    return np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(shape) - 1)


def _resample(voxels: np.ndarray, to_source: np.ndarray, shape: tuple[int, ...], is_linear: bool = False) -> np.ndarray:
    """Sample `voxels` on a grid of `shape`. `to_source` maps the grid's indices to indices of `voxels`.

    Outside `voxels`, the result is their minimum with `is_linear`, and otherwise 0.
    """
    source = sitk.GetImageFromArray(voxels.T)
    transform = sitk.AffineTransform(to_source[:3, :3].ravel().tolist(), to_source[:3, 3].tolist())
    result = sitk.Resample(
        source,
        list(map(int, shape)),
        transform,
        sitk.sitkLinear if is_linear else sitk.sitkNearestNeighbor,
        defaultPixelValue=float(voxels.min()) if is_linear else 0,
        outputPixelType=sitk.sitkFloat32 if is_linear else source.GetPixelID(),
    )
    return sitk.GetArrayFromImage(result).T


def project_labels(labels: nib.Nifti1Image, scan: nib.Nifti1Image) -> ProjectedLabels:
    """Move `labels` onto the grid of `scan`, which is in RAS orientation, with nearest-neighbor interpolation."""
    labels = reorient_image(labels, "RAS")
    voxels = get_array(labels)
    to_scan = np.linalg.solve(get_affine_in_mm(scan), get_affine_in_mm(labels))
    source_corners = _list_corners(voxels.shape)
    corners = nib.affines.apply_affine(to_scan, source_corners)
    offset = np.rint(corners[0]).astype(int)
    is_aligned = np.abs(corners - source_corners - offset).max() <= MAX_LATTICE_ERROR

    outside_values = voxels.ravel(order="K")[:0]
    if (corners < -0.5).any() or (corners > np.array(scan.shape) - 0.5).any():
        is_inside = _resample(np.ones(scan.shape, np.uint8, order="F"), to_scan, voxels.shape)
        outside_values = voxels[(is_inside == 0) & (voxels != 0)]

    margin = 0 if is_aligned else np.abs(to_scan[:3, :3]).sum(1) / 2 + 1
    start = np.clip(np.rint(corners.min(0) - margin), 0, scan.shape).astype(int)
    stop = np.clip(np.rint(corners.max(0) + margin) + 1, start, scan.shape).astype(int)
    if (stop == start).any():
        projected = np.zeros(stop - start, voxels.dtype)
    elif is_aligned:
        projected = voxels[tuple(map(slice, start - offset, stop - offset))]
    else:
        projected = _resample(voxels, translate_affine(np.linalg.inv(to_scan), start), tuple(stop - start))
    return ProjectedLabels(tuple(map(slice, start, stop)), projected, outside_values, not is_aligned)


def compute_covered_fraction(image: nib.Nifti1Image, cover: nib.Nifti1Image) -> float:
    """Estimate the fraction of the field of view of `image` that lies within that of `cover`."""
    fractions = (np.indices((OVERLAP_SAMPLES_PER_AXIS,) * 3).reshape(3, -1).T + 0.5) / OVERLAP_SAMPLES_PER_AXIS
    to_cover = np.linalg.solve(get_affine_in_mm(cover), get_affine_in_mm(image))
    indices = nib.affines.apply_affine(to_cover, fractions * image.shape - 0.5)
    return float(((indices >= -0.5) & (indices <= np.array(cover.shape) - 0.5)).all(1).mean())


def resample_channel(channel: nib.Nifti1Image, scan: nib.Nifti1Image) -> np.ndarray:
    """Interpolate `channel` linearly on the grid of `scan`. Voxels that it does not cover get its minimum."""
    to_channel = np.linalg.solve(get_affine_in_mm(channel), get_affine_in_mm(scan))
    return _resample(get_array(channel), to_channel, scan.shape, is_linear=True)
