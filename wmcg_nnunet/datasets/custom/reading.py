"""Reads the channels and the label files of one case onto the grid of its first channel, in RAS orientation."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError

from wmcg_nnunet.archives import ZIP_ERRORS, StoredFile, is_hidden_file
from wmcg_nnunet.datasets.custom.inventory import get_file_state, looks_like_labels
from wmcg_nnunet.datasets.custom.label_files import LabelFile
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images import regridding
from wmcg_nnunet.images.dicom.frames import read_header
from wmcg_nnunet.images.dicom.identity import DicomIdentity, read_identity
from wmcg_nnunet.images.dicom.planes import SliceStack
from wmcg_nnunet.images.dicom.segmentation_reader import read_dicom_seg
from wmcg_nnunet.images.dicom.series import Series, group_series
from wmcg_nnunet.images.dicom.structure_set_reader import read_structure_set
from wmcg_nnunet.images.dicom.volume import read_series
from wmcg_nnunet.images.files import NIFTI_SUFFIXES, SUFFIX, read_image, validate_image
from wmcg_nnunet.images.finding import find_scans, is_dicom
from wmcg_nnunet.images.geometry import describe_geometry_mismatch, get_affine_in_mm, get_array, reorient_image
from wmcg_nnunet.images.memory import VolumeHeader, check_fits_in_memory
from wmcg_nnunet.images.slicer_reader import read_segmentation, read_segmentation_header

MIN_CHANNEL_OVERLAP = 0.5
MAX_LABEL_VALUE_COUNT = 1000
MIN_ALTERNATING_SLICES = 4
DICOM_READERS = {"SEG": read_dicom_seg, "RTSTRUCT": read_structure_set}


@dataclass
class Channel:
    image: nib.Nifti1Image  # as its file stores it
    series: Series | None = None
    identity: DicomIdentity | None = None


@dataclass
class Structure:
    """A segment, a mask, or one value of a label map."""

    path: Path
    name: str  # empty in a label map
    value: float | None = None  # only in a label map, or in a mask that has several values
    problem: str = ""  # an error, which applies only if the structure is used
    warning: str = ""


@dataclass
class StructureMap:
    """Structures with the values that they have in one cropped label map."""

    image: nib.Nifti1Image | None  # None if all are empty
    structures: list[Structure]
    values: list[list[int]] = field(default_factory=list)
    has_expected_grid: bool = True  # false for a volume file on a grid that no channel has


def _check_exists(path: Path) -> None:
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist. Correct its path in the case list.")


@lru_cache(1)
def _list_series(file_states: tuple[tuple[Path, tuple[int, int]], ...]) -> list[Series]:
    """Group DICOM files. The result is cached, because one directory can hold the series of all cases."""
    files = [StoredFile(path) for path, _ in file_states]
    return group_series([read_header(file) for file in files if not SUFFIX.search(file.path.name) and is_dicom(file)])


def _find_series(path: Path) -> Series:
    """Return the series that the DICOM file at `path` belongs to."""
    siblings = [sibling for sibling in sorted(path.parent.iterdir()) if not is_hidden_file(Path(sibling.name))]
    all_series = _list_series(tuple((sibling, get_file_state(sibling)) for sibling in siblings if sibling.is_file()))
    matches = [series for series in all_series if any(header.file.path == path for header in series.headers)]
    scans = [series for series in matches if not series.skip_reason]
    if len(scans) > 1:
        raise InputError(f"{path} is ambiguous, because it holds {len(scans)} scans. Export them separately.")
    if not scans:
        reason = matches[0].skip_reason if matches else "not a readable NIfTI, NRRD, MetaImage or DICOM file"
        raise InputError(f"{path} is not a scan: it is {reason}. Correct the case list.")
    return scans[0]


def read_channel(path: Path) -> Channel:
    """Read a volume file, the only scan in a directory, or the series that a DICOM file belongs to."""
    _check_exists(path)
    if SUFFIX.search(path.name):
        return Channel(read_image(path))
    if not path.is_dir():
        series = _find_series(path)
        return Channel(read_series(series), series, read_identity(path))
    cases = find_scans(path).cases
    # The directory of a series can also hold its masks, and other series in subdirectories.
    cases = [case for case in cases if case.series and case.series.directory == path] or cases
    if len(cases) > 1:
        raise InputError(
            f"{path} is ambiguous, because it holds {len(cases)} scans, such as {cases[0].source} and "
            f"{cases[1].source}. Enter one file of the scan in the case list."
        )
    (case,) = cases
    if case.files and case.files[0].suffix.lower() == ".zip":
        raise InputError(f"{case.files[0]} must be extracted first.")
    if case.series:
        return Channel(read_series(case.series), case.series, read_identity(case.files[0]))
    return Channel(case.read()[0])


def read_4d_channels(path: Path, channels: Sequence[str]) -> list[Channel]:
    """Split a NIfTI file whose fourth axis is the channel, as in the Medical Segmentation Decathlon."""
    _check_exists(path)
    try:
        image = nib.load(path) if path.name.lower().endswith(NIFTI_SUFFIXES) else None
        if not isinstance(image, nib.Nifti1Pair) or image.shape[3:] != (len(channels),):
            raise InputError(
                f"{path} is not named as one of the channels {', '.join(channels)}, and is not a 4D NIfTI file of "
                f"{len(channels)} volumes. Correct --channels, or enter each channel's file in the case list."
            )
        check_fits_in_memory(VolumeHeader.from_image(image), path)
        return [Channel(validate_image(volume, path)) for volume in nib.four_to_three(image)]
    except (ImageFileError, *ZIP_ERRORS) as error:
        raise InputError(f"{path} is truncated or unreadable ({error}). Copy it again.") from error


def align_channel(channel: Channel, first: Channel, name: str, warnings: list[str]) -> np.ndarray:
    """Return the voxels of `channel` on the grid of `first`, in RAS orientation."""
    identities = [item.identity for item in (channel, first) if item.identity]
    if len({identity.patient_id for identity in identities} - {""}) > 1:
        raise InputError(f"The channel {name} has another PatientID than the first channel. Correct the case list.")
    if not describe_geometry_mismatch(first.image, channel.image):
        return get_array(reorient_image(channel.image, "RAS"))
    covered_fraction = regridding.compute_covered_fraction(first.image, channel.image)
    if max(covered_fraction, regridding.compute_covered_fraction(channel.image, first.image)) < MIN_CHANNEL_OVERLAP:
        raise InputError(
            f"The channel {name} lies elsewhere than the first channel: it covers {covered_fraction:.0%} of it. "
            "Register them, or correct the case list."
        )
    warnings.append(f"The channel {name} was resampled to the first channel's grid, without registration.")
    return regridding.resample_channel(channel.image, reorient_image(first.image, "RAS"))


def _crop_image(voxels: np.ndarray, affine: np.ndarray) -> nib.Nifti1Image | None:
    box = regridding.find_bounding_box(voxels)
    if not voxels[box].size:
        return None
    return nib.Nifti1Image(
        voxels[box], regridding.translate_affine(affine, [side.start for side in box]), dtype=voxels.dtype
    )


def _check_header_is_plausible(labels: nib.Nifti1Image, channels: Sequence[Channel], path: Path) -> bool:
    """Return whether `labels` has a channel's grid. Refuse it if only its shape is a channel's."""
    mismatches = [describe_geometry_mismatch(channel.image, labels) for channel in channels]
    if not all(mismatches):
        return True
    for channel, mismatch in zip(channels, mismatches, strict=True):
        if sorted(channel.image.shape) == sorted(labels.shape):
            raise InputError(
                f"{path} lies elsewhere than the scan: it has the same shape, but another position ({mismatch}). "
                "Check that it is of this case. If its header is wrong, copy the scan's geometry into it."
            )
    return False


def _read_volume(file: LabelFile, channels: Sequence[Channel]) -> StructureMap:
    """Read a mask or a label map. The values of the result are consecutive, whatever the file's values."""
    labels = read_image(file.path)
    cropped = _crop_image(get_array(labels), get_affine_in_mm(labels))
    if cropped is None:
        return StructureMap(None, [Structure(file.path, file.name)], [[]])
    has_channel_grid = _check_header_is_plausible(labels, channels, file.path)
    voxels = get_array(cropped)
    if voxels.dtype.kind == "f":
        rounded = np.rint(voxels)
        voxels = rounded if rounded.any() and np.abs(rounded - voxels).max() <= 0.01 else voxels
    is_foreground = voxels != 0
    foreground = voxels.T[is_foreground.T]  # in memory order
    # A label map consists of long runs, so only the values at their starts need sorting.
    values = np.unique(np.append(foreground[1:][foreground[1:] != foreground[:-1]], foreground[0]))
    if len(values) > 1 and (
        (values % 1).any()
        or values[0] < 0
        or len(values) > MAX_LABEL_VALUE_COUNT
        or (len(values) > 100 and not looks_like_labels(voxels))
    ):
        raise InputError(
            f"{file.path} has {len(values)} values from {values[0]:g} to {values[-1]:g}, so it is a scan or a "
            "probability map rather than labels. Threshold it, or remove it from the case list."
        )
    indices = np.zeros(voxels.shape, np.min_scalar_type(len(values)), order="F")
    indices.T[is_foreground.T] = np.searchsorted(values, foreground) + 1
    image = nib.Nifti1Image(indices, cropped.affine, dtype=indices.dtype)
    if file.is_explicit or (file.name and len(values) == 1):
        return StructureMap(image, [Structure(file.path, file.name)], [[*range(1, len(values) + 1)]], has_channel_grid)
    structures = [Structure(file.path, file.name, float(value)) for value in values]
    return StructureMap(image, structures, [[index + 1] for index in range(len(values))], has_channel_grid)


