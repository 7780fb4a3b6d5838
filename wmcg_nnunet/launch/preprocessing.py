"""Preprocesses a configuration that has no data yet, with nnU-Net's preprocessor.

nnUNetv2_preprocess deletes the data directory and fills it in place. Here, cases accumulate in a hidden directory,
which is renamed when all are done. An interrupted run resumes, and training never sees a part of the cases.
"""

import filecmp
import hashlib
import shutil
from concurrent.futures import BrokenExecutor, as_completed
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets
from rich.progress import track

from wmcg_nnunet.config.plans import get_3d_configuration
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import atomic_write, read_json, remove_partial_files, write_text
from wmcg_nnunet.integration import compatibility
from wmcg_nnunet.launch.workers import count_workers, create_executor, lock_dataset
from wmcg_nnunet.results.locations import Experiment, find_dataset_directory


@dataclass(frozen=True)
class _RawCase:
    name: str
    images: list[str]
    label: str


@dataclass(frozen=True)
class _CasePreprocessor:
    """Writes cases below `staging_directory`, and for each finished one a marker with the digest of its inputs."""

    staging_directory: Path
    plans: dict[str, Any]
    configuration: str
    dataset_json: dict[str, Any]

    @property
    def data_directory(self) -> Path:
        return self.staging_directory / "data"

    @property
    def marker_directory(self) -> Path:
        return self.staging_directory / "finished"

    def prepare_directories(self, cases: list[_RawCase]) -> None:
        """Keep the state of an interrupted run, unless it has a case that is no longer in `cases`."""
        marked_names = {marker.name for marker in self.marker_directory.glob("[!.]*")}
        if not self.data_directory.is_dir() or not marked_names <= {case.name for case in cases}:
            shutil.rmtree(self.staging_directory, ignore_errors=True)
        self.data_directory.mkdir(parents=True, exist_ok=True)
        self.marker_directory.mkdir(exist_ok=True)

    def _compute_digest(self, case: _RawCase) -> str:
        file_statuses = [Path(file).stat() for file in (*case.images, case.label)]
        file_versions = [(status.st_size, status.st_mtime_ns) for status in file_statuses]
        # `wmcg configure` may add other configurations meanwhile.
        plans = self.plans | {"configurations": get_3d_configuration(self.plans, self.configuration)}
        inputs = version("nnunetv2"), plans, self.dataset_json, file_versions
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def is_finished(self, case: _RawCase) -> bool:
        marker = self.marker_directory / case.name
        return marker.is_file() and marker.read_text() == self._compute_digest(case)

    def preprocess_case(self, case: _RawCase) -> None:
        (self.marker_directory / case.name).unlink(missing_ok=True)
        digest = self._compute_digest(case)
        plans = PlansManager(self.plans)
        configuration = plans.get_configuration(self.configuration)
        preprocessor = configuration.preprocessor_class(verbose=False)
        # A killed worker leaves partial files, so each case is written to its own directory first.
        case_directory = self.staging_directory / "cases" / case.name
        shutil.rmtree(case_directory, ignore_errors=True)
        case_directory.mkdir(parents=True)
        stem = str(case_directory / case.name)
        preprocessor.run_case_save(stem, case.images, case.label, plans, configuration, self.dataset_json)
        write_text(self.marker_directory / case.name, digest)

    def collect_cases(self, cases: list[_RawCase]) -> None:
        """Move the files of `cases` into `data_directory`, and add the index that training samples patches from."""
        for case in cases:
            for path in list((self.staging_directory / "cases" / case.name).iterdir()):
                path.replace(self.data_directory / path.name)
        labels = PlansManager(self.plans).get_label_manager(self.dataset_json)
        compatibility.index_sampling_locations(self.data_directory, labels, count_workers())


