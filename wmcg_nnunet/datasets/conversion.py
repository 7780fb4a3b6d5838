"""Shared by the converters: lists the files of a download, and writes an nnU-Net raw dataset atomically."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

import nibabel as nib
import numpy as np
from nnunetv2.dataset_conversion.generate_dataset_json import generate_dataset_json
from rich.progress import track

from wmcg_nnunet.archives import extract_files, is_hidden_file, list_members
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images import units
from wmcg_nnunet.images.files import SUFFIX, remove_suffix
from wmcg_nnunet.images.geometry import get_affine_in_mm, get_array, reorient_image
from wmcg_nnunet.images.overlay import save_overlay

WORKER_COUNT = 4

# Returns a case's image, and its label map on the same grid or None for a test case.
CaseReader = Callable[[], tuple[nib.Nifti1Image, nib.Nifti1Image | None]]


class SourceFile(NamedTuple):
    relative_path: PurePosixPath  # within the download, in lower case
    path: Path  # on disk


def _normalize_path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/").lower())


def _list_directory(directory: Path) -> list[SourceFile]:
    """List the files that are not hidden. Each relative path starts with the name of `directory`."""
    directory_name = directory.resolve().name
    return [
        SourceFile(_normalize_path(f"{directory_name}/{path.relative_to(directory)}"), path)
        for path in sorted(directory.rglob("*"))
        if path.is_file() and not is_hidden_file(path.relative_to(directory))
    ]


def collect_source_files(
    sources: Sequence[Path], temporary_directory: Path, is_selected: Callable[[PurePosixPath], bool]
) -> list[SourceFile]:
    """List the files of a download, and extract those that are in zip files.

    Args:
        sources: Directories and zip files.
        temporary_directory: The directory to extract into.
        is_selected: Returns whether to keep a file, given its `relative_path`.

    Raises:
        InputError: If a source does not exist, or is a corrupt zip file.
    """
    files = []
    for index, source in enumerate(sources):
        if source.is_dir():
            files += [file for file in _list_directory(source) if is_selected(file.relative_path)]
        elif source.is_file():
            members = [file for file in list_members(source) if is_selected(_normalize_path(file.member))]
            paths = extract_files(
                members, temporary_directory / f"{index}-{source.name}", lambda file: file.member_path
            )
            files += [SourceFile(_normalize_path(file.member), path) for file, path in zip(members, paths, strict=True)]
        else:
            raise InputError(f"{source} does not exist. Pass the downloaded zip file or directory.")
    return list(dict.fromkeys(files))


def index_by_id(files: list[SourceFile], pattern: str) -> dict[int, Path]:
    """Return the image files whose name without suffix matches `pattern`, by the case id in its first group."""
    paths: dict[int, Path] = {}
    for relative_path, path in files:
        match = SUFFIX.search(relative_path.name) and re.fullmatch(pattern, remove_suffix(relative_path.name))
        if not match:
            continue
        first_path = paths.setdefault(int(match[1]), path)
        if first_path != path:
            raise InputError(f"Case {match[1]} occurs twice: {first_path} and {path}. Remove one.")
    return paths


def format_ids(case_ids: set[int]) -> str:
    return ", ".join(f"{case_id:04}" for case_id in sorted(case_ids))


def get_label_values(labels: nib.Nifti1Image, max_label: int, path: Path, hint: str) -> np.ndarray:
    """Return the voxels of `labels` as uint8.

    Raises:
        InputError: If `labels` is all background, or has a value that is not an integer from 0 to `max_label`. The
            message names `path`, and in the second case ends with `hint`.
    """
    values = get_array(labels)
    is_float = values.dtype.kind == "f"
    rounded = np.rint(values) if is_float else values
    if rounded.min() < 0 or rounded.max() > max_label or (is_float and np.abs(rounded - values).max() > 0.01):
        raise InputError(
            f"{path} must contain integer labels from 0 to {max_label}, got values from {values.min():g} to "
            f"{values.max():g}. {hint}"
        )
    if not rounded.any():
        raise InputError(f"{path} contains only background. Download it again.")
    return rounded.astype(np.uint8)


def convert_to_storage_type(values: np.ndarray) -> np.ndarray:
    """Return `values` in NIfTI's memory order, as int16 if that is lossless, and otherwise as float32."""
    with np.errstate(invalid="ignore"):  # a float can exceed the range of int16
        int16_values = values.astype(np.int16, order="F", copy=False)
    is_lossless = values.dtype == np.int16 or np.array_equal(int16_values, values)
    return int16_values if is_lossless else values.astype(np.float32, order="F", copy=False)