def _list_slice_stacks(identity: DicomIdentity, channels: Sequence[Channel], path: Path) -> list[SliceStack]:
    """Return the slices on which a SEG or RTSTRUCT can have been drawn. Refuse one that refers to another scan."""
    stacks = []
    is_related = False
    for channel in channels:
        if channel.series and channel.identity:
            is_referenced = not identity.series_uids.isdisjoint(channel.identity.series_uids)
            frames = identity.frame_uids, channel.identity.frame_uids
            is_same_patient = len({identity.patient_id, channel.identity.patient_id} - {""}) < 2
            is_related |= is_referenced or (is_same_patient and not (all(frames) and frames[0].isdisjoint(frames[1])))
            stacks.append(SliceStack.from_series(channel.series, is_referenced))
        else:
            is_related = True  # a volume file has no UID to compare
            stacks += [SliceStack.from_volume(channel.image, axis) for axis in (2, 1, 0)]
    if not is_related:
        raise InputError(
            f"{path} was drawn on another scan: it refers to another series, and to another frame of reference or "
            "patient. Enter the scan that it was drawn on in the case list."
        )
    return sorted(stacks, key=lambda stack: not stack.is_referenced)


def _has_alternating_slices(mask: nib.Nifti1Image) -> bool:
    is_occupied = np.pad(get_array(mask).any((0, 1)), 1)
    isolated_count = (is_occupied[1:-1] & ~is_occupied[:-2] & ~is_occupied[2:]).sum()
    return bool(isolated_count >= max(MIN_ALTERNATING_SLICES, is_occupied.sum() / 4))


