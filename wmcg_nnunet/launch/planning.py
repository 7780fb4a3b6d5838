"""Plans a dataset that has no plans yet. No existing file is replaced, and an interruption leaves no plans."""

import os
import shutil
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json
from wmcg_nnunet.launch.workers import count_workers, lock_dataset
from wmcg_nnunet.results.locations import WMCG_PLANS, find_dataset_directory, find_plans_file, get_root
from wmcg_nnunet.results.splits import SPLITS, read_split


def _check_existing_files(raw_directory: Path, directory: Path) -> None:
    """Refuse to plan if a file that planning would copy exists with other content, since other plans may use it."""
    conflicts = []
    description = directory / "dataset.json"
    if description.is_file() and read_json(description) != read_json(raw_directory / description.name):
        conflicts.append(description)
    raw_split = read_split(raw_directory)
    split = read_split(directory)
    if split and split[: len(raw_split)] != raw_split:
        conflicts.append(directory / SPLITS)
    if conflicts:
        raise InputError(
            f"{conflicts[0]} differs from the one in {raw_directory}, and is not overwritten. Make them equal, or "
            "remove it if no model uses it."
        )


def _run_planner(raw_directory: Path, staging_root: Path) -> None:
    """Write the fingerprint and the plans below `staging_root`. nnU-Net's own writes are not atomic."""
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

    from wmcg_nnunet.datasets.checks import check_raw_dataset
    from wmcg_nnunet.datasets.checks.problems import raise_errors
    from wmcg_nnunet.trainers.planner import WMCGPlanner

    # The planner checks the dataset too, but the fingerprint's workers would fail first, without naming the case.
    raise_errors(check_raw_dataset(raw_directory).problems, raw_directory.name)
    with patch.dict(os.environ, nnUNet_preprocessed=str(staging_root)):
        DatasetFingerprintExtractor(raw_directory.name, count_workers()).run()
        with redirect_stdout(StringIO()) as output:  # nnU-Net prints every configuration, and the staging path
            WMCGPlanner(raw_directory.name).plan_experiment()
    for line in output.getvalue().splitlines():
        if line.startswith("WARNING"):
            print(line)


def _plan_dataset(raw_directory: Path, directory: Path) -> None:
    print(f"Planning {directory.name}", flush=True)
    _check_existing_files(raw_directory, directory)
    staging_root = directory / ".planning"
    shutil.rmtree(staging_root, ignore_errors=True)
    _run_planner(raw_directory, staging_root)
    plans_path = directory / f"{WMCG_PLANS}.json"
    # The plans mark the step as done, so they are moved last.
    for path in sorted((staging_root / directory.name).iterdir(), key=lambda path: path.name == plans_path.name):
        if not (directory / path.name).exists():
            path.rename(directory / path.name)
    shutil.rmtree(staging_root)
    print(f"Wrote {plans_path}", flush=True)


def ensure_plans(dataset: str, plans: str | None) -> Path:
    """Return the plans that `find_plans_file` selects. If there are none, write WMCGPlans from nnUNet_raw first.

    Raises:
        InputError: If other `plans` are missing, the dataset does not exist or has errors, or nnUNet_preprocessed has
            another dataset.json or split for it.
    """
    with suppress(InputError):
        return find_plans_file(dataset, plans)
    if plans not in (None, WMCG_PLANS):
        return find_plans_file(dataset, plans)
    directory = find_dataset_directory("nnUNet_preprocessed", dataset)
    raw_directory = find_dataset_directory("nnUNet_raw", directory.name if directory else dataset)
    if raw_directory is None:
        raise InputError(
            f"The dataset {dataset} has no {plans or 'plans'} in {get_root('nnUNet_preprocessed')}, and is not in "
            f"{get_root('nnUNet_raw')}. Check its id, or create it with `wmcg convert`."
        )
    directory = get_root("nnUNet_preprocessed") / raw_directory.name
    with lock_dataset(directory):
        if not (directory / f"{WMCG_PLANS}.json").is_file():
            _plan_dataset(raw_directory, directory)
    return find_plans_file(dataset, plans)
