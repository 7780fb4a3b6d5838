"""Stacks the planar masks of a DICOM SEG or RTSTRUCT into volumes. Vectors are in DICOM's patient coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

import nibabel as nib
import numpy as np

from wmcg_nnunet.images.dicom.series import Series, get_slice_positions
from wmcg_nnunet.images.geometry import LPS_TO_RAS, check_size, get_affine_in_mm
from wmcg_nnunet.images.memory import require_memory
from wmcg_nnunet.images.regridding import translate_affine

POSITION_TOLERANCE = 0.2  # in slice spacings
MIN_PLANES_FOR_SPACING = 3


class Plane(NamedTuple):
    origin: np.ndarray  # of its first pixel
    pixels: np.ndarray  # boolean, as (columns, rows)


@dataclass(frozen=True)
class NamedMask:
    name: str
    image: nib.Nifti1Image | None  # cropped; None if the structure is empty or has a `problem`
    problem: str = ""  # the error message, which applies only if the structure is used


@dataclass(frozen=True)
class SliceStack:
    """The parallel slices on which structures can have been drawn. They can be tilted and unevenly spaced."""

    origin: np.ndarray  # of any slice's first pixel
    steps: np.ndarray  # (3, 2): to the next column, and to the next row
    normal: np.ndarray
    direction: np.ndarray  # the displacement of the origin per mm of height
    heights: np.ndarray  # of the slices along `normal`, ascending
    is_referenced: bool = False  # whether the label file names these slices as its source

    @classmethod
    def from_series(cls, series: Series, is_referenced: bool) -> Self:
        heights = get_slice_positions(series.frames)
        _, indices = np.unique(heights.round(2), return_index=True)
        first = series.frames[indices[0]]
        last = series.frames[indices[-1]]
        direction = (last.origin - first.origin) / np.ptp(heights[indices])
        return cls(first.origin, first.steps, series.frames[0].normal, direction, heights[indices], is_referenced)

    @classmethod
    def from_volume(cls, image: nib.Nifti1Image, axis: int) -> Self:
        """Return the slices of `image` along `axis`."""
        affine = LPS_TO_RAS @ get_affine_in_mm(image)
        steps = np.delete(affine[:3, :3], axis, 1)
        normal = np.cross(*steps.T)
        normal /= np.linalg.norm(normal)
        gap = affine[:3, axis] @ normal
        heights = affine[:3, 3] @ normal + gap * np.arange(max(image.shape[axis], 2))
        return cls(affine[:3, 3], steps, normal, affine[:3, axis] / gap, np.sort(heights))

    @cached_property
    def spacing(self) -> float:
        """The slice spacing of a regular grid that resolves every slice."""
        gaps = np.diff(self.heights)
        regular_heights = np.linspace(self.heights[0], self.heights[-1], len(self.heights))
        if np.abs(self.heights - regular_heights).max() < gaps.mean() / 10:
            return float(gaps.mean())
        return float(gaps.sum() / round(gaps.sum() / max(gaps.min(), np.median(gaps) / 4)))

    def get_affine(self) -> np.ndarray:
        """Return the affine of the regular grid, whose slice 0 is the first slice."""
        origin = self.origin + self.direction * (self.heights[0] - self.origin @ self.normal)
        return nib.affines.from_matvec(np.column_stack([self.steps, self.direction * self.spacing]), origin)

    def is_parallel(self, points: np.ndarray) -> bool:
        """Return whether all `points` lie in one plane that is parallel to the slices."""
        return bool(np.ptp(points @ self.normal) <= POSITION_TOLERANCE * self.spacing)

    def fit_to_planes(self, plane_heights: np.ndarray, declared_spacing: float = 0) -> Self:
        """Return this stack if planes at `plane_heights` were drawn on it, and otherwise a regular stack of them."""
        tolerance = POSITION_TOLERANCE * self.spacing
        heights = np.unique(plane_heights)
        heights = heights[np.diff(heights, prepend=-np.inf) > tolerance / 2]
        gaps = np.diff(heights)
        inner_heights = heights[(heights > self.heights[0]) & (heights < self.heights[-1])]
        is_on_slices = bool((np.abs(inner_heights[:, None] - self.heights).min(1) <= tolerance).all())
        if is_on_slices and self.is_referenced:
            return self
        spacing = self.spacing
        if declared_spacing and np.allclose(
            gaps / declared_spacing, np.rint(gaps / declared_spacing).clip(1), atol=0.1
        ):
            spacing = declared_spacing
        elif len(heights) >= MIN_PLANES_FOR_SPACING or (len(gaps) and not is_on_slices):
            spacing = gaps[gaps < 1.5 * gaps.min()].mean()
        if is_on_slices and spacing < 1.5 * self.spacing:
            return self
        slice_count = round(np.ptp(heights) / spacing) + 2
        return replace(self, heights=heights[0] + spacing * np.arange(slice_count))

    def _find_slice_indices(self, height: float) -> np.ndarray:
        """Return the slices of the regular grid that are nearest to the slice at `height`."""
        spacing = self.spacing
        if not self.heights[0] - spacing / 2 < height < self.heights[-1] + spacing / 2:
            return np.array([round((height - self.heights[0]) / spacing)])
        grid_heights = self.heights[0] + spacing * np.arange(round(np.ptp(self.heights) / spacing) + 1)
        boundaries = (self.heights[1:] + self.heights[:-1]) / 2
        return np.flatnonzero(np.searchsorted(boundaries, grid_heights) == np.searchsorted(boundaries, height))

    def create_mask(self, planes: Sequence[Plane], name: object) -> nib.Nifti1Image | None:
        """Return the union of `planes` as a cropped volume, or None if it is empty. `name` is for error messages."""
        affine = self.get_affine()
        to_index = np.linalg.inv(affine)
        positioned = [
            (np.array([*np.rint(nib.affines.apply_affine(to_index, origin)[:2]), index], int), pixels)
            for origin, pixels in planes
            if pixels.any()
            for index in self._find_slice_indices(origin @ self.normal)
        ]
        if not positioned:
            return None
        start = np.min([offset for offset, _ in positioned], 0)
        stop = np.max([offset + (*pixels.shape, 1) for offset, pixels in positioned], 0)
        shape = tuple(map(int, stop - start))
        check_size(shape, name)
        require_memory(prod(shape), name)
        voxels = np.zeros(shape, np.uint8, order="F")
        for offset, pixels in positioned:
            column, row, index = offset - start
            voxels[column : column + pixels.shape[0], row : row + pixels.shape[1], index] |= pixels
        return nib.Nifti1Image(voxels, LPS_TO_RAS @ translate_affine(affine, start))
