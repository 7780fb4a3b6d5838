"""Converts one case into the cache, in a form that does not depend on the options that name and select structures.

The structures of a case can overlap in any way, so the cache holds a map with one index per combination of them.
"""

import hashlib
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import nibabel as nib
import numpy as np
from pydantic import TypeAdapter

from wmcg_nnunet.datasets.conversion import convert_to_storage_type
from wmcg_nnunet.datasets.custom import reading
from wmcg_nnunet.datasets.custom.inventory import get_file_state, looks_like_labels
from wmcg_nnunet.datasets.custom.label_files import LabelFile
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import atomic_write
from wmcg_nnunet.images import units
from wmcg_nnunet.images.files import DATA_SUFFIX, HEADER_SUFFIX, SUFFIX
from wmcg_nnunet.images.geometry import (
    compute_shear,
    get_affine_in_mm,
    get_array,
    get_orientation,
    get_spacing_in_mm,
    reorient_image,
)
from wmcg_nnunet.images.overlay import save_overlay
from wmcg_nnunet.images.regridding import ProjectedLabels, find_bounding_box, project_labels

RECORD_NAME = "record.json"
COMBINATIONS_NAME = "combinations.npz"
MAX_OUTSIDE_FRACTION = 0.05
GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS
MAX_SHEAR = 0.1  # in degrees


@dataclass(frozen=True)
class CaseTask:
    images: tuple[tuple[Path, ...], ...]  # as in CaseEntry
    labels: tuple[LabelFile, ...]
    channels: tuple[str, ...]
    cache_root: Path
    version: str  # of this package


@dataclass
class CaseRecord:
    """What the later stages need to know of a case. It holds no voxel, and no name or id from a DICOM header."""

    directory: Path  # in the cache
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    shape: tuple[int, ...] = ()  # empty if the scan is unreadable
    spacing: tuple[float, ...] = ()
    orientation: str = ""  # of the source
    image_hashes: list[str] = field(default_factory=list)
    dicom_paths: list[Path] = field(default_factory=list)  # one file of each series
    structures: list[reading.Structure] = field(default_factory=list)
    combinations: list[tuple[int, ...]] = field(default_factory=list)  # indices of `structures`; the first is empty
    voxel_counts: list[int] = field(default_factory=list)  # of each combination, and 0 for the first
    intensity_sums: list[float] = field(default_factory=list)  # of each combination, in the first channel
    file_states: dict[str, tuple[int, int]] = field(default_factory=dict)  # of the files in `directory`

    @property
    def voxel_milliliters(self) -> float:
        return float(np.prod(self.spacing)) / 1000

    def get_channel_path(self, index: int) -> Path:
        return self.directory / f"channel_{index}.nii.gz"


RECORD_ADAPTER = TypeAdapter(CaseRecord)


def _compute_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:24]


def _list_dependencies(path: Path, is_image: bool) -> list[Path]:
    """Return the files whose content determines what reading `path` gives."""
    if os.path.isdir(path):
        return sorted(path.rglob("*"))
    if HEADER_SUFFIX.search(path.name):
        return [path, *(sibling for sibling in sorted(path.parent.glob("*")) if DATA_SUFFIX.search(sibling.name))]
    return sorted(path.parent.glob("*")) if is_image and not SUFFIX.search(path.name) else [path]


def _get_cache_directory(task: CaseTask) -> Path:
    paths = [file for paths in task.images for path in paths for file in _list_dependencies(path, is_image=True)]
    paths += [file for label in task.labels for file in _list_dependencies(label.path, is_image=False)]
    return task.cache_root / _compute_hash(task, [(path, get_file_state(path)) for path in paths])


def _save_image(path: Path, voxels: np.ndarray, affine: np.ndarray) -> None:
    image = nib.Nifti1Image(voxels, affine, dtype=voxels.dtype)
    image.header.set_xyzt_units("mm")
    # Noise has few repeated strings, so searching only for runs takes half the time, for 8% larger files.
    compressor = zlib.compressobj(1, wbits=GZIP_WINDOW_BITS, strategy=zlib.Z_RLE)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(compressor.compress(image.to_bytes()))
        file.write(compressor.flush())


def _read_channels(task: CaseTask, record: CaseRecord) -> list[reading.Channel]:
    """Return all channels, or none if `record` got errors."""
    if len(task.channels) > 1 and len(set(task.images)) == 1 and len(task.images[0]) == 1:
        return reading.read_4d_channels(task.images[0][0], task.channels)
    channels = []
    for name, paths in zip(task.channels, task.images, strict=True):
        try:
            if len(paths) != 1:
                listed = f"{len(paths)} images ({', '.join(map(str, paths))})" if paths else "no image"
                raise InputError(f"The channel {name} has {listed}. Correct --channels, or enter one in the case list.")
            channels.append(reading.read_channel(paths[0]))
        except (InputError, OSError) as error:
            record.errors.append(str(error))
    return [] if record.errors else channels


