"""Ranks models and ensembles by Dice, with each one's training time and the command that predicts with it."""

import shlex

from wmcg_nnunet.evaluation.metrics import METRICS
from wmcg_nnunet.evaluation.models import get_trained_configuration, is_supported_by_predictor
from wmcg_nnunet.evaluation.report.entries import ReportSource
from wmcg_nnunet.evaluation.report.schema import ComparisonRow, RankingRow, TrainingTime
from wmcg_nnunet.evaluation.statistics import Estimate


def format_predict_command(entry: ReportSource, postprocess: bool) -> str | None:
    """Return None for a source that `wmcg predict` cannot run. SCANS stands for the user's scans."""
    directories = []
    for member in entry.members or [entry]:
        if member.model is None:
            return None
        metadata = member.list_scored_folds()[0].read_latest_metadata()
        if metadata is None or not is_supported_by_predictor(get_trained_configuration(metadata)):
            return None
        directories.append(str((member.model.selected_fold or member.model).directory))
    options = [] if postprocess else ["--no-postprocess"]
    return shlex.join(["wmcg", "predict", *directories, "SCANS", *options])


def build_ranking_row(
    mean_rows: list[ComparisonRow], gain: Estimate | None, time: TrainingTime | None, command: str | None
) -> RankingRow:
    """`mean_rows` has one source's mean of labels for each metric. Only an ensemble has a `gain`."""
    dice, hd95, surface_dice = (next(row for row in mean_rows if row["metric"] == metric) for metric in METRICS)
    return RankingRow(
        model=dice["model"],
        cases=dice["cases"],
        dice=dice["mean"],
        dice_low=dice["low"],
        dice_high=dice["high"],
        hd95=hd95["mean"],
        surface_dice=surface_dice["mean"],
        gain=gain["mean"] if gain else None,
        gain_low=gain["low"] if gain else None,
        gain_high=gain["high"] if gain else None,
        training_seconds=time["seconds"] if time else None,
        trained_folds=time["fold_count"] if time else None,
        devices=", ".join(time["devices"]) if time else "",
        time_excludes=", ".join(time["excluded"]) if time else "",
        predict_command=command,
    )
