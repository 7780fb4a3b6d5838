"""`wmcg status`: the state of each fold, from its files and its process. It writes nothing and imports no torch."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import median

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.launch.training_logs import TrainingLog, read_training_log
from wmcg_nnunet.launch.training_processes import find_running_folds
from wmcg_nnunet.results import splits
from wmcg_nnunet.results.folds import ALL, Fold, Progress
from wmcg_nnunet.results.locations import ROOTS, find_dataset_directory, get_root
from wmcg_nnunet.tables import Table

RECENT_EPOCH_COUNT = 10
# A fold on another machine counts as stopped when its log is older than both of these together.
SILENCE_TIMEOUT_SECONDS = 600
SILENCE_TIMEOUT_EPOCHS = 3


@dataclass
class FoldStatus:
    fold_name: str
    state: str
    finished_epoch_count: int | None = None
    epoch_count: int | None = None
    dice: float | None = None
    seconds_left: float | None = None
    margin_seconds: float = 0


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def format_time_left(seconds: float, margin_seconds: float) -> str:
    """Return a duration, or a range that is `margin_seconds` wide."""
    lower = format_duration(seconds)
    upper = format_duration(seconds + margin_seconds)
    return lower if lower == upper else f"{lower}-{upper}"


def _describe_inactive_fold(log: TrainingLog, hostname: str) -> str:
    """Return the state of an unfinished fold that has no lock and no process here."""
    if log.has_diverged:
        return "diverged"
    silence = time.time() - log.modification_time
    timeout = SILENCE_TIMEOUT_SECONDS + SILENCE_TIMEOUT_EPOCHS * max(log.epoch_seconds, default=0)
    if hostname not in ("", socket.gethostname()) and silence < timeout:
        return f"unknown: logged {format_duration(max(silence, 0))} ago on {hostname}"
    return "stopped"


def _estimate_seconds_left(progress: Progress | None, log: TrainingLog, epoch_count: int | None) -> float | None:
    """Prefer the estimate of this package's trainers, which follows the growth of the patch."""
    if progress:
        seconds_left = progress.seconds_left
    elif log.epoch_seconds and epoch_count:
        seconds_left = median(log.epoch_seconds[-RECENT_EPOCH_COUNT:]) * (epoch_count - log.finished_epoch_count)
    else:
        return None
    if seconds_left is None:
        return None
    # Both estimates refer to the start of the current epoch, which is about when the log was last written.
    elapsed = min(time.time() - log.modification_time, max(log.epoch_seconds[-1:], default=0))
    return max(seconds_left - elapsed, 0)


def read_fold_status(fold: Fold, has_process: bool) -> FoldStatus:
    """Return the state of `fold`. `has_process` says whether a training command for it runs on this machine."""
    is_alive = has_process or fold.is_locked()
    log = read_training_log(fold.directory)
    attributes = {}
    with suppress(InputError):  # nnU-Net does not write debug.json atomically
        attributes = fold.read_trainer_attributes()
    epoch_count = int(attributes["num_epochs"]) if "num_epochs" in attributes else None
    is_trained = fold.is_trained()
    finished_epoch_count = epoch_count if is_trained else log.finished_epoch_count
    status = FoldStatus(fold.name, "", finished_epoch_count, epoch_count, log.pseudo_dice)
    if fold.list_validated_masks():
        status.state = "finished"
        status.dice = fold.read_mean_dice()
    elif is_alive and is_trained:
        status.state = "validating"
    elif is_alive:
        status.state = "running"
        progress = fold.read_progress()
        status.seconds_left = _estimate_seconds_left(progress, log, epoch_count)
        status.margin_seconds = progress.margin_seconds if progress else 0
    elif is_trained or any(fold.directory.glob("*")):
        status.state = _describe_inactive_fold(log, attributes.get("hostname", ""))
    else:
        status.state = "not started"
    return status


def _format_row(status: FoldStatus) -> list[str]:
    epochs = f"{status.finished_epoch_count} of {status.epoch_count}" if status.epoch_count else ""
    dice = "" if status.dice is None else f"{status.dice:.4f}"
    if dice and status.state != "finished":
        dice += " (pseudo)"
    elif dice and status.fold_name == ALL:
        dice += " (training cases)"
    time_left = "" if status.seconds_left is None else format_time_left(status.seconds_left, status.margin_seconds)
    return [status.fold_name, status.state, epochs, dice, time_left]


def _list_folds(model_directory: Path, fold_count: int) -> list[Fold]:
    """Return the folds of the split, and any others that exist. A model with only the fold `all` has just that."""
    existing = Fold.list_in(model_directory)
    if [fold.name for fold in existing] == [ALL]:
        return existing
    return list(dict.fromkeys([*(Fold(model_directory, str(index)) for index in range(fold_count)), *existing]))


def create_status_tables(dataset: str) -> tuple[str, list[Table]]:
    """Return the name of `dataset`, an id or a name, and a table of folds for each of its models.

    Raises:
        InputError: If nnUNet_results is not set, or none of nnU-Net's directories has the dataset.
    """
    results_root = get_root("nnUNet_results")
    directories = (find_dataset_directory(variable, dataset) for variable in reversed(ROOTS))
    name = next((directory.name for directory in directories if directory), None)
    if name is None:
        raise InputError(f"There is no dataset {dataset} in {results_root}, or in nnU-Net's other directories.")
    results_directory = results_root / name
    preprocessed_directory = find_dataset_directory("nnUNet_preprocessed", name)
    fold_count = splits.count_folds(preprocessed_directory) if preprocessed_directory else 0
    running_folds = find_running_folds(results_directory)
    existing_folds = [fold for directory in results_directory.glob("*__*__*/") for fold in Fold.list_in(directory)]
    tables = []
    for model_directory in sorted({fold.model_directory for fold in (*existing_folds, *running_folds)}):
        folds = _list_folds(model_directory, fold_count)
        rows = [_format_row(read_fold_status(fold, fold in running_folds)) for fold in folds]
        tables.append(Table(model_directory.name, ["Fold", "State", "Epoch", "Dice", "Time left"], rows))
    return name, tables