def write_dataset_json(directory: Path, labels: dict[str, int], metadata: dict[str, str]) -> None:
    """Write the dataset.json of a CT dataset, with a reader that reorients the images."""
    case_count = len(list((directory / "labelsTr").iterdir()))
    generate_dataset_json(
        str(directory),
        {"0": "CT"},
        labels,
        case_count,
        ".nii.gz",
        converted_by="wmcg-nnunet",
        overwrite_image_reader_writer="NibabelIOWithReorient",
        **metadata,
    )


@dataclass
class DatasetWriter:
    directory: Path
    temporary_directory: Path

    def write_cases(self, cases: dict[str, CaseReader], label_names: Sequence[str], metadata: dict[str, str]) -> None:
        """Write every case in RAS orientation with an overlay, and then dataset.json.

        Args:
            cases: A reader for each case name.
            label_names: The names of the label ids from 1.
            metadata: Further entries of dataset.json.

        Raises:
            InputError: If any case is invalid. It lists all such cases, because a conversion takes minutes.
        """
        names_by_label = dict(enumerate(label_names, 1))
        for subdirectory in ("imagesTr", "labelsTr", "imagesTs", "overlays"):
            (self.directory / subdirectory).mkdir()
        pool = ThreadPoolExecutor(WORKER_COUNT)
        try:
            results = pool.map(lambda name: self._write_case(name, cases[name], names_by_label), cases)
            errors = [error for error in track(results, "Converting", len(cases)) if error]
        finally:
            pool.shutdown(cancel_futures=True)
        if errors:
            raise InputError("\n".join([*errors, "Nothing was written."]))
        labels = {"background": 0} | {name: label for label, name in names_by_label.items()}
        write_dataset_json(self.directory, labels, metadata)

    def _write_case(self, name: str, read_case: CaseReader, names_by_label: dict[int, str]) -> str | None:
        """Return the error message if the case is invalid."""
        try:
            image, labels = read_case()
            units.check_spacing(image, units.ABDOMEN_SPACING)
            units.check_hounsfield(image, units.ABDOMEN_FINGERPRINT)
        except InputError as error:
            return f"{name}: {error}".replace(f"{self.temporary_directory}/", "")
        image = reorient_image(image, "RAS")
        affine = get_affine_in_mm(image)
        image = nib.Nifti1Image(convert_to_storage_type(get_array(image)), affine)
        nib.save(image, self.directory / ("imagesTs" if labels is None else "imagesTr") / f"{name}_0000.nii.gz")
        if labels is not None:
            labels = nib.Nifti1Image(get_array(reorient_image(labels, "RAS")), affine)
            nib.save(labels, self.directory / "labelsTr" / f"{name}.nii.gz")
            save_overlay(self.directory / "overlays" / f"{name}.png", image, labels, names_by_label, name)
        return None


@contextmanager
def create_dataset(target: Path) -> Iterator[DatasetWriter]:
    """Yield a writer for a hidden directory, which nnU-Net ignores, and rename it to `target` on success."""
    if target.exists():
        raise InputError(f"{target} exists, and is not overwritten. Choose another dataset id, or remove it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".converting-", dir=target.parent) as temporary_directory:
        writer = DatasetWriter(Path(temporary_directory, "dataset"), Path(temporary_directory))
        writer.directory.mkdir()
        yield writer
        writer.directory.rename(target)
