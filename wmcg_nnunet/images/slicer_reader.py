"""Reads 3D Slicer segmentations: NRRD files of named segments, which can overlap in layers and can be cropped."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from math import prod
from pathlib import Path
from typing import IO, Any

import nibabel as nib
import nrrd
import numpy as np

from wmcg_nnunet.archives import is_hidden_file
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.files import find_masks, remove_suffix
from wmcg_nnunet.images.geometry import check_size, get_affine_in_mm, get_array
from wmcg_nnunet.images.memory import VolumeHeader, check_fits_in_memory, require_memory

SEGMENTATION_SUFFIX = ".seg.nrrd"
# The sign of each axis of an NRRD space in RAS.
SPACE_SIGNS = {
    "right-anterior-superior": (1, 1, 1),
    "ras": (1, 1, 1),
    "left-anterior-superior": (-1, 1, 1),
    "las": (-1, 1, 1),
    "left-posterior-superior": (-1, -1, 1),
    "lps": (-1, -1, 1),
}
MAX_GRID_ERROR = 0.25  # in voxels
ESCAPE_SEQUENCE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")


@dataclass(frozen=True)
class Segment:
    name: str
    layer: int
    value: int | None  # None for every nonzero voxel of its layer, as Slicer wrote before version 4.11


@dataclass(frozen=True)
class SegmentationHeader:
    segments: list[Segment]
    stored_grid: VolumeHeader
    scan_grid: VolumeHeader | None  # of the scan that the segments were drawn on
    layer_count: int

    @property
    def voxel_count(self) -> int:
        return max(grid.voxel_count for grid in (self.stored_grid, self.scan_grid) if grid)


@contextmanager
def _open_nrrd(path: Path) -> Iterator[tuple[dict[str, Any], IO[bytes]]]:
    """Yield the header fields and the file at its first voxel. Read errors become InputError."""
    try:
        with path.open("rb") as file:
            # pynrrd drops the non-ASCII characters of undecoded lines, and Slicer writes names in UTF-8.
            lines = [line.decode("utf-8", "replace") for line in takewhile(bytes.strip, file)]
            yield nrrd.read_header(lines or [""]), file
    except InputError:
        raise
    except (nrrd.NRRDError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is truncated or unreadable ({error}). Save or copy it again.") from error


def _parse_segments(fields: dict[str, Any]) -> list[Segment]:
    matches = (re.fullmatch(r"Segment(\d+)_(Name|ID)", key) for key in fields)
    segments = []
    for index in sorted({int(match[1]) for match in matches if match}):
        prefix = f"Segment{index}_"
        stored_name = fields.get(f"{prefix}Name") or fields.get(f"{prefix}ID", "")
        name = ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1][1:], 16)), stored_name)
        value = fields.get(f"{prefix}LabelValue")
        layer = int(fields.get(f"{prefix}Layer", index if value is None else 0))
        segments.append(Segment(name, layer, None if value is None else int(value)))
    return segments


def _find_spatial_axes(fields: dict[str, Any], path: Path) -> list[int]:
    directions = fields.get("space directions", ())
    axes = [axis for axis, vector in enumerate(directions) if vector is not None and np.isfinite(vector).all()]
    if len(axes) != 3 or len(directions) > 4 or fields.get("space", "").lower() not in SPACE_SIGNS:
        raise InputError(f"{path} has no 3D 'space' and 'space directions' fields. Save it again from 3D Slicer.")
    return axes


def _parse_scan_grid(fields: dict[str, Any]) -> VolumeHeader | None:
    """Parse Slicer's reference geometry: a row-major RAS affine, then the index range of each axis."""
    parameters = fields.get("Segmentation_ConversionParameters", "")
    match = re.search(r"Reference image geometry\|((?:[-+.\deE]+;){22})", parameters)
    if match is None:
        return None
    numbers = np.array(match[1].split(";")[:-1], float)
    first_index, last_index = numbers[16:].reshape(3, 2).T
    affine = numbers[:16].reshape(4, 4) @ nib.affines.from_matvec(np.eye(3), first_index)
    shape = tuple(int(length) for length in last_index - first_index + 1)
    return VolumeHeader(shape, np.dtype(np.uint8), affine) if min(shape) > 0 else None


def read_segmentation_header(path: Path) -> SegmentationHeader | None:
    """Return None unless `path` is a Slicer segmentation. The header decides, so a renamed file is recognized."""
    if path.suffix.lower() != ".nrrd":
        return None
    with _open_nrrd(path) as (fields, _):
        segments = _parse_segments(fields)
        if not segments and not any(key.startswith("Segmentation_") for key in fields):
            return None
        axes = _find_spatial_axes(fields, path)
        signs = np.array(SPACE_SIGNS[fields["space"].lower()])
        directions = np.array([fields["space directions"][axis] for axis in axes]) * signs
        affine = nib.affines.from_matvec(directions.T, fields.get("space origin", np.zeros(3)) * signs)
        sizes = [int(size) for size in fields["sizes"]]
        shape = tuple(sizes[axis] for axis in axes)
        layer_count = prod(size for axis, size in enumerate(sizes) if axis not in axes)
        stored_grid = VolumeHeader(shape, np.dtype(np.int16), affine)
        return SegmentationHeader(segments, stored_grid, _parse_scan_grid(fields), layer_count)