def _list_image_warnings(image: nib.Nifti1Image, channel_name: str) -> list[str]:
    warnings = []
    subject = f"The channel {channel_name}"
    if looks_like_labels(get_array(image)):
        warnings.append(f"{subject} looks like a label map, not like a scan.")
    try:
        units.check_spacing(image, units.ABDOMEN_SPACING, subject)
    except InputError as error:
        warnings.append(str(error))
    try:
        if channel_name.lower() == "ct":
            units.check_hounsfield(image, units.ABDOMEN_FINGERPRINT)
    except InputError:
        warnings.append(f"{subject} does not seem to be in Hounsfield units. Check its modality and its intercept.")
    return warnings


def _store_channels(channels: list[reading.Channel], names: Sequence[str], record: CaseRecord) -> nib.Nifti1Image:
    """Write every channel on the grid of the first, and return the first in RAS orientation."""
    scan = reorient_image(channels[0].image, "RAS")
    for index, (channel, name) in enumerate(zip(channels, names, strict=True)):
        record.warnings += _list_image_warnings(channel.image, name)
        voxels = convert_to_storage_type(get_array(reorient_image(channel.image, "RAS")))
        if voxels.min() < voxels.max():  # a constant image is a substitute for a missing channel, not a duplicate
            record.image_hashes.append(hashlib.sha256(voxels.T).hexdigest())
        if index:
            voxels = convert_to_storage_type(reading.align_channel(channel, channels[0], name, record.warnings))
        _save_image(record.get_channel_path(index), voxels, get_affine_in_mm(scan))
    if len(set(record.image_hashes)) < len(record.image_hashes):
        record.warnings.append("Two channels are the same image.")
    if compute_shear(scan.affine) > MAX_SHEAR:
        record.warnings.append("The scan's axes are not orthogonal, as with a tilted gantry. It is stored unchanged.")
    record.dicom_paths = [
        channel.series.headers[0].file.path for channel in channels if channel.series and channel.identity
    ]
    record.orientation = get_orientation(channels[0].image)
    record.spacing = tuple(get_spacing_in_mm(scan).tolist())
    record.shape = scan.shape
    return scan


def _check_projection(structure_map: reading.StructureMap, image: nib.Nifti1Image, projected: ProjectedLabels) -> None:
    """Set the problem or the warning of each structure that `projected` does not hold completely."""
    if not projected.is_resampled and not len(projected.outside_values) and structure_map.has_expected_grid:
        return
    length = max(value for values in structure_map.values for value in (0, *values)) + 1
    total_counts, outside_counts, projected_counts = (
        np.bincount(voxels.ravel(order="K"), minlength=length)
        for voxels in (get_array(image), projected.outside_values, projected.voxels)
    )
    for structure, values in zip(structure_map.structures, structure_map.values, strict=True):
        total_count = int(total_counts[values].sum())
        outside_fraction = outside_counts[values].sum() / max(total_count, 1)
        subject = f"{structure.name or f'The value {structure.value:g}'} in {structure.path}"
        if outside_fraction > MAX_OUTSIDE_FRACTION:
            structure.problem = (
                f"{subject} lies elsewhere than the scan: {outside_fraction:.0%} of it is outside. Check that it is of "
                "this case, or use --drop."
            )
        elif total_count and not projected_counts[values].any():
            structure.problem = f"{subject} is too small for the scan's grid. Enlarge it, or use --drop."
        elif outside_fraction:
            structure.warning = "extends beyond the scan, and was cropped"
        elif total_count and projected.is_resampled:
            structure.warning = structure.warning or "was resampled from another grid"


