"""Lists the scans and label files in a source directory."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from wmcg_nnunet.archives import StoredFile, is_hidden_file
from wmcg_nnunet.datasets.custom.names import IMAGE_WORD, LABEL_WORD, extract_channel, get_sort_key, split_tokens
from wmcg_nnunet.datasets.custom.workers import run_stage
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.dicom.frames import read_header
from wmcg_nnunet.images.dicom.identity import LABEL_MODALITIES, DicomIdentity, read_identity
from wmcg_nnunet.images.dicom.series import group_series
from wmcg_nnunet.images.files import SUFFIX, read_image
from wmcg_nnunet.images.finding import ARCHIVE_SUFFIXES, is_dicom
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.images.slicer_reader import SEGMENTATION_SUFFIX, get_case_name, read_segmentation_header

MAX_FILE_COUNT = 5 * 10**6
SUBSET_TOKEN = re.compile(r"tr|ts|train|training|test|testing|val|validation")
SAMPLE_COUNT = 2**18
MAX_LABEL_CHANGE_FRACTION = 0.6


@dataclass(frozen=True)
class SourceItem:
    """One volume file, DICOM series, DICOM SEG or RTSTRUCT."""

    path: Path  # for a series: its directory if that has no other series, and otherwise one of its files
    is_label: bool
    identity: DicomIdentity | None = None  # only of DICOM
    problem: str = ""


@dataclass
class Inventory:
    items: list[SourceItem] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)  # the reason for each path


def get_file_state(path: Path) -> tuple[int, int]:
    """Return the size and the modification time of `path`, or zeros if it does not exist."""
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return 0, 0


def looks_like_labels(voxels: np.ndarray) -> bool:
    """Return whether `voxels` have at most two values, or are nonnegative and piecewise constant, unlike a scan."""
    values = voxels.ravel(order="K")
    if not values.any():
        return True
    step = max(len(values) // SAMPLE_COUNT, 1) | 1
    samples = values[:-1:step]
    if len(np.unique(samples)) <= 2:
        return True
    is_changed = (samples != values[1::step])[samples != 0]
    return bool(samples.min() >= 0 and is_changed.mean() < MAX_LABEL_CHANGE_FRACTION)


def _get_declared_role(name: str, channels: Sequence[str]) -> bool | None:
    """Return whether a `name` such as labelsTr or ct denotes labels, or None if it has any other word."""
    channel, remainder = extract_channel(name, channels)
    tokens = [token for token in split_tokens(remainder) if not SUBSET_TOKEN.fullmatch(token)]
    other_tokens = [token for token in tokens if not LABEL_WORD.fullmatch(token)]
    if (not tokens and channel is None) or not all(map(IMAGE_WORD.fullmatch, other_tokens)):
        return None
    return other_tokens != tokens


@dataclass(frozen=True)
class _DirectoryInspector:
    root: Path
    channels: Sequence[str]

    def _find_declared_role(self, path: Path) -> bool | None:
        """Return whether the names in `path` denote labels, or None if only the voxels can tell."""
        directories = path.relative_to(self.root).parent.parts
        parent_role = _get_declared_role(directories[-1], ()) if directories else None
        stem = get_case_name(path)
        stem_role = _get_declared_role(stem, self.channels)
        if parent_role or stem_role is not None:
            return parent_role or stem_role
        if parent_role is False and not any(map(LABEL_WORD.fullmatch, split_tokens(stem))):
            return False
        return None

    def _inspect_volume(self, path: Path) -> SourceItem:
        try:
            is_label: bool | None = self._find_declared_role(path)
            if path.name.lower().endswith(SEGMENTATION_SUFFIX) or read_segmentation_header(path):
                is_label = True
            if is_label is None:
                is_label = looks_like_labels(get_array(read_image(path, oriented=False)))
        except (InputError, OSError) as error:
            # Unlike an image, a label file is never skipped, so the error is reported.
            return SourceItem(path, is_label is not False, problem=str(error))
        return SourceItem(path, is_label)

    def _inspect_dicom(self, paths: list[Path], inventory: Inventory) -> None:
        headers = [read_header(StoredFile(path)) for path in paths]
        label_paths = [header.file.path for header in headers if header.modality in LABEL_MODALITIES]
        all_series = group_series([header for header in headers if header.modality not in LABEL_MODALITIES])
        scans = [series for series in all_series if not series.skip_reason]
        for series in all_series:
            if series.skip_reason:
                inventory.skipped[series.headers[0].file.path] = series.skip_reason
        for path in label_paths:
            try:
                inventory.items.append(SourceItem(path, True, read_identity(path)))
            except InputError as error:
                inventory.items.append(SourceItem(path, True, problem=str(error)))
        for series in scans:
            first_path = series.headers[0].file.path
            path = first_path.parent if len(scans) == 1 and len(series.headers) > 1 else first_path
            try:
                inventory.items.append(SourceItem(path, False, read_identity(first_path)))
            except InputError as error:
                inventory.items.append(SourceItem(path, False, problem=str(error)))

    def inspect(self, paths: list[Path]) -> Inventory:
        """Identify `paths`, which are one volume file, or all other files of one directory."""
        inventory = Inventory()
        dicom_paths = []
        for path in paths:
            try:
                if SUFFIX.search(path.name):
                    inventory.items.append(self._inspect_volume(path))
                elif path.name.lower().endswith(ARCHIVE_SUFFIXES):
                    inventory.skipped[path] = "an archive that must be extracted first"
                elif path.is_file() and is_dicom(StoredFile(path)):
                    dicom_paths.append(path)
            except OSError as error:
                inventory.skipped[path] = f"unreadable ({error.strerror})"
        self._inspect_dicom(dicom_paths, inventory)
        return inventory

    def inspect_task(self, task: Path) -> Inventory:
        """Identify the volume file `task`, or the files in the directory `task` that are not volume files."""
        if not task.is_dir():
            return self.inspect([task])
        paths = [path for path in sorted(task.iterdir()) if not is_hidden_file(Path(path.name))]
        return self.inspect([path for path in paths if not SUFFIX.search(path.name)])


def _raise_error(error: OSError) -> None:
    raise error


def _list_tasks(root: Path, excluded_directories: Collection[Path]) -> list[Path]:
    """Return the volume files below `root`, and the directories that have other files. Symlinks are followed."""
    tasks = []
    file_count = 0
    ancestors: dict[Path, set[Path]] = defaultdict(set)
    for directory, directory_names, file_names in root.walk(on_error=_raise_error, follow_symlinks=True):
        ancestors[directory] = ancestors[directory.parent] | {directory.resolve()}
        directory_names[:] = [
            name
            for name in directory_names
            if not is_hidden_file(Path(name))
            and (directory / name).resolve() not in {*ancestors[directory], *excluded_directories}
        ]
        names = [name for name in file_names if not is_hidden_file(Path(name))]
        volumes = [directory / name for name in names if SUFFIX.search(name)]
        tasks += volumes if len(volumes) == len(names) else [*volumes, directory]
        file_count += len(names)
        if file_count > MAX_FILE_COUNT:
            raise InputError(f"{root} has more than {MAX_FILE_COUNT:,} files. Pass the directory of one dataset.")
    return sorted(tasks, key=lambda path: (get_sort_key(str(path)), path))


def create_inventory(
    root: Path, channels: Sequence[str], excluded_directories: Collection[Path], worker_count: int
) -> Inventory:
    """Identify every file below `root`. A volume whose name does not tell its role is judged by its voxels."""
    inspector = _DirectoryInspector(root, channels)
    tasks = _list_tasks(root, excluded_directories)
    inventory = Inventory()
    for part in run_stage(inspector.inspect_task, tasks, "Identifying files", worker_count):
        inventory.items += part.items
        inventory.skipped |= part.skipped
    return inventory
