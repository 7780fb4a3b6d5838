"""Estimates the time of the remaining steps from that of the steps so far, also across the stages of `patch_growth`."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

import numpy as np

RECENT_STEP_COUNT = 500


class StepTimes:
    """The recent durations of one kind of step, for each patch size that this process has run."""

    def __init__(self) -> None:
        self._durations: dict[int, deque[float]] = {}  # by voxels per patch, in the order of the stages
        self.stage_step_count = 0

    def add_step(self, voxel_count: int, seconds: float) -> None:
        """Record a step. The first at a patch size compiles, so the second replaces it."""
        if voxel_count not in self._durations:
            self._durations[voxel_count] = deque(maxlen=RECENT_STEP_COUNT)
            self.stage_step_count = 0
        if self.stage_step_count == 1:
            self._durations[voxel_count].clear()
        self._durations[voxel_count].append(seconds)
        self.stage_step_count += 1

    def extend_last_step(self, seconds: float) -> None:
        """Add the time in which the host waited for the device to finish the queued steps."""
        if self._durations:
            next(reversed(self._durations.values()))[-1] += seconds

    def estimate_seconds(self, voxel_counts: Sequence[int]) -> np.ndarray:
        """Return the lower and upper bound of the time for one step at each of `voxel_counts`.

        A step has a fixed cost, and a cost per voxel that a GPU hides until it exceeds the fixed one. A step of a later
        stage therefore takes at most the current time per voxel. It takes at least the current time, plus the increase
        per voxel since the previous stage, if that was measured. For the current stage, the bounds are equal.
        """
        if not self._durations:
            return np.zeros(2)
        *earlier_stages, (voxel_count, seconds) = [(count, fmean(times)) for count, times in self._durations.items()]
        max_slope = seconds / voxel_count
        min_slope = 0.0
        if earlier_stages:
            previous_count, previous_seconds = earlier_stages[-1]
            min_slope = np.clip((seconds - previous_seconds) / (voxel_count - previous_count), 0, max_slope)
        added_voxel_count = sum(count - voxel_count for count in voxel_counts)
        return seconds * len(voxel_counts) + np.array([min_slope, max_slope]) * added_voxel_count
