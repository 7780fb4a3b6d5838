"""Assembles the slices of a series into a volume. The geometry comes from slice positions, never from thickness."""

from dataclasses import dataclass
from itertools import groupby

import nibabel as nib
import numpy as np
from scipy import ndimage

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.dicom.completeness import check_is_complete
from wmcg_nnunet.images.dicom.frames import Frame, read_pixels
from wmcg_nnunet.images.dicom.series import POSITION_TOLERANCE_MM, Series, get_slice_positions
from wmcg_nnunet.images.geometry import LPS_TO_RAS, check_size
from wmcg_nnunet.images.memory import VolumeHeader, check_fits_in_memory

GRID_TOLERANCE = 0.1  # in voxels: positions are stored with few digits


def _read_planes(frames: list[Frame]) -> dict[Frame, np.ndarray]:
    planes = {}
    for file, group in groupby(
        sorted(frames, key=lambda frame: (str(frame.file), frame.index)), lambda frame: frame.file
    ):
        file_frames = list(group)
        for frame, plane in zip(file_frames, read_pixels(file, [frame.index for frame in file_frames]), strict=True):
            integer_plane = plane.astype(np.int16)
            planes[frame] = integer_plane if np.array_equal(integer_plane, plane) else plane
    return planes


def _group_by_position(frames: list[Frame]) -> list[list[Frame]]:
    """Return the frames at each position, in ascending order along the normal."""
    heights = dict(zip(frames, get_slice_positions(frames), strict=True))
    groups: list[list[Frame]] = []
    for frame in sorted(frames, key=heights.__getitem__):
        if groups and heights[frame] - heights[groups[-1][0]] <= POSITION_TOLERANCE_MM:
            groups[-1].append(frame)
        else:
            groups.append([frame])
    return groups


def _check_duplicates_are_equal(groups: list[list[Frame]], planes: dict[Frame, np.ndarray]) -> None:
    for first, *duplicates in groups:
        for duplicate in duplicates:
            if not np.array_equal(planes[first], planes[duplicate]):
                raise InputError(
                    f"{first.file} and {duplicate.file} are different slices at one position, and no tag splits the "
                    "series into volumes. Put each volume in a separate directory."
                )


def _compute_regular_affine(frames: list[Frame]) -> np.ndarray | None:
    """Return the affine in LPS if `frames` lie on a regular orthogonal grid, and otherwise None."""
    first = frames[0]
    heights = get_slice_positions(frames)
    step = first.normal * (heights[-1] - heights[0]) / (len(frames) - 1)
    affine = nib.affines.from_matvec(np.column_stack([first.steps, step]), first.origin)
    corners = [[frame.origin, frame.origin + frame.steps @ frame.shape] for frame in frames]
    expected = np.array([[(0, 0, index), (*first.shape, index)] for index in range(len(frames))])
    error = nib.affines.apply_affine(np.linalg.inv(affine), np.array(corners)) - expected
    is_regular = np.abs(error).max() < GRID_TOLERANCE and all(frame.shape == first.shape for frame in frames)
    return affine if is_regular else None


@dataclass
class _StackGrid:
    """One in-plane grid that covers every slice."""

    shape: tuple[int, ...]  # columns, rows
    affine: np.ndarray  # from (column, row, height above the first slice)
    offsets: np.ndarray  # (slices, 2): of each slice's first pixel, in pixels of this grid
    scales: np.ndarray  # (slices, 2): of each slice's pixel spacing, relative to this grid's


def _compute_stack_grid(frames: list[Frame]) -> _StackGrid:
    origins = np.array([frame.origin for frame in frames])
    heights = get_slice_positions(frames)
    table_direction = np.median(np.diff(origins, axis=0) / np.diff(heights)[:, None], axis=0)
    spacing = np.min([frame.spacing for frame in frames], axis=0)
    basis = np.column_stack([frames[0].directions * spacing, table_direction])
    starts = np.linalg.solve(basis, (origins - origins[0]).T).T[:, :2]
    scales = np.array([frame.spacing for frame in frames]) / spacing
    ends = starts + scales * (np.array([frame.shape for frame in frames]) - 1)
    low = starts.min(0)
    high = ends.max(0)
    shape = tuple(np.rint(high - low).astype(int) + 1)
    return _StackGrid(shape, nib.affines.from_matvec(basis, origins[0] + basis[:, :2] @ low), starts - low, scales)


