"""Finds the folds that this machine's processes train, from their command lines. nnU-Net's trainers hold no lock."""

import os
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import psutil

from wmcg_nnunet.config.catalog import DEFAULT_TRAINER
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.locations import UPSTREAM_PLANS, find_plans_file, get_model_directory

UPSTREAM_PROGRAMS = ("nnUNetv2_train", "run_training.py", "nnunetv2.run.run_training")
WMCG_PROGRAMS = ("wmcg", "wmcg_nnunet")
IGNORED_OPTIONS = ("-device", "--device", "-num_gpus", "-pretrained_weights", "--pretrained-weights")  # with a value


def _parse_arguments(arguments: Sequence[str], trainer: str, plans: str | None) -> Namespace | None:
    """Parse the arguments of nnUNetv2_train or `wmcg train`, whose defaults are `trainer` and `plans`."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("positional", nargs="*")
    parser.add_argument("-tr", "--trainer", default=trainer)
    parser.add_argument("-p", "--plans", default=plans)
    parser.add_argument(*IGNORED_OPTIONS)
    flags = ("--c", "--npz", "--val", "--val_best", "--disable_checkpointing", "--stop-with-parent")
    parser.add_argument(*flags, action="store_true")
    try:
        parsed, _ = parser.parse_known_intermixed_args(arguments)
    except ArgumentError:
        return None
    return parsed if len(parsed.positional) >= 3 else None


def _parse_command(command: Sequence[str]) -> Namespace | None:
    for index, (program, first_argument) in enumerate(pairwise(command)):
        if os.path.basename(program) in UPSTREAM_PROGRAMS:
            return _parse_arguments(command[index + 1 :], "nnUNetTrainer", UPSTREAM_PLANS)
        if os.path.basename(program) in WMCG_PROGRAMS and first_argument == "train":
            return _parse_arguments(command[index + 2 :], DEFAULT_TRAINER, None)
    return None


def _find_fold(process: psutil.Process, results_directory: Path) -> Fold | None:
    arguments = _parse_command(process.cmdline())
    if arguments is None:
        return None
    dataset, configuration, fold = arguments.positional[:3]
    name_prefix = f"Dataset{int(dataset):03}_" if dataset.isdecimal() else None
    if not (results_directory.name.startswith(name_prefix) if name_prefix else results_directory.name == dataset):
        return None
    # Another user's environment is unreadable, so that user's process is taken for this directory's.
    details = process.as_dict(["environ", "cwd"])
    root = (details["environ"] or {}).get("nnUNet_results")
    if root and Path(details["cwd"] or "", root, results_directory.name).resolve() != results_directory.resolve():
        return None
    plans = arguments.plans or find_plans_file(results_directory.name, None).stem
    return Fold(get_model_directory(results_directory, arguments.trainer, plans, configuration), fold)


def find_running_folds(results_directory: Path) -> set[Fold]:
    """Return the folds of a dataset in nnUNet_results for which a training command runs on this machine."""
    folds = set()
    for process in psutil.process_iter():
        try:
            if fold := _find_fold(process, results_directory):
                folds.add(fold)
        except (psutil.Error, InputError):  # it has exited meanwhile, or names plans that do not exist here
            continue
    return folds
