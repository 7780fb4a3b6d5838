"""Checks a dataset in nnUNet_raw: its description, the pairing of its files, their headers and its masks."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from wmcg_nnunet.archives import ZIP_ERRORS, is_hidden_file
from wmcg_nnunet.config.readers import find_reader_class, is_reorienting_reader
from wmcg_nnunet.config.undrawn_labels import UndrawnLabels
from wmcg_nnunet.datasets.checks.alignment import check_alignment, read_grid
from wmcg_nnunet.datasets.checks.labels import (
    check_declared_labels,
    check_mask_values,
    find_distinct_values,
    get_declared_ids,
)
from wmcg_nnunet.datasets.checks.problems import Problem, check_cases
from wmcg_nnunet.datasets.checks.undrawn import check_record, check_record_cases, check_undrawn_values, parse_record

READ_ERRORS = (OSError, RuntimeError, ValueError, AssertionError, ImageFileError, HeaderDataError, *ZIP_ERRORS)
CHANNEL_SUFFIX_LENGTH = len("_0000")


def get_channel_count(dataset_json: dict[str, Any]) -> int:
    return len(dataset_json.get("channel_names") or dataset_json.get("modality") or ())


def read_mask_values(path: Path, reader_name: str) -> list[float]:
    """Return the distinct nonzero values of a mask, as nnU-Net's reader gives them."""
    mask, _ = find_reader_class(reader_name)().read_seg(str(path))
    return find_distinct_values(mask)


def describe_read_error(error: Exception) -> str:
    cause = str(error).strip().rpartition("\n")[2]
    return f"A file is corrupt or unreadable ({type(error).__name__}: {cause})."


def check_description(path: Path, dataset_json: dict[str, Any]) -> list[Problem]:
    """Check the dataset.json at `path`, whose content is `dataset_json`."""
    messages = list(check_declared_labels(dataset_json))
    if not get_channel_count(dataset_json):
        messages.append('"channel_names" is missing. Add it, such as {"0": "CT"}.')
    if not isinstance(dataset_json.get("file_ending"), str):
        messages.append('"file_ending" is missing. Add it, such as ".nii.gz".')
    if not isinstance(dataset_json.get("numTraining"), int):
        messages.append('"numTraining" is missing. Add it, with the number of cases.')
    if path.is_file() and path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        messages.append("nnU-Net cannot read its byte order mark. Save it as UTF-8 without one.")
    return [*(Problem(f"{path}: {message}") for message in messages), *check_record(path, dataset_json)]


@dataclass(frozen=True)
class RawCase:
    images: list[Path]
    mask: Path


@dataclass(frozen=True)
class RawDataset:
    directory: Path
    dataset_json: dict[str, Any]
    reader_name: str

    @cached_property
    def cases(self) -> dict[str, RawCase]:
        """The cases that nnU-Net finds. Its own listing of imagesTr starts twelve processes."""
        if "dataset" in self.dataset_json:
            listed = get_filenames_of_train_images_and_targets(str(self.directory), deepcopy(self.dataset_json))
            return {
                name: RawCase(list(map(Path, case["images"])), Path(case["label"])) for name, case in listed.items()
            }
        suffix = self.dataset_json["file_ending"]
        images = defaultdict(list)
        for path in sorted(self.directory.glob(f"imagesTr/*{suffix}")):
            images[path.name.removesuffix(suffix)[:-CHANNEL_SUFFIX_LENGTH]].append(path)
        return {name: RawCase(images[name], self.directory / "labelsTr" / (name + suffix)) for name in sorted(images)}

    @cached_property
    def undrawn_labels(self) -> UndrawnLabels:
        return parse_record(self.directory, self.dataset_json)

    def _check_file_names(self, name: str) -> Iterator[str]:
        case = self.cases[name]
        channel_count = get_channel_count(self.dataset_json)
        suffixes = [f"_{channel:04}{self.dataset_json['file_ending']}" for channel in range(channel_count)]
        is_listed = "dataset" in self.dataset_json
        if name.startswith("."):
            yield "nnU-Net takes this hidden file in imagesTr for a case. Delete it."
            return
        if len(case.images) != channel_count or not (
            is_listed or [path.name for path in case.images] == [name + suffix for suffix in suffixes]
        ):
            actual = "" if is_listed else f", got {', '.join(path.name for path in case.images)}"
            yield f"Each case needs one image per channel, ending in {', '.join(suffixes)}{actual}."
        elif not case.mask.is_file():
            yield "The case has no mask. Add one of the same name to labelsTr, or remove its images."

    def check_channel_alignment(self, name: str) -> Iterator[str]:
        first, *others = (read_grid(path, self.reader_name) for path in self.cases[name].images)
        for channel, grid in enumerate(others, 1):
            yield from check_alignment(first, grid, f"Channel {channel}", is_reorienting_reader(self.reader_name))

    def _check_case(self, name: str) -> Iterator[str]:
        if messages := list(self._check_file_names(name)):
            yield from messages
            return
        case = self.cases[name]
        try:
            yield from self.check_channel_alignment(name)
            grids = read_grid(case.images[0], self.reader_name), read_grid(case.mask, self.reader_name)
            yield from check_alignment(*grids, "The mask", is_reorienting_reader(self.reader_name))
            values = read_mask_values(case.mask, self.reader_name)
        except READ_ERRORS as error:
            yield f"{describe_read_error(error)} Copy or export it again."
            return
        yield from check_mask_values(values, get_declared_ids(self.dataset_json), "The mask")
        yield from check_undrawn_values(values, self.undrawn_labels.get_annotation(name))

    def _check_unused_files(self) -> Iterator[Problem]:
        used = {path for case in self.cases.values() for path in (*case.images, case.mask)}
        paths = [*self.directory.glob("imagesTr/*"), *self.directory.glob("labelsTr/*")]
        relative = [path.relative_to(self.directory) for path in sorted(paths) if path not in used]
        unused = tuple(str(path) for path in relative if not is_hidden_file(path))
        if unused and "dataset" not in self.dataset_json:
            suffix = self.dataset_json["file_ending"]
            message = f"Unused: nnU-Net reads only imagesTr/CASE_0000{suffix} with labelsTr/CASE{suffix}."
            yield Problem(message, unused, is_error=False)

    def check_files(self) -> list[Problem]:
        """Check every case. This reads the voxels of the masks, but only the headers of the images."""
        problems = list(self._check_unused_files())
        if not self.cases:
            problems.append(Problem(f"{self.directory / 'imagesTr'} has no *{self.dataset_json['file_ending']} file."))
        problems += check_record_cases(self.undrawn_labels, list(self.cases))
        return problems + check_cases(self._check_case, list(self.cases))