def _read_dicom_labels(path: Path, channels: Sequence[Channel]) -> Iterator[StructureMap]:
    identity = read_identity(path) if path.is_file() and is_dicom(StoredFile(path)) else None
    if identity is None or identity.modality not in DICOM_READERS:
        raise InputError(f"{path} holds no labels as NIfTI, NRRD, MetaImage, DICOM SEG or RTSTRUCT.")
    for mask in DICOM_READERS[identity.modality](path, _list_slice_stacks(identity, channels, path)):
        structure = Structure(path, mask.name, problem=mask.problem)
        if mask.image is not None and _has_alternating_slices(mask.image):
            structure.warning = "skips slices, which are not interpolated"
        yield StructureMap(mask.image, [structure], [[1]])


def read_label_file(file: LabelFile, channels: Sequence[Channel]) -> Iterator[StructureMap]:
    """Yield the structures of `file` on their own grids, one map at a time."""
    _check_exists(file.path)
    if not SUFFIX.search(file.path.name):
        yield from _read_dicom_labels(file.path, channels)
    elif header := read_segmentation_header(file.path):
        image, values = read_segmentation(file.path, header)
        structures = [Structure(file.path, segment.name) for segment in header.segments]
        yield StructureMap(_crop_image(get_array(image), image.affine), structures, values)
    else:
        yield _read_volume(file, channels)
