"""Finds every problem of a dataset before training. The planner, the trainer and `wmcg check` share these checks."""

import filecmp
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

from wmcg_nnunet.config.plans import get_3d_configuration
from wmcg_nnunet.config.readers import get_reorienting_reader_name
from wmcg_nnunet.config.undrawn_labels import RECORD_KEY
from wmcg_nnunet.datasets.checks.preprocessed import PreprocessedDataset
from wmcg_nnunet.datasets.checks.problems import Problem, check_cases
from wmcg_nnunet.datasets.checks.raw import READ_ERRORS, RawDataset, check_description, get_channel_count
from wmcg_nnunet.datasets.checks.split import check_split
from wmcg_nnunet.datasets.checks.undrawn import compare_records
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json
from wmcg_nnunet.results.locations import find_dataset_directory, find_plans_file


@dataclass(frozen=True)
class CheckResult:
    problems: list[Problem]
    case_count: int = 0
    orientation: str | None = None  # the axis codes that the network sees, if the files have any


def check_raw_dataset(directory: Path, reader_name: str | None = None) -> CheckResult:
    """Check a dataset in nnUNet_raw for `reader_name`, by default the reader that WMCGPlanner would choose."""
    path = directory / "dataset.json"
    dataset_json = read_json(path)
    if not isinstance(dataset_json, dict):
        raise InputError(f"{path} must hold a JSON object.")
    problems = check_description(path, dataset_json)
    if not isinstance(dataset_json.get("file_ending"), str) or not get_channel_count(dataset_json):
        return CheckResult(problems)
    if reader_name is None:
        try:
            reader = determine_reader_writer_from_dataset_json(dataset_json, verbose=False)
        except RuntimeError:
            message = f'{path}: nnU-Net has no reader for the "file_ending" {dataset_json["file_ending"]!r}.'
            return CheckResult([*problems, Problem(message)])
        reader_name = get_reorienting_reader_name(reader.__name__)
    dataset = RawDataset(directory, dataset_json, reader_name)
    problems += dataset.check_files()
    problems += check_split(directory, list(dataset.cases))
    return CheckResult(problems, len(dataset.cases))


def _compare_with_raw(preprocessed: PreprocessedDataset) -> Iterator[Problem]:
    """Find what preprocessed files cannot show. nnUNet_raw need not exist where training runs."""
    directory = Path(os.environ.get("nnUNet_raw", ""), preprocessed.directory.name)
    if not (directory / "dataset.json").is_file():
        return
    with suppress(InputError):
        raw_json = read_json(directory / "dataset.json")
        if any(raw_json.get(key) != preprocessed.dataset_json.get(key) for key in ("labels", "regions_class_order")):
            message = f"{directory / 'dataset.json'} has other labels than at planning. Plan again to use them."
            yield Problem(message, is_error=False)
        yield from compare_records(directory, raw_json, preprocessed.directory, preprocessed.undrawn_labels)
    raw = RawDataset(directory, preprocessed.dataset_json, preprocessed.reader_name)
    if added := tuple(sorted(raw.cases.keys() - preprocessed.cases)):
        message = f"In {directory} but not preprocessed, so training leaves them out. {preprocessed.preprocess_fix}"
        yield Problem(message, added, is_error=False)

    def check_channels(case: str) -> Iterator[str]:
        with suppress(*READ_ERRORS):  # training does not read these files
            yield from raw.check_channel_alignment(case)

    def check_mask_is_current(case: str) -> Iterator[str]:
        """An outdated mask would present a label that has been drawn since as absent."""
        with suppress(OSError):  # other checks report a missing file
            if not filecmp.cmp(raw.cases[case].mask, preprocessed.get_reference_path(case)):
                fix = f"Delete its copy in gt_segmentations. {preprocessed.preprocess_fix}"
                yield f"The mask has changed since preprocessing. {fix}"

    shared_cases = sorted(raw.cases.keys() & preprocessed.cases)
    if get_channel_count(preprocessed.dataset_json) > 1:
        yield from check_cases(check_channels, shared_cases)
    if RECORD_KEY in preprocessed.dataset_json:
        yield from check_cases(check_mask_is_current, shared_cases)


def check_preprocessed_dataset(
    directory: Path, plans: dict[str, Any], configuration: str, dataset_json: dict[str, Any]
) -> CheckResult:
    """Check all that training `configuration` reads from `directory`, a dataset in nnUNet_preprocessed."""
    get_3d_configuration(plans, configuration)
    problems = check_description(directory / "dataset.json", dataset_json)
    dataset = PreprocessedDataset(directory, plans, configuration, dataset_json)
    problems += dataset.check_files()
    if dataset.cases:
        problems += _compare_with_raw(dataset)
        problems += check_split(directory, dataset.cases)
    return CheckResult(problems, len(dataset.cases), next(iter(dataset.orientations.values()), None))


def check_dataset(dataset: str, plans_name: str | None = None, configuration: str | None = None) -> CheckResult:
    """Check the raw and the preprocessed files of `dataset`, an id or a name, as far as they exist.

    `configuration` defaults to 3d_fullres. Without `plans_name`, WMCGPlans are checked if they exist, else nnUNetPlans.
    """
    raw_directory = find_dataset_directory("nnUNet_raw", dataset)
    try:
        plans_path = find_plans_file(dataset, plans_name)
    except InputError:
        if raw_directory is None or plans_name or configuration:
            raise
        return check_raw_dataset(raw_directory)
    plans = read_json(plans_path)
    dataset_json = read_json(plans_path.with_name("dataset.json"))
    result = check_preprocessed_dataset(plans_path.parent, plans, configuration or "3d_fullres", dataset_json)
    if raw_directory is None:
        return result
    raw_result = check_raw_dataset(raw_directory, plans["image_reader_writer"])
    problems = list(dict.fromkeys([*raw_result.problems, *result.problems]))
    return CheckResult(problems, result.case_count or raw_result.case_count, result.orientation)