def _compute_orthogonal_grid(frames: list[Frame], stack_grid: _StackGrid) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the shape and affine of a grid along the table's motion, at the closest of the slices' spacings."""
    heights = get_slice_positions(frames)
    from_stack = stack_grid.affine
    gaps = np.diff(heights)
    length = heights[-1] - heights[0]
    step = length / round(length / max(gaps.min(), np.median(gaps) / 4))
    # Gram-Schmidt from the table's direction, which preserves the sign of each axis.
    axes, lengths = np.linalg.qr(from_stack[:3, [2, 0, 1]])
    to_patient = (axes * np.diag(lengths))[:, [1, 2, 0]] * (1, 1, step)
    to_stack = np.linalg.solve(from_stack[:3, :3], to_patient)
    extent = np.array([*np.subtract(stack_grid.shape, 1), length])
    corners = np.linalg.solve(to_stack, np.indices((2, 2, 2)).reshape(3, -1) * extent[:, None])
    shape = tuple(int(size) + 1 for size in np.rint(np.ptp(corners, axis=1)))
    return shape, nib.affines.from_matvec(to_patient, from_stack[:3, 3] + to_patient @ corners.min(1))


def _stack_planes(frames: list[Frame], planes: dict[Frame, np.ndarray], grid: _StackGrid) -> np.ndarray:
    stack = np.empty((*grid.shape, len(frames)), np.float32, order="F")
    for index, (frame, offset, scale) in enumerate(zip(frames, grid.offsets, grid.scales, strict=True)):
        plane = planes.pop(frame)
        if plane.shape != grid.shape or np.abs(offset).max() > GRID_TOLERANCE or np.abs(scale - 1).max() > 1e-4:
            plane = ndimage.affine_transform(
                plane,
                np.diag(1 / scale),
                offset=-offset / scale,
                output_shape=grid.shape,
                output=np.float32,
                order=1,
                mode="grid-constant",
                cval=plane.min(),
            )
        stack[:, :, index] = plane
    return stack


def _resample_planes(frames: list[Frame], planes: dict[Frame, np.ndarray], header: VolumeHeader) -> np.ndarray:
    """Interpolate the slices linearly onto the grid of `header`."""
    stack_grid = _compute_stack_grid(frames)
    stack = _stack_planes(frames, planes, stack_grid)
    heights = get_slice_positions(frames) - get_slice_positions(frames)[0]
    gaps = np.diff(heights)
    to_stack = np.linalg.solve(stack_grid.affine, LPS_TO_RAS @ header.affine)[:3]

    volume = np.empty(header.shape, np.float32, order="F")
    fill_value = stack.min()
    in_plane = np.tensordot(to_stack[:, :2], np.indices(header.shape[:2]), 1) + to_stack[:, 3, None, None]
    for index in range(header.shape[2]):
        column, row, height = in_plane + index * to_stack[:, 2, None, None]
        slice_index = np.interp(height, heights, np.arange(len(heights)))
        plane = ndimage.map_coordinates(stack, [column, row, slice_index], order=1, mode="nearest")
        plane[(height < -gaps[0] / 2) | (height > heights[-1] + gaps[-1] / 2)] = fill_value
        volume[:, :, index] = plane
    return volume


def read_series_header(series: Series) -> VolumeHeader:
    """Return the grid that `read_series` gives, from the tags alone. The data type is the largest that it can have."""
    if series.problem:
        raise InputError(series.problem)
    check_size((*np.max([frame.shape for frame in series.frames], axis=0), len(series.frames)), series)
    frames = [group[0] for group in _group_by_position(series.frames)]
    check_is_complete(frames, series)
    shape: tuple[int, ...] = (*frames[0].shape, len(frames))
    affine = _compute_regular_affine(frames)
    if affine is None:
        stack_grid = _compute_stack_grid(frames)
        check_size((*stack_grid.shape, len(frames)), series)
        shape, affine = _compute_orthogonal_grid(frames, stack_grid)
    return VolumeHeader(shape, np.dtype(np.float32), LPS_TO_RAS @ affine)


def read_series(series: Series, by_instance_number: bool = False) -> nib.Nifti1Image:
    """Load `series` with its slices ascending along their normal or, with `by_instance_number`, by their numbers."""
    header = read_series_header(series)
    check_fits_in_memory(header, series)
    planes = _read_planes(series.frames)
    groups = _group_by_position(series.frames)
    _check_duplicates_are_equal(groups, planes)
    frames = [group[0] for group in groups]
    if _compute_regular_affine(frames) is None:
        voxels = _resample_planes(frames, planes, header)
    else:
        voxels = np.stack([planes[frame].T for frame in frames]).T
    volume = nib.Nifti1Image(voxels, header.affine)
    volume.header.set_xyzt_units("mm")
    is_descending = (frames[0].number or 0) > (frames[-1].number or 0)
    return volume.slicer[:, :, ::-1] if by_instance_number and is_descending else volume
