"""Reports a fold's progress: time estimates in its log, and a file that `wmcg cv` polls."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import torch

from wmcg_nnunet.ops import dispatch
from wmcg_nnunet.results.folds import Fold, Progress
from wmcg_nnunet.trainers.time_estimate import StepTimes

STEPS_BEFORE_ESTIMATE = 20


def _format_bounds(seconds: np.ndarray) -> str:
    lower, upper = (timedelta(seconds=round(bound)) for bound in seconds)
    return f"about {lower}" if lower == upper else f"between {lower} and {upper}"


class ProgressReporter:
    def __init__(
        self,
        fold: Fold | None,
        voxel_counts: Sequence[int],
        steps_per_epoch: int,
        device: torch.device,
        log: Callable[[str], None],
    ) -> None:
        """`voxel_counts` has the voxels per patch of each epoch. If `fold` is None, no file is written."""
        self.fold = fold
        self.voxel_counts = voxel_counts
        self.steps_per_epoch = steps_per_epoch
        self.device = device
        self.log = log
        self._progress = Progress("training", 0, len(voxel_counts))
        self._step_count = 0
        self._initial_calls = dispatch.call_counts.copy()
        self._has_logged_total = False
        self._training_times = StepTimes()
        self._validation_times = StepTimes()
        self._validation_step_count = 0  # in the current epoch
        self._lap_start = 0.0
        self._epoch_start = 0.0
        self._data_seconds = 0.0
        self._waiting_ratio = 0.0

    def _write_progress(self) -> None:
        if self.fold:
            self.fold.write_progress(self._progress)

    def start_epoch(self, epoch: int) -> None:
        self._progress.epoch = epoch
        self._write_progress()
        self._initial_calls = dispatch.call_counts.copy()
        self._epoch_start = time.monotonic()
        self._lap_start = self._epoch_start
        self._validation_step_count = 0
        self._data_seconds = 0.0

    @contextmanager
    def time_data_loading(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._data_seconds += time.monotonic() - start

    def _end_lap(self) -> float:
        """Return the seconds since the previous call, or since the start of the epoch."""
        start = self._lap_start
        self._lap_start = time.monotonic()
        return self._lap_start - start

    def end_step(self) -> None:
        self._step_count += 1
        self._training_times.add_step(self.voxel_counts[self._progress.epoch], self._end_lap())
        if self._step_count == 1:
            self._progress.kernels = dispatch.describe_calls(dispatch.call_counts - self._initial_calls)
            self.log(f"In a step, {self._progress.kernels}")
            self._write_progress()
        elif not self._has_logged_total and self._training_times.stage_step_count > STEPS_BEFORE_ESTIMATE:
            self._log_total()

    def _log_total(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._training_times.extend_last_step(self._end_lap())
        epoch = self._progress.epoch
        seconds, _ = self._training_times.estimate_seconds([self.voxel_counts[epoch]])
        total = _format_bounds(self.steps_per_epoch * self._training_times.estimate_seconds(self.voxel_counts[epoch:]))
        self.log(f"The first steps take {seconds:.3f} s each on {self.device}: {total} in all, without validation")
        self._has_logged_total = True

    def end_training_steps(self) -> None:
        self._training_times.extend_last_step(self._end_lap())
        self._waiting_ratio = self._data_seconds / (time.monotonic() - self._epoch_start)

    def end_validation_step(self) -> None:
        self._validation_step_count += 1
        self._validation_times.add_step(self.voxel_counts[self._progress.epoch], self._end_lap())

    def end_epoch(self) -> None:
        self._validation_times.extend_last_step(self._end_lap())
        voxel_counts = self.voxel_counts[self._progress.epoch + 1 :]
        bounds = self.steps_per_epoch * self._training_times.estimate_seconds(voxel_counts)
        bounds += self._validation_step_count * self._validation_times.estimate_seconds(voxel_counts)
        self._progress.seconds_left = float(bounds[0])
        self._progress.margin_seconds = float(bounds[1] - bounds[0])
        remaining = _format_bounds(bounds)
        self.log(f"Waited for data {self._waiting_ratio:.2%} of the training time. At this pace, {remaining} to go")