class _CombinationMap:
    """For each voxel of a scan, the index of the combination of structures that contain it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.voxels = np.zeros(shape, np.uint8, order="F")
        self.combinations: list[tuple[int, ...]] = [()]

    def add(self, projected: ProjectedLabels, structures_by_value: dict[int, tuple[int, ...]]) -> None:
        # The transposes make the boolean indices follow the memory order.
        is_foreground = projected.voxels.T != 0
        value_count = max(structures_by_value, default=0) + 1
        pairs = self.voxels[projected.box].T[is_foreground].astype(np.intp) * value_count
        pairs += projected.voxels.T[is_foreground]
        pair_counts = np.bincount(pairs)
        lookup = np.zeros(len(pair_counts), np.intp)
        for pair in np.flatnonzero(pair_counts).tolist():
            combination_index, value = divmod(pair, value_count)
            lookup[pair] = len(self.combinations)
            self.combinations.append(self.combinations[combination_index] + structures_by_value[value])
        self.voxels = self.voxels.astype(np.min_scalar_type(len(self.combinations)), copy=False)
        self.voxels[projected.box].T[is_foreground] = lookup[pairs]


def _store_labels(task: CaseTask, channels: list[reading.Channel], scan: nib.Nifti1Image, record: CaseRecord) -> None:
    combination_map = _CombinationMap(scan.shape)
    for file in task.labels:
        try:
            for structure_map in reading.read_label_file(file, channels):
                structures_by_value: dict[int, tuple[int, ...]] = {}
                for index, values in enumerate(structure_map.values, len(record.structures)):
                    structures_by_value |= {value: (*structures_by_value.get(value, ()), index) for value in values}
                record.structures += structure_map.structures
                if structure_map.image is not None:
                    projected = project_labels(structure_map.image, scan)
                    _check_projection(structure_map, structure_map.image, projected)
                    combination_map.add(projected, structures_by_value)
        except (InputError, OSError) as error:
            record.errors.append(str(error))
    box = find_bounding_box(combination_map.voxels)
    cropped = combination_map.voxels[box].T
    is_foreground = cropped != 0
    indices = cropped[is_foreground]
    record.combinations = combination_map.combinations
    record.voxel_counts = np.bincount(indices, minlength=len(record.combinations)).tolist()
    record.intensity_sums = np.bincount(
        indices, get_array(scan)[box].T[is_foreground], len(record.combinations)
    ).tolist()
    with atomic_write(record.directory / COMBINATIONS_NAME) as temporary_path:
        np.savez_compressed(temporary_path, voxels=cropped, start=[side.start for side in box])


def _read_cached_record(directory: Path) -> CaseRecord | None:
    """Return None unless the files are unchanged. An edit of a dataset's image in place changes its hard link here."""
    with suppress(OSError, ValueError):
        record = RECORD_ADAPTER.validate_json((directory / RECORD_NAME).read_bytes())
        if all(get_file_state(directory / name) == state for name, state in record.file_states.items()):
            return record
    return None


def stage_case(task: CaseTask) -> CaseRecord:
    """Return the record of a case, and convert it unless the cache has it. Invalid input is returned in `errors`."""
    record = CaseRecord(_get_cache_directory(task))
    if cached_record := _read_cached_record(record.directory):
        return cached_record
    try:
        channels = _read_channels(task, record)
    except (InputError, OSError) as error:
        record.errors.append(str(error))
    if record.errors:
        record.errors += [f"{file.path} does not exist." for file in task.labels if not os.path.exists(file.path)]
        return record
    record.directory.mkdir(parents=True, exist_ok=True)
    try:
        scan = _store_channels(channels, task.channels, record)
    except InputError as error:
        record.errors.append(str(error))
        return record
    _store_labels(task, channels, scan, record)
    paths = [record.directory / COMBINATIONS_NAME, *map(record.get_channel_path, range(len(channels)))]
    record.file_states = {path.name: get_file_state(path) for path in paths}
    if not record.errors:
        with atomic_write(record.directory / RECORD_NAME) as temporary_path:
            temporary_path.write_bytes(RECORD_ADAPTER.dump_json(record))
    return record


@dataclass(frozen=True)
class MaskTask:
    """Turns a staged case's combinations into the dataset's label ids."""

    record: CaseRecord
    name: str
    label_ids: tuple[int, ...]  # for each combination
    names_by_id: dict[int, str]

    @property
    def mask_path(self) -> Path:
        return self.record.directory / f"mask-{_compute_hash(self.label_ids)}.nii.gz"

    @property
    def overlay_path(self) -> Path:
        return self.record.directory / f"overlay-{_compute_hash(self.label_ids, self.names_by_id, self.name)}.png"


def write_mask(task: MaskTask) -> None:
    """Write the mask and the overlay of a case into the cache, unless it has them."""
    if task.mask_path.is_file() and task.overlay_path.is_file():
        return
    stored_scan = nib.Nifti1Image.from_filename(task.record.get_channel_path(0))
    scan = nib.Nifti1Image(get_array(stored_scan), stored_scan.affine)
    lookup = np.array(task.label_ids, np.min_scalar_type(max(task.label_ids)))
    mask = np.zeros(scan.shape, lookup.dtype, order="F")
    with np.load(task.record.directory / COMBINATIONS_NAME) as stored:
        cropped = lookup[stored["voxels"]].T
        mask[tuple(map(slice, stored["start"], stored["start"] + cropped.shape))] = cropped
    _save_image(task.mask_path, mask, scan.affine)
    with atomic_write(task.overlay_path) as temporary_path:
        save_overlay(temporary_path, scan, nib.Nifti1Image(mask, scan.affine), task.names_by_id, task.name)
