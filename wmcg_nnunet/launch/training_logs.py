"""Parses the lines that nnU-Net's trainer, and so every trainer, writes to a fold's training logs."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

# The final newline excludes a line that is still being written.
EPOCH_PATTERN = re.compile(r": Epoch (\d+) *\n")
EPOCH_TIME_PATTERN = re.compile(r": Epoch time: ([\d.]+) s *\n")
PSEUDO_DICE_PATTERN = re.compile(r": Pseudo dice \[(.*)\] *\n")
DIVERGENCE_TEXT = ": Training diverged in epoch"


@dataclass
class TrainingLog:
    finished_epoch_count: int = 0
    pseudo_dice: float | None = None  # of the last finished epoch, averaged over the labels
    epoch_seconds: list[float] = field(default_factory=list)  # since training was last started
    has_diverged: bool = False
    modification_time: float = 0


def _parse_mean_dice(text: str) -> float | None:
    """Average a list such as "np.float32(0.5), np.float32(nan)". A label that no patch contained is NaN."""
    values = map(float, re.sub(r"np\.\w+\(|\)", "", text).replace(",", " ").split())
    finite_values = list(filter(math.isfinite, values))
    return fmean(finite_values) if finite_values else None


def read_training_log(fold_directory: Path) -> TrainingLog:
    """Summarize a fold's logs. Each start of training or validation writes a new one, which can have no epoch."""
    paths = sorted(fold_directory.glob("training_log_*.txt"), key=lambda path: path.stat().st_mtime_ns)
    log = TrainingLog()
    for path in paths:
        text = path.read_text("utf-8", errors="replace")
        log.modification_time = path.stat().st_mtime
        if scores := PSEUDO_DICE_PATTERN.findall(text):
            log.pseudo_dice = _parse_mean_dice(scores[-1])
        if epochs := list(EPOCH_PATTERN.finditer(text)):
            is_finished = EPOCH_TIME_PATTERN.search(text, epochs[-1].end()) is not None
            log.finished_epoch_count = int(epochs[-1][1]) + is_finished
            log.epoch_seconds = list(map(float, EPOCH_TIME_PATTERN.findall(text)))
            log.has_diverged = DIVERGENCE_TEXT in text
    return log
