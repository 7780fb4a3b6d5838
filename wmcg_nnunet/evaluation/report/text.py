"""Formats a report as tables and notes, for the terminal, the HTML page and a paper."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from math import isclose

from wmcg_nnunet.evaluation.metrics import METRICS
from wmcg_nnunet.evaluation.report.schema import ALL_FOLDS, ComparisonRow, DifferenceRow, MetricRow, Report, SummaryRow
from wmcg_nnunet.evaluation.statistics import format_interval, subtract_rounded
from wmcg_nnunet.images.label_lists import MEAN_ROW_NAME
from wmcg_nnunet.tables import Table

SIGNIFICANCE_LEVEL = 0.05
OUTCOME_DESCRIPTIONS = {
    "not drawn": "Not drawn in the reference, so not scored",
    "absent": "Absent and not predicted, so not scored",
    "false positive": "Absent but predicted, so scored Dice 0 and the scan's diagonal as HD95",
    "missed": "Missed, so scored Dice 0 and the scan's diagonal as HD95",
}


def _get_digit_count(row: MetricRow) -> int:
    return 1 if row["metric"] == "hd95" else 3


def _get_format_spec(row: MetricRow) -> str:
    return f".{_get_digit_count(row)}f"


def _format_significance(p_value: float | None, for_paper: bool) -> str:
    if p_value is None:
        return ""
    if for_paper:
        return ", p < 0.001" if p_value < 0.001 else f", p = {p_value:.3f}"
    return "*" if p_value < SIGNIFICANCE_LEVEL else ""


def _get_baseline_mean(row: ComparisonRow, baseline_row: ComparisonRow) -> float | None:
    """Return the baseline's mean on the cases of `row`, which has more if only its ensemble predicts a label."""
    if row["mean"] is None or row["difference"] is None:
        return None
    mean = row["mean"] - row["difference"]
    has_same_cases = baseline_row["mean"] is not None and isclose(mean, baseline_row["mean"], abs_tol=1e-9)
    return baseline_row["mean"] if has_same_cases else mean


def _format_comparison(row: ComparisonRow, baseline_row: ComparisonRow, for_paper: bool) -> str:
    if row["mean"] is None:
        return "–"
    format_spec = _get_format_spec(row)
    text = f"{row['mean']:{format_spec}}"
    if for_paper and row["sd"] is not None:
        text += f" ± {row['sd']:{format_spec}}"
    baseline_mean = _get_baseline_mean(row, baseline_row)
    if baseline_mean is None:
        return text
    difference = subtract_rounded(row["mean"], baseline_mean, _get_digit_count(row))
    text += f" ({difference:+{format_spec}}{_format_significance(row['p_holm'], for_paper)})"
    return text if row["cases"] == baseline_row["cases"] else f"{text}, n = {row['cases']}"


def list_ensembles(report: Report) -> list[str]:
    return [name for name, model in report["models"].items() if model["members"]]


def build_comparison_table(report: Report, metric: str, for_paper: bool = False, of_ensembles: bool = False) -> Table:
    """Return one column per model and one row per label, since there are usually more labels than models.

    With `of_ensembles`, the columns are the baseline and the ensembles.
    """
    ensembles = list_ensembles(report)
    names = {report["baseline"], *ensembles} if of_ensembles else report["models"].keys() - ensembles
    rows = [row for row in report["comparison"] if row["metric"] == metric and row["model"] in names]
    models = list(dict.fromkeys(row["model"] for row in rows))
    counts = {row["organ"]: row["cases"] for row in rows if row["model"] == report["baseline"]}
    lines = []
    for label_name in [MEAN_ROW_NAME, *report["organs"]]:
        label_rows = [row for row in rows if row["organ"] == label_name]
        cells = [_format_comparison(row, label_rows[0], for_paper) for row in label_rows]
        lines.append([label_name, *cells, str(counts[label_name])])
    title = METRICS[metric] + (" of ensembles" if of_ensembles else "")
    title += f"{', mean ± SD,' if for_paper else ''} on {len(report['shared_cases'])} shared cases."
    title += " Every figure in a row averages the same n cases: those in which the label is present or predicted."
    if any(row["cases"] != counts[row["organ"]] for row in rows):
        title += " A cell with its own n adds the cases in which only that ensemble predicts the label."
    if any(row["true_negatives"] for row in rows):
        title += " Where one model predicts an absent label, a model that does not has a perfect score."
    if len(models) > 1:
        test_prefix = "its" if for_paper else f"* for p < {SIGNIFICANCE_LEVEL} in the"
        title += (
            f" In parentheses: the paired difference from the baseline, {report['baseline']}, with {test_prefix} "
            f"Wilcoxon test after Holm's correction{' over the ensembles' if of_ensembles else ''}."
        )
    return Table(title, ["Organ", *models, "n"], lines)


