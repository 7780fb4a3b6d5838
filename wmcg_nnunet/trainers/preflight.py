"""Checks that reject an invalid request before training starts."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from wmcg_nnunet.config.plans import get_3d_configuration, get_fast_export_entries
from wmcg_nnunet.config.settings import BASIS_KEYS, BLOCK, RETRAINING_KEYS, RUN_TIME_KEYS, Settings
from wmcg_nnunet.datasets.checks import CheckResult, check_preprocessed_dataset
from wmcg_nnunet.datasets.checks.problems import raise_errors
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.ops.gpu import require_gpu
from wmcg_nnunet.ops.precision import resolve_precision
from wmcg_nnunet.results import guards, leakage, splits
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.locations import Experiment, get_root


def add_settings(plans: dict[str, Any], name: str, settings: Settings) -> dict[str, Any]:
    """Return a copy of `plans` that stores every setting, so that a changed default cannot alter a trained model."""
    export = get_fast_export_entries(get_3d_configuration(plans, name))
    plans = deepcopy(plans)
    plans["configurations"][name] |= {BLOCK: settings.model_dump()} | export
    for configuration in plans["configurations"].values():
        if isinstance(configuration.get(BLOCK), dict) and "retrain_from" in configuration[BLOCK]:
            configuration[BLOCK]["retrain_from"] = None  # a shared model must not reveal a local path
    return plans


def check_request(
    trainer: Any, plans: dict[str, Any], configuration: str, fold: int | str, dataset_json: dict[str, Any]
) -> Settings:
    """Return the settings for the class `trainer`. Raise InputError for a request that is invalid on any device."""
    entries = get_3d_configuration(plans, configuration)
    settings = trainer.resolve_settings(plans, entries)
    dataset = get_root("nnUNet_preprocessed") / plans["dataset_name"]
    splits.check_fold(dataset, fold)
    directory = Experiment(dataset / f"{plans['plans_name']}.json", configuration, trainer.__name__).model_directory
    if num_bases := guards.find_raised_num_bases(directory, settings.num_bases):
        settings = settings.model_copy(update={"num_bases": num_bases})
    # A trainer's default must not change a model that has started without it.
    if "patch_growth" not in entries.get(BLOCK, {}) and guards.has_fold_without_patch_growth(directory):
        settings = settings.model_copy(update={"patch_growth": False})
    ignored = set(RUN_TIME_KEYS)
    if not trainer.variant.source:
        ignored |= RETRAINING_KEYS
    if not trainer.variant.wmcg:
        ignored |= BASIS_KEYS
    stored = add_settings(plans, configuration, settings)
    guards.check_same_experiment(directory, stored, configuration, dataset_json, ignored)
    return settings


def check_dataset(plans: dict[str, Any], configuration: str, dataset_json: dict[str, Any]) -> CheckResult:
    """Raise an InputError that lists the dataset's errors. The result holds its warnings."""
    directory = get_root("nnUNet_preprocessed") / plans["dataset_name"]
    result = check_preprocessed_dataset(directory, plans, configuration, dataset_json)
    raise_errors(result.problems, plans["dataset_name"])
    return result


def check_not_finished(fold: Fold, dataset_directory: Path, continue_requested: bool) -> None:
    """A trained fold is never trained again. It is validated again with --c, or if its validation is missing."""
    if not continue_requested and not leakage.find_validation_problem(fold, dataset_directory):
        raise InputError(
            f"{fold.directory} is finished, and is not overwritten. Add --val to validate it again. To train again, "
            "move that directory elsewhere or create another configuration with `wmcg configure`."
        )


def resolve_training_precision(settings: Settings, device: torch.device) -> Settings:
    """Return `settings` with the precision that `device` trains in, so that prediction can use the same."""
    precision = resolve_precision(device, settings.precision)
    if settings.precision == "bf16" and precision == "fp16":
        raise InputError("This GPU does not support bf16. Set precision to 'auto' or 'fp16'.")
    return settings.model_copy(update={"precision": precision})


def check_launch(device: torch.device, batch_size: int) -> None:
    if device.type == "cuda":
        require_gpu()
    if not dist.is_initialized():
        if "TORCHELASTIC_RUN_ID" in os.environ:
            raise InputError(
                "Under torchrun, each nnUNetv2_train would train independently into the same directory. Use "
                "`torchrun ... -m wmcg_nnunet train ...`, or `nnUNetv2_train ... -num_gpus N` without torchrun."
            )
    elif dist.get_world_size() > batch_size:
        raise InputError(
            f"A batch of {batch_size} cannot be split over {dist.get_world_size()} GPUs. Use at most {batch_size}, run "
            "the folds in parallel with `wmcg cv`, or raise batch_size with `wmcg configure`."
        )
