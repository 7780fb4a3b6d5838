"""Reads from a checkpoint how long its weights were trained."""

from typing import NamedTuple

from wmcg_nnunet.results.checkpoints import Checkpoint, get_record

SOURCE_RUNS_KEY = "source_runs"  # in a retrained model's record: `list_training_runs` of its source


class TrainingRun(NamedTuple):
    """The training of one fold, over all of its resumptions."""

    start_timestamp: float  # identifies the run, so that a source that several models share is counted once
    seconds: float


def list_training_runs(checkpoint: Checkpoint) -> list[TrainingRun]:
    """Return the fold's own run, followed by those of its recorded sources. Without timestamps, return no run."""
    history = checkpoint.get("logging", {})
    epochs = list(zip(history.get("epoch_start_timestamps", ()), history.get("epoch_end_timestamps", ()), strict=False))
    if not epochs:
        return []
    # The sum over epochs excludes the downtime before a resumption.
    own_run = TrainingRun(float(epochs[0][0]), float(sum(end - start for start, end in epochs)))
    return [own_run, *map(TrainingRun._make, get_record(checkpoint).get(SOURCE_RUNS_KEY, ()))]