def _read_layers(path: Path) -> np.ndarray:
    """Return the voxels as (layer, z, y, x)."""
    with _open_nrrd(path) as (fields, file):
        voxels = nrrd.read_data(fields, file, str(path), index_order="C")
        spatial_axes = [voxels.ndim - 1 - axis for axis in _find_spatial_axes(fields, path)]
    layers = np.moveaxis(voxels, spatial_axes, [-1, -2, -3])
    return layers if layers.ndim == 4 else layers[None]


def _number_combinations(layers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a label map with one label per combination of the layers' values, and those as (layer, label - 1)."""
    foreground = np.zeros(layers.shape[1:], bool)
    for layer in layers:
        foreground |= layer != 0
    values = np.stack([layer[foreground] for layer in layers]).astype(np.int64)
    indices = np.zeros(values.shape[1], np.int64)
    for layer_values in values:
        keys = indices * (layer_values.max(initial=0) + 1) + layer_values
        _, first_occurrences, indices = np.unique(keys, return_index=True, return_inverse=True)
    labels = np.zeros(foreground.shape, np.min_scalar_type(len(first_occurrences)))
    labels[foreground] = indices + 1
    return labels, values[:, first_occurrences]


def read_segmentation(path: Path, header: SegmentationHeader) -> tuple[nib.Nifti1Image, list[list[int]]]:
    """Return one label map for all layers, and for each of `header.segments` the labels that it consists of."""
    check_fits_in_memory(header.stored_grid, path, working_bytes_per_voxel=2 * header.layer_count)
    labels, combinations = _number_combinations(_read_layers(path))
    is_undeclared = combinations != 0
    segment_labels = []
    for segment in header.segments:
        if segment.layer not in range(header.layer_count):
            raise InputError(
                f"{path} puts the segment {segment.name!r} in layer {segment.layer}, but has {header.layer_count} "
                "layers. Save it again from 3D Slicer."
            )
        values = combinations[segment.layer]
        is_member = values != 0 if segment.value is None else values == segment.value
        is_undeclared[segment.layer] &= ~is_member
        segment_labels.append((np.flatnonzero(is_member) + 1).tolist())
    if is_undeclared.any():
        raise InputError(
            f"{path} holds the value {combinations[is_undeclared][0]}, which no segment in its header has. Save it "
            "again from 3D Slicer, or as NIfTI."
        )
    image = nib.Nifti1Image(labels.T, header.stored_grid.affine, dtype=labels.dtype)
    if header.scan_grid:
        image = pad_to_cover(image, header.scan_grid.create_placeholder(), path)
    return image, segment_labels


def pad_to_cover(image: nib.Nifti1Image, grid: nib.Nifti1Image, name: object) -> nib.Nifti1Image:
    """Pad a cropped segmentation with zeros until it covers `grid`. It is unchanged if their voxels do not coincide."""
    voxels = get_array(image)
    if voxels.size == 1 and not voxels.any():  # Slicer's form of an empty segmentation, on an arbitrary grid
        return nib.Nifti1Image(np.zeros(grid.shape, np.uint8, order="F"), get_affine_in_mm(grid))
    affine = get_affine_in_mm(image)
    grid_corners = np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(grid.shape) - 1)
    corners = nib.affines.apply_affine(np.linalg.solve(affine, get_affine_in_mm(grid)), grid_corners)
    indices = np.rint(corners).astype(int)
    before = np.maximum(-indices.min(0), 0)
    after = np.maximum(indices.max(0) + 1 - image.shape, 0)
    if np.abs(corners - indices).max() > MAX_GRID_ERROR or not (before + after).any():
        return image
    shape = tuple(map(int, before + image.shape + after))
    check_size(shape, name)
    require_memory(prod(shape) * voxels.itemsize, name)
    padded = np.pad(voxels, list(zip(before, after, strict=True)))
    return nib.Nifti1Image(padded, affine @ nib.affines.from_matvec(np.eye(3), -before), dtype=padded.dtype)


def get_case_name(path: Path) -> str:
    """Return the file name without its suffixes. Slicer appends .seg.nrrd to names such as case.nii."""
    is_segmentation = path.name.lower().endswith(SEGMENTATION_SUFFIX)
    return remove_suffix(path.name[: -len(SEGMENTATION_SUFFIX)] if is_segmentation else path.name)


def find_segmentation_files(directory: Path) -> dict[str, Path]:
    """Return the .seg.nrrd files by lowercase case name."""
    paths: dict[str, Path] = {}
    for path in sorted(directory.glob(f"*{SEGMENTATION_SUFFIX}", case_sensitive=False)):
        if is_hidden_file(Path(path.name)):
            continue
        first_path = paths.setdefault(get_case_name(path).lower(), path)
        if first_path != path:
            raise InputError(f"{first_path} and {path} are the same case. Remove one.")
    return paths


def find_mask_files(directory: Path) -> dict[str, Path]:
    """Return each case's label map, or its .seg.nrrd if it has none, by lowercase case name."""
    return find_segmentation_files(directory) | find_masks(directory)
