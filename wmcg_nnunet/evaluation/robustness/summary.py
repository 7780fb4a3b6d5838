"""Computes means and paired intervals of the measured rows, and writes them as a table, JSON, CSV and a plot."""

from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from wmcg_nnunet.evaluation.outputs import ResultWriter
from wmcg_nnunet.evaluation.robustness.schema import CaseRow, RobustnessReport, SummaryRow
from wmcg_nnunet.evaluation.robustness.transforms import CONE, IDENTITY, RIGHT_ANGLES, SCALE, SHEAR
from wmcg_nnunet.evaluation.statistics import (
    compute_mean_with_interval,
    fill_true_negatives,
    format_interval,
    subtract_rounded,
)
from wmcg_nnunet.tables import Table, print_tables

ScoreKey = Literal["dice", "dice_interpolated", "agreement", "rmse"]
EstimateKey = Literal["dice", "change", "interpolation", "agreement", "rmse", "minus_first"]

COLUMN_TITLES: dict[EstimateKey, str] = {
    "dice": "Dice",
    "change": "Change from upright",
    "interpolation": "Interpolation alone",
    "agreement": "Agreement",
    "rmse": "RMSE",
    "minus_first": "Dice minus the first model's",
}
FILE_NAMES = ("robustness.json", "robustness.csv", "robustness.png")
DICE_KEYS: tuple[ScoreKey, ...] = ("dice", "dice_interpolated")
DIFFERENCE_KEYS = ("change", "interpolation", "minus_first")
ROTATION_FAMILIES = (CONE, RIGHT_ANGLES)
AXIS_TITLES = {
    CONE: "Tilt of the z axis (degrees)",
    RIGHT_ANGLES: "Angle of the cube's rotation (degrees)",
    SCALE: "Scale",
    SHEAR: "Shear (degrees)",
}


class _Group(NamedTuple):
    """The transforms that one summary row averages."""

    family: str
    amount: float | None  # None selects the entire family


def _get_group(row: CaseRow) -> _Group:
    return _Group(row["family"], row["amount"])


def _list_groups(rows: list[CaseRow]) -> list[_Group]:
    """Return the groups in the order of `rows`. Each family of rotations starts with a group of all its members."""
    groups = []
    for row in rows:
        if row["family"] in ROTATION_FAMILIES:
            groups.append(_Group(row["family"], None))
        groups.append(_get_group(row))
    return list(dict.fromkeys(groups))


def _stack_scores(rows: list[CaseRow], key: ScoreKey) -> np.ndarray:
    """Return (transforms, cases, labels), with the cases sorted by name."""
    scores: dict[str, list[np.ndarray]] = {}
    for row in rows:
        scores.setdefault(row["case"], []).append(np.array(row[key], float, ndmin=1))
    return np.stack([scores[case] for case in sorted(scores)], 1)


def _summarize_group(
    scores: dict[ScoreKey, np.ndarray], baseline_dice: np.ndarray | None, transform_groups: list[_Group], group: _Group
) -> SummaryRow:
    """Average the transforms of `group` within each case, so that the intervals resample cases.

    The arrays have the shape (transforms, cases, labels), and `transform_groups` describes their first axis.
    """
    is_selected = [family == group.family and group.amount in (None, amount) for family, amount in transform_groups]
    is_identity = [family == IDENTITY for family, _ in transform_groups]
    means = {key: table[is_selected].mean(0) for key, table in scores.items()}
    identity_dice = scores["dice"][is_identity].mean(0)
    row = SummaryRow(
        family=group.family,
        amount=group.amount,
        poses=sum(is_selected),
        dice=compute_mean_with_interval(means["dice"]),
        agreement=compute_mean_with_interval(means["agreement"]),
        rmse=compute_mean_with_interval(means["rmse"]),
        change=compute_mean_with_interval(means["dice"] - identity_dice),
        interpolation=compute_mean_with_interval(means["dice_interpolated"] - identity_dice),
    )
    if baseline_dice is not None:
        row["minus_first"] = compute_mean_with_interval(means["dice"] - baseline_dice[is_selected].mean(0))
    return row


def summarize_scores(
    label_names: list[str], rows_by_model: dict[str, list[CaseRow]], leaked_cases: dict[str, list[str]]
) -> RobustnessReport:
    """Return the content of robustness.json. The first model is the baseline."""
    baseline_rows = next(iter(rows_by_model.values()))
    groups = _list_groups(baseline_rows)
    sorted_rows = [sorted(rows, key=_get_group) for rows in rows_by_model.values()]
    transform_groups = [_get_group(row) for row in sorted_rows[0] if row["case"] == baseline_rows[0]["case"]]
    # The shape is (models, DICE_KEYS, transforms, cases, labels), so that every Dice averages the same cases.
    dice = fill_true_negatives(np.array([[_stack_scores(rows, key) for key in DICE_KEYS] for rows in sorted_rows]))
    summary = {}
    for index, (model, rows) in enumerate(zip(rows_by_model, sorted_rows, strict=True)):
        scores = dict(zip(DICE_KEYS, dice[index], strict=True))
        scores["agreement"] = fill_true_negatives(_stack_scores(rows, "agreement"))
        scores["rmse"] = _stack_scores(rows, "rmse")
        baseline_dice = dice[0, 0] if index else None
        summary[model] = [_summarize_group(scores, baseline_dice, transform_groups, group) for group in groups]
    case_counts = dict(zip(label_names, np.isfinite(dice[0, 0, 0]).sum(0).tolist(), strict=True))
    return RobustnessReport(
        organs=label_names, case_counts=case_counts, trained_on=leaked_cases, summary=summary, cases=rows_by_model
    )