def list_comparison_tables(report: Report, metrics: Iterable[str], for_paper: bool = False) -> list[Table]:
    """Return the models' table for each of `metrics`, followed by those of the ensembles if there are any."""
    groups = [False, True] if list_ensembles(report) else [False]
    return [build_comparison_table(report, metric, for_paper, group) for group, metric in product(groups, metrics)]


def build_budget_table(report: Report) -> Table | None:
    """Return None if no source is a model with a checkpoint."""
    lines = [
        [
            name,
            f"{model['parameters']:,}",
            f"{model['steps']:,}" if model["steps"] else f"{model['epochs']} epochs",
            "×".join(map(str, [model["batch_size"], *model["patch_size"]])),
            ", ".join(map(str, model["mirror_axes"])) or "none",
            model["started_from"] or "–",
        ]
        for name, model in report["models"].items()
        if "epochs" in model
    ]
    header = ["Model", "Parameters", "Steps", "Batch", "Mirrored axes", "Started from"]
    return Table("Training budget of each model", header, lines) if lines else None


def _format_estimate(row: MetricRow) -> str:
    return format_interval(row, _get_format_spec(row))


def _format_difference(row: DifferenceRow) -> str:
    """Show both means, which can cover other cases than the tables of the two models."""
    if row["model_mean"] is None or row["baseline_mean"] is None:
        return "–"
    format_spec = _get_format_spec(row)
    rounded_row = row.copy()
    rounded_row["mean"] = subtract_rounded(row["model_mean"], row["baseline_mean"], _get_digit_count(row))
    difference = format_interval(rounded_row, f"+{format_spec}")
    return f"{row['model_mean']:{format_spec}} − {row['baseline_mean']:{format_spec}} = {difference}"


def _build_metric_table[RowT: MetricRow](
    title: str, rows: Sequence[RowT], group_key: str = "organ", format_cell: Callable[[RowT], str] = _format_estimate
) -> Table:
    """Return one column per metric, and one row per value of `group_key`."""
    lines: dict[str, list[str]] = {}
    for row in rows:
        group_name = str(row.get(group_key))
        line = lines.setdefault(group_name, [group_name, str(row["cases"])])
        line.append(format_cell(row))
    return Table(title, [group_key.capitalize(), "Cases", *METRICS.values()], list(lines.values()))


def _select_summary_rows(report: Report, model: str) -> list[SummaryRow]:
    return [row for row in report["summary"] if row["model"] == model]


def build_fold_tables(report: Report, model: str) -> list[Table]:
    """Return the scores of `model` by label, in one table per fold."""
    rows = _select_summary_rows(report, model)
    folds = sorted({row["fold"] for row in rows} - {ALL_FOLDS})
    return [_build_metric_table(f"Fold {fold}", [row for row in rows if row["fold"] == fold]) for fold in folds]


def build_model_tables(report: Report, model: str) -> list[Table]:
    """Return the scores of `model` by label and by fold, and its differences from the baseline."""
    rows = _select_summary_rows(report, model)
    if not any(row["cases"] for row in rows):
        return []
    pooled_rows = [row for row in rows if row["fold"] == ALL_FOLDS]
    tables = [_build_metric_table("By label, on all of the model's cases", pooled_rows)]
    if fold_rows := [row for row in rows if row["organ"] == MEAN_ROW_NAME and row["fold"] != ALL_FOLDS]:
        tables.append(_build_metric_table("By fold", fold_rows, group_key="fold"))
    if difference_rows := [row for row in report["differences"] if row["model"] == model]:
        title = f"Paired difference from {report['baseline']}"
        tables.append(_build_metric_table(title, difference_rows, format_cell=_format_difference))
    return tables


def list_caveats(report: Report, model: str) -> list[str]:
    """Return the notes that limit how `model` can be compared with the others."""
    description = report["models"][model]
    notes = []
    if missing_folds := report["missing_folds"][model]:
        notes.append(f"Missing folds: {', '.join(map(str, missing_folds))}. The figures cover only the other folds.")
    if description.get("ignores_settings"):
        notes.append(
            "Its upstream nnU-Net trainer ignored the wmcg settings in its plans. nnUNetTrainerUNet applies them."
        )
    return notes + description["notes"]


def describe_outcomes(report: Report, model: str) -> list[str]:
    """Return notes that count the undrawn, absent, false positive and missed labels of `model`."""
    rows = [row for row in report["cases"] if row["model"] == model]
    notes = []
    for outcome, description in OUTCOME_DESCRIPTIONS.items():
        if counts := Counter(row["organ"] for row in rows if row["outcome"] == outcome):
            notes.append(f"{description}: {', '.join(f'{name} ({count})' for name, count in counts.items())}.")
    return notes
