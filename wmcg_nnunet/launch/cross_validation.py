"""Trains folds in parallel, one process per device, and shows their progress."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from rich.live import Live
from rich.table import Table
from rich.text import Text

from wmcg_nnunet.datasets.checks.problems import MAX_LISTED_CASES
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.launch.fold import find_pretrained_checkpoint
from wmcg_nnunet.launch.preprocessing import ensure_preprocessed
from wmcg_nnunet.launch.status import format_time_left
from wmcg_nnunet.launch.workers import count_cores
from wmcg_nnunet.results import leakage, splits
from wmcg_nnunet.results.folds import Fold, Progress
from wmcg_nnunet.results.locations import Experiment
from wmcg_nnunet.trainers.interruption import StopRequest
from wmcg_nnunet.trainers.preflight import check_dataset, check_request
from wmcg_nnunet.trainers.trainer import find_trainer

POLL_SECONDS = 0.5
MAX_CORES_PER_JOB = 12
RESUME_HINT = "run the same command to resume"


@dataclass
class Job:
    """One `wmcg train` process."""

    experiment: Experiment
    fold_index: int
    dependency: "Job | None" = None  # trains the model that initializes this one
    options: tuple[str, ...] = ()  # further options for `wmcg train`
    state: Literal["waiting", "running", "stopped", "failed", "finished"] = "waiting"
    detail: str = ""
    slot: int = -1
    process: subprocess.Popen | None = None

    @property
    def fold(self) -> Fold:
        return Fold(self.experiment.model_directory, str(self.fold_index))

    def start(self, slot: int, environment: dict[str, str]) -> None:
        self.fold.directory.mkdir(parents=True, exist_ok=True)
        self.fold.write_progress(None)
        arguments = [*self.experiment.get_train_arguments(self.fold_index), *self.options, "--stop-with-parent"]
        command = [sys.executable, "-u", "-m", "wmcg_nnunet", "train", *arguments]
        with self.fold.console_log.open("a") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)
        self.state = "running"
        self.detail = "starting"
        self.slot = slot

    def poll(self) -> None:
        if self.process is None or self.state != "running":
            return
        exit_status = self.process.poll()
        log_path = self.fold.console_log
        if exit_status == 0:
            self.finish()
        elif exit_status is not None:
            last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
            self.state = "failed"
            self.detail = f"exit status {exit_status}: {last_line} (see {log_path})"
        elif progress := self.fold.read_progress():
            self.detail = _format_progress(progress)

    def finish(self) -> None:
        if leakage.find_validation_problem(self.fold, self.experiment.plans.parent):
            self.mark_stopped()  # SIGUSR1 also gives exit status 0
        else:
            self.state = "finished"
            self.detail = f"Dice {self.fold.read_mean_dice():.4f}"

    def mark_stopped(self) -> None:
        self.state = "stopped"
        self.detail = RESUME_HINT


def _format_progress(progress: Progress) -> str:
    if progress.stage == "validating":
        return "validating"
    remaining = ""
    if progress.seconds_left is not None:
        remaining = f"{format_time_left(progress.seconds_left, progress.margin_seconds)} to go"
    return ", ".join(filter(None, [f"epoch {progress.epoch} of {progress.epochs}", remaining, progress.kernels]))


def plan_jobs(
    experiment: Experiment, folds: list[int] | None, options: tuple[str, ...] = (), pretrained: Path | None = None
) -> list[Job]:
    """Check every fold, preprocess the dataset if necessary, and return the jobs.

    A trainer that retrains another's model also gets a job for that model.
    """
    plans, dataset_json = experiment.read_plans_and_dataset_json()

    def plan_fold(stage: Experiment, fold: int) -> list[Job]:
        trainer = find_trainer(stage.trainer)
        job = Job(stage, fold, options=options)
        settings = check_request(trainer, plans, stage.configuration, fold, dataset_json)
        if job.fold.list_checkpoints():
            return [job]
        if trainer.variant.source and settings.retrain_from is None:
            source_jobs = plan_fold(replace(stage, trainer=trainer.variant.source), fold)
            return [*source_jobs, replace(job, dependency=source_jobs[-1])]
        if pretrained:
            job.options += ("--pretrained-weights", str(find_pretrained_checkpoint(pretrained, fold)))
        return [job]

    folds = sorted(set(folds or range(splits.count_folds(experiment.plans.parent))))
    jobs = [job for fold in folds for job in plan_fold(experiment, fold)]
    ensure_preprocessed(experiment)
    for problem in check_dataset(plans, experiment.configuration, dataset_json).problems:
        print(f"WARNING: {problem.format(MAX_LISTED_CASES)}")
    return sorted(jobs, key=lambda job: job.dependency is not None)


def create_slot_environments(device: str, gpus: list[int] | None, cpu_jobs: int) -> list[dict[str, str]]:
    """Return the environment of each concurrent process. The CPU cores are divided evenly among them."""
    slots: list[dict[str, str]] = [{}] * cpu_jobs
    if device == "cuda":
        count = torch.cuda.device_count()
        if not count or any(gpu not in range(count) for gpu in gpus or []):
            raise InputError(
                f"PyTorch sees {count} GPUs, numbered from 0. Select among them with --gpus, or add `--device cpu`."
            )
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        slots = [{"CUDA_VISIBLE_DEVICES": visible[gpu]} for gpu in gpus or range(count)]
    cores_per_job = str(min(MAX_CORES_PER_JOB, max(1, count_cores() // len(slots))))
    defaults = {"nnUNet_n_proc_DA": cores_per_job, "OMP_NUM_THREADS": cores_per_job}
    return [defaults | dict(os.environ) | slot for slot in slots]


def _create_status_table(jobs: list[Job]) -> Table:
    table = Table("Trainer", "Fold", "State", "Progress")
    for job in jobs:
        table.add_row(*map(Text, (job.experiment.trainer, str(job.fold_index), job.state, job.detail)))
    return table


def _start_ready_jobs(jobs: list[Job], slots: list[dict[str, str]]) -> None:
    free_slots = sorted(set(range(len(slots))) - {job.slot for job in jobs if job.state == "running"})
    for job in jobs:
        if job.state != "waiting":
            continue
        dependency_state = job.dependency.state if job.dependency else "finished"
        if dependency_state == "failed":
            job.state = "failed"
            job.detail = "the training of its source model failed"
        elif dependency_state == "stopped":
            job.mark_stopped()
        elif dependency_state == "finished" and free_slots:
            slot = free_slots.pop(0)
            job.start(slot, slots[slot])


def run_jobs(jobs: list[Job], slots: list[dict[str, str]]) -> int:
    """Return the exit status. A failed fold does not stop the others. A signal makes all of them save and stop."""
    for job in jobs:
        if not leakage.find_validation_problem(job.fold, job.experiment.plans.parent):
            job.finish()
    stop_request = StopRequest()
    printed_lines: dict[int, str] = {}
    with stop_request.listen(), Live(auto_refresh=False) as live:
        while not stop_request.signal_number and any(job.state in ("waiting", "running") for job in jobs):
            _start_ready_jobs(jobs, slots)
            time.sleep(POLL_SECONDS)
            for index, job in enumerate(jobs):
                job.poll()
                line = f"{job.experiment.trainer} fold {job.fold_index}: {job.state} {job.detail}"
                if not live.console.is_terminal and printed_lines.get(index) != line:
                    print(line, flush=True)
                printed_lines[index] = line
            live.update(_create_status_table(jobs), refresh=True)
        running = [(job, job.process) for job in jobs if job.state == "running" and job.process]
        for job, process in running:
            job.mark_stopped()
            process.terminate()
        for _, process in running:
            process.wait()
        live.update(_create_status_table(jobs))
    if stop_request.signal_number:
        return 128 + stop_request.signal_number
    return int(any(job.state != "finished" for job in jobs))


def cross_validate(
    experiment: Experiment,
    device: torch.device,
    folds: list[int] | None = None,
    gpus: list[int] | None = None,
    cpu_jobs: int = 1,
    save_probabilities: bool = False,
    pretrained: Path | None = None,
) -> int:
    """Train or resume the folds. Return the exit status."""
    options = ("--device", device.type, "--npz") if save_probabilities else ("--device", device.type)
    slots = create_slot_environments(device.type, gpus, cpu_jobs)
    return run_jobs(plan_jobs(experiment, folds, options, pretrained), slots)
