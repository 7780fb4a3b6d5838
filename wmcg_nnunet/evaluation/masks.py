"""Reads label maps and Slicer segmentations into one representation, which maps each label to its voxel values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import nibabel as nib
import numpy as np

from wmcg_nnunet.errors import InputError, format_suggestion
from wmcg_nnunet.images.files import read_labels
from wmcg_nnunet.images.geometry import describe_geometry_mismatch, get_array, get_orientation, reorient_image
from wmcg_nnunet.images.label_lists import BACKGROUND, IGNORE, LabelGroups, find_name, normalize_name
from wmcg_nnunet.images.slicer_reader import (
    SegmentationHeader,
    find_segmentation_files,
    get_case_name,
    pad_to_cover,
    read_segmentation,
    read_segmentation_header,
)

# From a mask's id or segment name to the references' id.
LabelMapping = dict[int | str, int]


@dataclass(frozen=True)
class Structure:
    """One id of a label map, or one segment."""

    name: str  # the matching label's name, or else the segment's name or the id in its file
    labels: list[int] | None  # in the references' numbering; None if unknown, and [0] if it counts as background
    values: list[int] = field(default_factory=list)  # of its voxels in `Mask.image`
    is_named: bool = False

    def belongs_to(self, label_name: str, label_ids: Sequence[int]) -> bool:
        if self.labels:
            return set(self.labels) <= set(label_ids)
        return find_name(self.name, [label_name]) is not None


@dataclass(frozen=True)
class Mask:
    image: nib.Nifti1Image
    structures: list[Structure]
    is_segmentation: bool = False  # from Slicer, and so possibly cropped

    def get_values(self, label_name: str, label_ids: Sequence[int]) -> list[int]:
        """Return the voxel values of the label with this name and these ids."""
        members = [structure for structure in self.structures if structure.belongs_to(label_name, label_ids)]
        return sorted({value for structure in members for value in structure.values})

    def get_ignored_values(self, ignore_label: int | None) -> list[int]:
        return self.get_values(IGNORE, [ignore_label] if ignore_label else [])

    def pad_to_cover(self, grid: nib.Nifti1Image, name: object) -> Self:
        return replace(self, image=pad_to_cover(self.image, grid, name)) if self.is_segmentation else self


def _has_default_names(header: SegmentationHeader) -> bool:
    """Return whether each segment is named after its value, as Segment_2 is, so that the file is a label map."""
    patterns = [rf"((segment|label)[ _]?)?0*{segment.value}" for segment in header.segments]
    names = [segment.name for segment in header.segments]
    return header.layer_count == 1 and all(map(re.fullmatch, patterns, map(str.lower, names)))


def _identify_value(value: int, mapping: LabelMapping) -> Structure:
    return Structure(str(value), [mapping.get(value, 0) if mapping else value])


def identify_segments(
    path: Path, header: SegmentationHeader, label_groups: LabelGroups, mapping: LabelMapping
) -> list[Structure]:
    """Identify each segment by `mapping`, else by its name, else by its value if it has a default name."""
    maps_values = any(isinstance(key, int) for key in mapping)
    if maps_values and header.layer_count > 1:
        raise InputError(f"The values in {path} repeat across its layers. Give --map segment names, such as liver=1.")
    mapped_names = [key for key in mapping if isinstance(key, str)]
    has_default_names = _has_default_names(header)
    structures = []
    for segment in header.segments:
        if mapped_name := find_name(segment.name, mapped_names):
            structures.append(Structure(segment.name, [mapping[mapped_name]]))
        elif maps_values:
            structures.append(Structure(segment.name, [mapping.get(segment.value or 1, 0)]))
        elif label_name := find_name(segment.name, label_groups):
            structures.append(Structure(label_name, label_groups[label_name], is_named=True))
        elif mapping or normalize_name(segment.name) == BACKGROUND:
            structures.append(Structure(segment.name, [0]))
        elif has_default_names and segment.value:
            structures.append(Structure(str(segment.value), [segment.value]))
        else:
            structures.append(Structure(segment.name, None, is_named=True))
    return structures


def wrap_label_map(image: nib.Nifti1Image, mapping: LabelMapping) -> Mask:
    voxels = get_array(image).ravel("K")
    # Every value starts a run, and runs are far fewer than voxels.
    run_starts = np.flatnonzero(voxels[1:] != voxels[:-1]) + 1
    values = np.setdiff1d(voxels[np.append(run_starts, 0)], [0]).tolist()
    return Mask(image, [replace(_identify_value(value, mapping), values=[value]) for value in values])


def _check_matches_segmentation(path: Path, image: nib.Nifti1Image) -> None:
    """Reject a label map whose case also has a different .seg.nrrd, since either could be the corrected one."""
    other_path = find_segmentation_files(path.parent).get(get_case_name(path).lower(), path)
    if other_path == path:
        return
    other = read_mask(other_path, {}, {}).pad_to_cover(image, other_path).image
    if not describe_geometry_mismatch(image, other):
        labels = get_array(image).T
        other_labels = get_array(reorient_image(other, get_orientation(image))).T
        foreground = labels != 0
        # The two can number their labels differently, so each label only has to correspond to a single one.
        lookup = np.zeros(int(labels.max()) + 1, other_labels.dtype)
        lookup[labels[foreground]] = other_labels[foreground]
        if np.array_equal(lookup[labels], other_labels) and np.array_equal(foreground, other_labels != 0):
            return
    raise InputError(f"{path} and {other_path.name} are the same case, but differ. Keep only the one to be scored.")


def read_mask(path: Path, label_groups: LabelGroups, mapping: LabelMapping) -> Mask:
    """Read a label map or a Slicer segmentation, whose segment names are looked up in `label_groups`."""
    header = read_segmentation_header(path)
    if header is None:
        image = read_labels(path)
        _check_matches_segmentation(path, image)
        return wrap_label_map(image, mapping)
    image, segment_values = read_segmentation(path, header)
    _check_matches_segmentation(path, image)
    structures = zip(identify_segments(path, header, label_groups, mapping), segment_values, strict=True)
    return Mask(image, [replace(structure, values=values) for structure, values in structures], is_segmentation=True)


def read_label_map(
    path: Path, label_groups: LabelGroups, ignore_label: int | None, grid: nib.Nifti1Image
) -> nib.Nifti1Image:
    """Read a mask as a label map with the ids of `label_groups`, padded to `grid` if it is a cropped segmentation."""
    mask = read_mask(path, label_groups, {}).pad_to_cover(grid, path)
    if not mask.is_segmentation:
        return mask.image
    ignored_values = mask.get_ignored_values(ignore_label) if ignore_label else []
    lookup = np.zeros(int(get_array(mask.image).max()) + 1, np.int16)
    lookup[ignored_values] = ignore_label or 0
    foreground = [structure for structure in mask.structures if structure.labels != [0]]
    for value in {value for structure in foreground for value in structure.values}.difference(ignored_values):
        overlapping = [structure for structure in foreground if value in structure.values]
        lookup[value] = _find_label(path, overlapping, label_groups)
    return nib.Nifti1Image(lookup[get_array(mask.image)], mask.image.affine)


def _find_label(path: Path, structures: list[Structure], label_groups: LabelGroups) -> int:
    """Return the id of the voxels that lie in exactly these overlapping `structures`."""
    for structure in structures:
        if structure.labels is None:
            suggestion = format_suggestion(structure.name, label_groups)
            raise InputError(f"{path} has the segment {structure.name!r}, which the model lacks. {suggestion}")
    candidates = set.intersection(*(set(structure.labels or ()) for structure in structures))
    for label_name, labels in label_groups.items():
        if not any(structure.belongs_to(label_name, labels) for structure in structures):
            candidates -= set(labels)
    if not candidates:
        names = " and ".join(repr(structure.name) for structure in structures)
        raise InputError(f"No label of the model corresponds to the voxels in {names} of {path}. Remove the overlap.")
    return min(candidates)
