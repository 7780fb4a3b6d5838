"""Formats the ranking of a report's models and ensembles."""

from wmcg_nnunet.evaluation.metrics import METRICS
from wmcg_nnunet.evaluation.report.schema import RankingRow, Report, TrainingTime
from wmcg_nnunet.evaluation.report.text import list_ensembles
from wmcg_nnunet.evaluation.statistics import Estimate, format_interval, subtract_rounded
from wmcg_nnunet.tables import Table

SELECTION_WARNING = (
    "Choosing the best row on the same cases that score it makes its Dice optimistic, so confirm it on a test set."
)


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:.1f} h"


def _format_training_time(time: TrainingTime | None) -> str:
    if time is None:
        return "–"
    text = format_duration(time["seconds"])
    if time["source_seconds"]:
        text += f", including {format_duration(time['source_seconds'])} of its source"
    if time["excluded"]:
        text += f", excluding {' and '.join(time['excluded'])}"
    return text


def _format_number(value: float | None, format_spec: str) -> str:
    return "–" if value is None else format(value, format_spec)


def _format_gain(row: RankingRow) -> str:
    if row["gain"] is None or row["dice"] is None:
        return "–"
    # Like every printed difference, it is that of the printed means.
    gain = subtract_rounded(row["dice"], row["dice"] - row["gain"], 3)
    return format_interval(Estimate(mean=gain, low=row["gain_low"], high=row["gain_high"], cases=row["cases"]), "+.3f")


def _build_cells(report: Report, row: RankingRow) -> dict[str, str]:
    dice = Estimate(mean=row["dice"], low=row["dice_low"], high=row["dice_high"], cases=row["cases"])
    return {
        "Model": row["model"],
        METRICS["dice"]: format_interval(dice, ".3f"),
        **({"Dice gain": _format_gain(row)} if list_ensembles(report) else {}),
        METRICS["hd95"]: _format_number(row["hd95"], ".1f"),
        METRICS["surface_dice"]: _format_number(row["surface_dice"], ".3f"),
        "Training time": _format_training_time(report["models"][row["model"]]["training_time"]),
        "Folds": _format_number(row["trained_folds"], "d"),
        "Device": row["devices"] or "–",
    }


def build_ranking_table(report: Report) -> Table | None:
    """Return None if no source is a model."""
    lines = [_build_cells(report, row) for row in report["ranking"]]
    if not lines:
        return None
    title = (
        f"Ranking by mean Dice on {len(report['shared_cases'])} shared cases, with 95% intervals. The training time is "
        "summed over the folds."
    )
    if list_ensembles(report):
        title += " An ensemble's gain is the paired difference from its better model."
    if len(lines) > 1:
        title += f" {SELECTION_WARNING}"
    return Table(title, list(lines[0]), [list(cells.values()) for cells in lines])


def list_predict_commands(report: Report) -> dict[str, str]:
    """Return the commands of the best single model and of every ensemble, by name, in the order of the ranking."""
    commands = {row["model"]: row["predict_command"] for row in report["ranking"] if row["predict_command"]}
    ensembles = list_ensembles(report)
    best_model = next((name for name in commands if name not in ensembles), None)
    return {name: command for name, command in commands.items() if name == best_model or name in ensembles}
