"""Distinguishes a few steps with non-finite gradients, which are skipped, from a run that has diverged."""

import numpy as np
import torch
from torch import Tensor

MAX_CONSECUTIVE_SKIPS = 50


class DivergenceError(RuntimeError):
    pass


class DivergenceMonitor:
    """Counts skipped steps on the device, so that the host waits only when it reads a count."""

    def __init__(self) -> None:
        self._consecutive_count = torch.zeros((), dtype=torch.int64)
        self._total_count = torch.zeros((), dtype=torch.int64)

    def record_step(self, is_skipped: Tensor) -> None:
        self._consecutive_count = torch.where(is_skipped, self._consecutive_count + 1, 0)
        self._total_count = self._total_count + is_skipped

    @property
    def consecutive_skip_count(self) -> int:
        return int(self._consecutive_count)

    def pop_skip_count(self) -> int:
        """Return the number of skipped steps since the last call, and reset it."""
        count = int(self._total_count)
        self._total_count = torch.zeros_like(self._total_count)
        return count

    def check(self, max_count: int = MAX_CONSECUTIVE_SKIPS) -> None:
        if self.consecutive_skip_count >= max_count:
            raise DivergenceError(f"the last {self.consecutive_skip_count} steps had no finite gradient")

    def check_epoch(self, losses: np.ndarray, has_loss_scaling: bool) -> None:
        # The loss scaling of fp16 skips its first steps by design.
        self.check(MAX_CONSECUTIVE_SKIPS if has_loss_scaling else min(MAX_CONSECUTIVE_SKIPS, len(losses)))
        if not np.isfinite(losses).any():
            raise DivergenceError("the loss is not finite on any training batch")
