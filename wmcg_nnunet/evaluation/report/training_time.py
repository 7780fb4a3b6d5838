"""Sums the training time of a model or an ensemble over its scored folds."""

from wmcg_nnunet.evaluation.models import get_trained_configuration
from wmcg_nnunet.evaluation.report.entries import ReportSource
from wmcg_nnunet.evaluation.report.schema import TrainingTime
from wmcg_nnunet.results.checkpoints import get_record
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.training_time import TrainingRun, list_training_runs


def _read_device_name(fold: Fold) -> str | None:
    """Return the device on which the fold's training last started."""
    attributes = fold.read_trainer_attributes()
    name = attributes.get("gpu_name") or attributes.get("device", "").upper()
    if name and attributes.get("is_ddp") == "True":
        return f"{name} ({attributes.get('world_size', 'several')} ranks)"
    return name or None


def read_training_time(entry: ReportSource) -> TrainingTime | None:
    """Return None for a directory of masks, or if the checkpoint of a scored fold has no timestamps."""
    folds = [fold for member in entry.members or [entry] for fold in member.list_scored_folds()]
    own_runs: set[TrainingRun] = set()
    source_runs: set[TrainingRun] = set()
    excluded = set()
    for fold in folds:
        metadata = fold.read_latest_metadata()
        if not metadata or not (runs := list_training_runs(metadata)):
            return None
        own_runs.add(runs[0])
        source_runs.update(runs[1:])
        if len(runs) == 1:
            excluded.add(get_record(metadata).get("started_from"))
        excluded.add(get_trained_configuration(metadata).previous_stage_name)
    if not folds:
        return None
    return TrainingTime(
        seconds=sum(run.seconds for run in own_runs | source_runs),
        source_seconds=sum(run.seconds for run in source_runs - own_runs),
        fold_count=len(folds),
        devices=sorted(set(filter(None, map(_read_device_name, folds)))),
        excluded=sorted(filter(None, excluded)),
    )
