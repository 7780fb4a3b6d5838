"""`wmcg profile DATASET`: a training's time and memory, from a few steps of its trainer on the dataset's patches."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil
import torch

from wmcg_nnunet.diagnostics.benchmark.measure import track_peak_memory
from wmcg_nnunet.diagnostics.benchmark.records import format_shape
from wmcg_nnunet.diagnostics.machine import get_device_name
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.launch.cross_validation import create_slot_environments
from wmcg_nnunet.launch.fold import configure_device, make_trainer
from wmcg_nnunet.launch.planning import ensure_plans
from wmcg_nnunet.launch.preprocessing import ensure_preprocessed
from wmcg_nnunet.launch.status import format_duration
from wmcg_nnunet.results import splits
from wmcg_nnunet.results.folds import ALL
from wmcg_nnunet.results.locations import RECOMMENDED_TRAINER, Experiment
from wmcg_nnunet.tables import Table
from wmcg_nnunet.trainers import data
from wmcg_nnunet.trainers.trainer import WMCGTrainer, find_trainer

VALIDATION_TIME_FRACTION = 0.25  # of --seconds; validation is a small part of an epoch


@dataclass(frozen=True)
class StageEstimate:
    """The consecutive epochs that have one patch size."""

    epochs: range
    patch_size: list[int]
    step_seconds: float
    validation_step_seconds: float
    seconds: float  # of all its steps


@dataclass(frozen=True)
class TrainingEstimate:
    stages: list[StageEstimate]
    batch_size: int
    host_memory_gb: float  # with the data workers
    gpu_memory_gb: float | None

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)


def _repeat_step(run_step: Callable[[], object], device: torch.device, min_seconds: float) -> float:
    """Return the mean time of a step. Unlike the median, it includes the occasional wait for data."""
    start = time.perf_counter()
    step_count = 0
    while not step_count or time.perf_counter() - start < min_seconds:
        run_step()
        step_count += 1
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / step_count


def _measure_step_seconds(run_step: Callable[[], object], device: torch.device, min_seconds: float) -> float:
    run_step()  # compiles and validates kernels
    # The next steps are slower too, and they empty the queue of prefetched batches.
    _repeat_step(run_step, device, min_seconds)
    return _repeat_step(run_step, device, min_seconds)


def _measure_private_gb(process: psutil.Process) -> float:
    try:
        return process.memory_full_info().uss / 1e9
    except psutil.Error:  # a worker of an earlier stage has exited
        return 0


def _measure_stage(trainer: WMCGTrainer, epochs: range, min_seconds: float) -> StageEstimate:
    trainer.current_epoch = epochs.start
    trainer.update_patch_size()
    trainer.network.train()
    step_seconds = _measure_step_seconds(
        lambda: trainer.train_step(next(trainer.dataloader_train)), trainer.device, min_seconds
    )
    trainer.network.eval()
    with torch.no_grad():
        validation_seconds = _measure_step_seconds(
            lambda: trainer.validation_step(next(trainer.dataloader_val)),
            trainer.device,
            min_seconds * VALIDATION_TIME_FRACTION,
        )
    epoch_seconds = (
        step_seconds * trainer.num_iterations_per_epoch + validation_seconds * trainer.num_val_iterations_per_epoch
    )
    seconds = epoch_seconds * len(epochs)
    return StageEstimate(epochs, trainer.training_patch_size, step_seconds, validation_seconds, seconds)


@contextmanager
def _start_temporary_trainer(experiment: Experiment, device: torch.device) -> Iterator[WMCGTrainer]:
    """Yield a trainer with the data workers of `wmcg cv`, which prints nothing and writes no file to nnUNet_results."""
    worker_count = create_slot_environments("cpu", None, 1)[0]["nnUNet_n_proc_DA"]
    with TemporaryDirectory() as directory, redirect_stdout(StringIO()):
        environment = {"nnUNet_results": directory, "nnUNet_n_proc_DA": worker_count, "nnUNet_wandb_enabled": "0"}
        with patch.dict(os.environ, environment):
            trainer = make_trainer(experiment, ALL, device)
            try:
                trainer.on_train_start()
                yield trainer
            finally:
                data.stop_workers(trainer.dataloader_train, trainer.dataloader_val)


def estimate_training(experiment: Experiment, device: torch.device, min_seconds: float) -> TrainingEstimate:
    """Run steps of each stage of `patch_growth` for at least `min_seconds`, and extrapolate to all epochs.

    Raises:
        InputError: If training would refuse `experiment`, or does not fit in the GPU's memory.
    """
    configure_device(device)
    process = psutil.Process()
    initial_host_gb = process.memory_info().rss / 1e9
    get_host_growth = track_peak_memory(torch.device("cpu"))
    get_gpu_memory = track_peak_memory(device) if device.type == "cuda" else lambda: None
    try:
        with _start_temporary_trainer(experiment, device) as trainer:
            starts = [epoch for epoch, _ in trainer.patch_schedule.list_stages()]
            stage_epochs = map(range, starts, [*starts[1:], trainer.num_epochs])
            stages = [_measure_stage(trainer, epochs, min_seconds) for epochs in stage_epochs]
            worker_gb = sum(map(_measure_private_gb, process.children(recursive=True)))
    except torch.OutOfMemoryError:
        raise InputError(
            f"{experiment.trainer} does not fit in the memory of {get_device_name(device)}. With `wmcg configure`, set "
            "activation_checkpointing=true, or a smaller patch_size or batch_size."
        ) from None
    host_gb = initial_host_gb + get_host_growth() + worker_gb
    return TrainingEstimate(stages, trainer.batch_size, host_gb, get_gpu_memory())


def _format_stage(stage: StageEstimate, batch_size: int) -> list[str]:
    return [
        f"{stage.epochs[0]} to {stage.epochs[-1]}",
        format_shape([batch_size, *stage.patch_size]),
        f"{1000 * stage.step_seconds:,.0f}",
        f"{1000 * stage.validation_step_seconds:,.0f}",
        format_duration(stage.seconds),
    ]


def print_training_estimate(
    dataset: str, configuration: str, trainer: str | None, plans: str | None, device: torch.device, min_seconds: float
) -> None:
    """Plan and preprocess `dataset` if that is still to do, and print the estimate for one fold and for all."""
    trainer = trainer or RECOMMENDED_TRAINER
    if source := find_trainer(trainer).variant.source:
        raise InputError(f"{trainer} starts from a trained model, so it cannot run yet. Profile `-tr {source}`.")
    experiment = Experiment(ensure_plans(dataset, plans), configuration, trainer)
    ensure_preprocessed(experiment)
    print(f"Timing {experiment.model_directory.name} on {get_device_name(device)}", flush=True)
    estimate = estimate_training(experiment, device, min_seconds)
    header = ["Epochs", "Batch", "Step (ms)", "Validation step (ms)", "Time"]
    table = Table("", header, [_format_stage(stage, estimate.batch_size) for stage in estimate.stages])
    fold_count = splits.count_folds(experiment.plans.parent)
    gpu_memory = "" if estimate.gpu_memory_gb is None else f"{estimate.gpu_memory_gb:.1f} GB on the GPU, and "
    print(f"\n{table.to_markdown()}")
    print(f"Time: about {format_duration(estimate.seconds)} per fold, without start-up and the final validation")
    print(f"      about {format_duration(estimate.seconds * fold_count)} for {fold_count} folds in sequence")
    print(f"Memory: {gpu_memory}{estimate.host_memory_gb:.1f} GB of RAM per fold")
    print(f"Next: {experiment.format_cv_command()}{' --device cpu' if device.type == 'cpu' else ''}")
