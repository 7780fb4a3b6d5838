"""Prepares the dataset and trains the arms. Finished steps are skipped."""

import hashlib
import shutil
import time
from pathlib import Path

import torch
from design import DATASET_ID, DATASET_NAME, PLANS_NAME, Arm, split_cases
from filelock import FileLock

from wmcg_nnunet.config.recipes import read_recipe
from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.diagnostics.processes import run_command
from wmcg_nnunet.files import read_json, write_json
from wmcg_nnunet.launch.configure import write_configuration
from wmcg_nnunet.launch.fold import make_trainer
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.locations import Experiment, get_root
from wmcg_nnunet.results.splits import SPLITS

BUDGET = read_recipe("hippocampus_study")
SECONDS_FILE = "cpu_seconds.json"


def get_plans_path() -> Path:
    return get_root("nnUNet_preprocessed") / DATASET_NAME / f"{PLANS_NAME}.json"


def prepare_dataset(task_directory: Path) -> None:
    """Convert, plan and preprocess the dataset. The splits file is written last, and so marks completion."""
    splits_path = get_plans_path().with_name(SPLITS)
    if splits_path.is_file():
        return
    raw_directory = get_root("nnUNet_raw") / DATASET_NAME
    if not (raw_directory / "dataset.json").is_file():
        run_command("nnUNetv2_convert_MSD_dataset", "-i", task_directory, "-np", 2)
    run_command("nnUNetv2_plan_and_preprocess", "-d", DATASET_ID, "-pl", "WMCGPlanner", "-npfp", 2, "--no_pp")
    write_configuration(get_plans_path(), "study", "3d_fullres", BUDGET, replace=True)
    run_command("nnUNetv2_preprocess", "-d", DATASET_ID, "-plans_name", PLANS_NAME, "-c", "study", "-np", 2)
    split = split_cases([path.name.removesuffix(".nii.gz") for path in raw_directory.glob("labelsTr/*.nii.gz")])
    write_json(splits_path, [{"train": cases, "val": split.validation} for cases in split.training_by_seed])


def train_arm(arm: Arm, seed: int, device: torch.device) -> Fold:
    """Train `arm` as the fold `seed`, which determines the training cases, bases, initial weights and batches.

    nnU-Net's final validation is skipped, because scoring.py scores the models.
    """
    steps_per_epoch = (BUDGET | arm.settings)["num_iterations_per_epoch"]
    settings = arm.settings | {"seed": seed, "num_epochs": arm.steps // steps_per_epoch}
    # The name depends only on the effective settings, so arms with equal settings reuse one run.
    defaults = Settings().model_dump() | BUDGET
    changes = {key: value for key, value in settings.items() if value != defaults.get(key)}
    configuration_name = hashlib.sha256(repr(sorted(changes.items())).encode()).hexdigest()[:12]
    experiment = Experiment(get_plans_path(), configuration_name, arm.trainer)
    fold = Fold(experiment.model_directory, str(seed))
    if not (fold.directory / SECONDS_FILE).is_file():
        with FileLock(get_plans_path().with_suffix(".lock")):
            write_configuration(get_plans_path(), configuration_name, "study", settings, replace=True)
        # An interrupted run starts again, because its time would be incomplete.
        shutil.rmtree(fold.directory, ignore_errors=True)
        trainer = make_trainer(experiment, seed, device)
        trainer.initialize()
        start = time.process_time()
        trainer.run_training()
        write_json(fold.directory / SECONDS_FILE, time.process_time() - start)
    return fold


def read_training_seconds(fold: Fold) -> float:
    """Return the CPU time of the epochs, including augmentation, validation steps and checkpoints."""
    return read_json(fold.directory / SECONDS_FILE)