def _format_group(row: SummaryRow) -> str:
    if row["family"] == IDENTITY:
        return IDENTITY
    if row["amount"] is None:
        return f"{row['family']}, all {row['poses']}"
    unit = "" if row["family"] == SCALE else "°"
    return f"{row['family']} {row['amount']:g}{unit}"


def _format_caption(report: RobustnessReport, model: str) -> str:
    leaked = report["trained_on"].get(model)
    return f"{model} (trained on {len(leaked)} of these cases, so its Dice is optimistic)" if leaked else model


def _format_cell(key: EstimateKey, row: SummaryRow, identity_row: SummaryRow, baseline_row: SummaryRow) -> str:
    estimate = row[key].copy()
    if subtrahend_row := {"change": identity_row, "minus_first": baseline_row}.get(key):
        minuend = row["dice"]["mean"]
        subtrahend = subtrahend_row["dice"]["mean"]
        if minuend is not None and subtrahend is not None:
            estimate["mean"] = subtract_rounded(minuend, subtrahend, 3)
    is_difference = key in DIFFERENCE_KEYS
    return format_interval(estimate, "+.3f" if is_difference else ".3f", with_interval=is_difference)


def print_summary(report: RobustnessReport) -> None:
    """Print one table per model."""
    baseline_rows = next(iter(report["summary"].values()))
    case_counts = ", ".join(f"{name} {count}" for name, count in report["case_counts"].items())
    for model, rows in report["summary"].items():
        identity_row = rows[0]
        keys = [key for key in COLUMN_TITLES if key in identity_row]
        cells = [
            [_format_group(row), *(_format_cell(key, row, identity_row, baseline_row) for key in keys)]
            for row, baseline_row in zip(rows, baseline_rows, strict=True)
            if row["amount"] != 0 or row["family"] not in ROTATION_FAMILIES
        ]
        title = f"{identity_row['rmse']['cases']} cases. Cases per label in every Dice and difference: {case_counts}."
        header = ["Transform", *(COLUMN_TITLES[key] for key in keys)]
        print_tables(_format_caption(report, model), [Table(title, header, cells)])
    print(
        "Brackets contain 95% intervals over cases. Agreement and RMSE compare with the model's prediction for the "
        "untransformed scan."
    )


def _plot_summary(summary: dict[str, list[SummaryRow]], path: Path) -> None:
    measured_families = {row["family"] for row in next(iter(summary.values()))}
    families = [family for family in AXIS_TITLES if family in measured_families]
    figure = Figure(figsize=(max(7, 4.2 * len(families)), 4.2 + 0.22 * len(summary)), layout="constrained")
    panels = figure.subplots(1, len(families), sharey=True, squeeze=False)[0]
    handles = {}
    for axes, family in zip(panels, families, strict=True):
        for index, (model, rows) in enumerate(summary.items()):
            identity_row = rows[0]
            rows_by_amount = {1.0 if family == SCALE else 0.0: identity_row}
            rows_by_amount |= {row["amount"]: row for row in rows if row["family"] == family and row["amount"]}
            amounts = sorted(rows_by_amount)
            estimates = [rows_by_amount[amount]["dice"] for amount in amounts]
            mean, low, high = np.array([(dice["mean"], dice["low"], dice["high"]) for dice in estimates], float).T
            control_change = np.array([rows_by_amount[amount]["interpolation"]["mean"] for amount in amounts], float)
            color = f"C{index}"
            handles[model] = axes.plot(amounts, mean, "o-", color=color)[0]
            axes.fill_between(amounts, low, high, color=color, alpha=0.12, linewidth=0)
            axes.plot(amounts, control_change + (identity_row["dice"]["mean"] or 0), ":", color=color)
        axes.set(xlabel=AXIS_TITLES[family], xticks=amounts)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Dice")
    figure.suptitle("Solid: transformed, with its 95% interval. Dotted: interpolation alone.", fontsize=10)
    legend = figure.legend(handles.values(), [" "] * len(handles), loc="outside lower left", frameon=False)
    # The texts are set afterwards, because Matplotlib omits legend entries that start with an underscore.
    for legend_text, model in zip(legend.get_texts(), handles, strict=True):
        legend_text.set(text=model, parse_math=False)
    figure.savefig(path, dpi=100)


def write_report(report: RobustnessReport, writer: ResultWriter) -> None:
    """Write the files of FILE_NAMES."""
    writer.write_json("robustness.json", report)
    leak_counts = {model: len(report["trained_on"].get(model, ())) for model in report["summary"]}
    csv_rows = [
        {"model": model, "pose": _format_group(row), "metric": key, **row[key], "trained_on": leak_counts[model]}
        for model, rows in report["summary"].items()
        for row in rows
        for key in COLUMN_TITLES
        if key in row
    ]
    writer.write_csv("robustness.csv", csv_rows)
    rows_by_caption = {_format_caption(report, model): rows for model, rows in report["summary"].items()}
    writer.write_file("robustness.png", partial(_plot_summary, rows_by_caption))
