"""Decides when a fold saves, writes its checkpoints in the background, and finds the one to resume from."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wmcg_nnunet.integration.compatibility import CHECKPOINT_SUFFIXES
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.checkpoints import Checkpoint
from wmcg_nnunet.results.checksums import CorruptCheckpointError
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.trainers.divergence import DivergenceError


def copy_to_host(content: Any, copies: dict[tuple, Tensor]) -> Any:
    """Return a copy that later steps cannot change. `copies` keeps aliases, such as shared bases, aliased."""
    if isinstance(content, Tensor):
        key = content.device, content.data_ptr(), content.dtype, content.shape, content.stride()
        if key not in copies:
            # From a GPU this goes to pinned memory, in stream order, and the host does not wait for it.
            copies[key] = content.detach().to("cpu", non_blocking=True, copy=True)
        return copies[key]
    if isinstance(content, dict):
        clone = copy(content)  # keeps a state dict's metadata
        clone.update({key: copy_to_host(value, copies) for key, value in content.items()})
        return clone
    return [copy_to_host(item, copies) for item in content] if isinstance(content, list) else content


class CheckpointManager:
    """Writes one file at a time, and keeps training within `interval_seconds` of the last checkpoint on disk."""

    def __init__(self, fold: Fold, interval_seconds: float, device: torch.device, log: Callable[[str], None]) -> None:
        self.fold = fold
        self.interval_seconds = interval_seconds
        self.device = device
        self.log = log
        self.loaded_path: Path | None = None
        self._loaded_progress: tuple[int, int] | None = None
        self._executor = ThreadPoolExecutor(1)
        self._pending: Future | None = None
        self._write_seconds = 0.0
        self.restart_timer()

    def load(self, path: Path) -> Checkpoint:
        checkpoint = checkpoints.read_checkpoint(path)
        self.loaded_path = checkpoints.find_file(path)
        self._loaded_progress = checkpoints.get_progress(checkpoint)
        return checkpoint

    def load_latest(self) -> Checkpoint | None:
        """Load the intact checkpoint with the most steps. Return None if there is none, or if it is loaded already.

        Raises:
            CorruptCheckpointError: If the fold has checkpoints, and none of them is intact.
        """
        paths = [self.fold.find_checkpoint()] if self.fold.is_trained() else self.fold.list_checkpoints()

        def get_progress(path: Path) -> tuple[float, float]:
            try:
                return checkpoints.get_progress(checkpoints.read_metadata(path))
            except CorruptCheckpointError:
                return torch.inf, 0  # so that it is tried, and reported

        for path in sorted(paths, key=get_progress, reverse=True):
            # With --c, nnU-Net loads a file before the fold is locked, so an earlier run may have replaced it since.
            if path == self.loaded_path and get_progress(path) == self._loaded_progress:
                return None
            try:
                return self.load(path)
            except CorruptCheckpointError:
                self.log(f"{path.name} is corrupt, so it is skipped")
        if paths:
            raise CorruptCheckpointError(paths[0])
        return None

    def restart_timer(self) -> None:
        self._snapshot_time = time.monotonic()  # of the newest checkpoint's state
        self._durable_time = self._snapshot_time  # of the state of the newest checkpoint that is on disk

    def should_save(self) -> bool:
        """Return True early enough that the write should end within the interval."""
        delay = max(self.interval_seconds - 2 * self._write_seconds, self.interval_seconds / 2)
        return time.monotonic() - self._snapshot_time >= delay

    def save_async(self, path: Path, checkpoint: Checkpoint) -> None:
        """Write `path` in the installed nnU-Net's format, whatever its suffix."""
        self.wait()
        self._snapshot_time = time.monotonic()
        snapshot = copy_to_host(checkpoint, {})
        copy_event = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        self._pending = self._executor.submit(self._write, path, snapshot, copy_event)

    def _write(self, path: Path, checkpoint: Checkpoint, copy_event: torch.Event | None) -> None:
        if copy_event is not None:
            copy_event.synchronize()
        if not all(np.isfinite(weight.float().numpy()).all() for weight in checkpoint["network_weights"].values()):
            raise DivergenceError("the weights are not finite")
        suffix, other_suffix = CHECKPOINT_SUFFIXES
        checkpoints.write_checkpoint(path.with_suffix(suffix), checkpoint)
        path.with_suffix(other_suffix).unlink(missing_ok=True)
        self._durable_time = self._snapshot_time
        self._write_seconds = time.monotonic() - self._snapshot_time

    def wait_if_overdue(self) -> None:
        """Raise the error of a write that has failed, and wait for one that is late."""
        if self._pending and (self._pending.done() or time.monotonic() - self._durable_time >= self.interval_seconds):
            self.wait()

    def wait(self) -> None:
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()