def _find_owning_configuration(plans: dict[str, Any], name: str) -> str:
    """Return the ancestor that defines the data of the configuration `name`, which its descendants share."""
    entries = plans["configurations"][name]
    if "data_identifier" in entries:
        return name
    return _find_owning_configuration(plans, entries["inherits_from"])


def _copy_reference_masks(cases: list[_RawCase], directory: Path, suffix: str) -> None:
    """Add the missing masks to gt_segmentations, against which every model of the dataset is validated."""
    reference_directory = directory / "gt_segmentations"
    reference_directory.mkdir(exist_ok=True)
    remove_partial_files(reference_directory)
    for case in cases:
        path = reference_directory / (case.name + suffix)
        if not path.exists():
            with atomic_write(path) as temporary_path:
                shutil.copyfile(case.label, temporary_path)
        elif not filecmp.cmp(case.label, path, shallow=False):
            raise InputError(
                f"{case.label} has changed since it was copied to {reference_directory}, where it is not overwritten. "
                "Remove that copy if no model is being validated against it, and run the command again."
            )


def _preprocess_cases(preprocessor: _CasePreprocessor, cases: list[_RawCase]) -> None:
    executor = create_executor(count_workers())
    try:
        futures = {executor.submit(preprocessor.preprocess_case, case): case for case in cases}
        for future in track(as_completed(futures), "Preprocessing", len(cases), transient=True):
            error = future.exception()
            if isinstance(error, BrokenExecutor | MemoryError):
                raise InputError(
                    "Preprocessing was killed, probably for its memory. Set nnUNet_def_n_proc=1 to process one case at "
                    "a time, and run the same command to resume."
                ) from error
            if error:
                raise InputError(
                    f"The case {futures[future].name} cannot be preprocessed ({error}). Fix what `wmcg check` lists, "
                    "and run the same command to resume."
                ) from error
    finally:
        executor.shutdown(cancel_futures=True)


def _preprocess_dataset(experiment: Experiment, raw_directory: Path, data_directory: Path) -> None:
    plans, dataset_json = experiment.read_plans_and_dataset_json()
    files = get_filenames_of_train_images_and_targets(str(raw_directory), dataset_json)
    cases = [_RawCase(name, entry["images"], entry["label"]) for name, entry in files.items()]
    if not cases:
        raise InputError(f"{raw_directory} has no training case. Run `wmcg check {raw_directory.name}`.")
    staging_directory = data_directory.with_name(f".preprocessing-{data_directory.name}")
    configuration = _find_owning_configuration(plans, experiment.configuration)
    preprocessor = _CasePreprocessor(staging_directory, plans, configuration, dataset_json)
    preprocessor.prepare_directories(cases)
    remaining_cases = [case for case in cases if not preprocessor.is_finished(case)]
    print(f"Preprocessing {len(remaining_cases)} of {len(cases)} cases for {configuration}", flush=True)
    _preprocess_cases(preprocessor, remaining_cases)
    _copy_reference_masks(cases, data_directory.parent, dataset_json["file_ending"])
    preprocessor.collect_cases(cases)
    preprocessor.data_directory.rename(data_directory)
    shutil.rmtree(staging_directory)


def find_data_directory(experiment: Experiment) -> Path:
    """Return the directory of the experiment's preprocessed cases, which need not exist."""
    configuration = get_3d_configuration(read_json(experiment.plans), experiment.configuration)
    return experiment.plans.parent / configuration["data_identifier"]


def ensure_preprocessed(experiment: Experiment) -> None:
    """Preprocess the raw dataset if the configuration's data directory is missing or empty.

    Existing data is never changed. Without the raw dataset this does nothing, and the dataset check reports the cause.
    """
    data_directory = find_data_directory(experiment)
    raw_directory = find_dataset_directory("nnUNet_raw", experiment.dataset)
    if raw_directory is None or any(data_directory.glob("*")):
        return
    with lock_dataset(data_directory.parent):
        if not any(data_directory.glob("*")):
            _preprocess_dataset(experiment, raw_directory, data_directory)
