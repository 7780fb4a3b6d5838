"""Writes the study's results as tables, JSON and a plot."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from design import BASELINE, FAST, LONG_BASELINE, STEPS
from matplotlib.figure import Figure
from schema import Result

from wmcg_nnunet.evaluation.statistics import compute_mean_with_interval, format_interval
from wmcg_nnunet.files import write_json, write_text
from wmcg_nnunet.tables import Table


def format_mean(result: Result) -> str:
    return f"{result['dice'].mean():.2f}"


def format_by_seed(dice: np.ndarray, format_spec: str) -> str:
    return ", ".join(f"{value:{format_spec}}" for value in dice.mean((1, 2)))


def format_difference(result: Result, baseline: Result) -> str:
    """Format the paired difference, averaged over the seeds, with its interval over the cases."""
    if result is baseline:
        return ""
    differences = (result["dice"] - baseline["dice"]).mean(0)
    return format_interval(compute_mean_with_interval(differences), "+.2f")


def _find_result(results: list[Result], title: str, steps: int = STEPS) -> Result:
    return next(result for result in results if (result["title"], result["steps"]) == (title, steps))


def _build_main_table(results: list[Result]) -> Table:
    baseline = _find_result(results, BASELINE.title)
    long_baseline = _find_result(results, LONG_BASELINE.title, LONG_BASELINE.steps)
    header = ["", "Steps", "Rate", "Dice", "By seed", f"Minus {BASELINE.title}", "Minus it at 4× the steps"]
    lines = [
        [
            result["title"],
            str(result["steps"]),
            f"{result['rate']:g}",
            format_mean(result),
            format_by_seed(result["dice"], ".1f"),
            format_difference(result, baseline),
            format_difference(result, long_baseline),
        ]
        for result in results
    ]
    return Table("Report cases, upright", header, lines)


def _build_tilt_table(title: str, untransformed_results: list[Result], tilted_results: list[Result]) -> Table:
    lines = []
    for tilted in tilted_results:
        untransformed = _find_result(untransformed_results, tilted["title"])
        dice_loss = format_difference(untransformed, tilted)
        lines.append([tilted["title"], format_mean(untransformed), format_mean(tilted), dice_loss])
    return Table(title, ["", "Upright", "Tilted by 45°", "Dice lost"], lines)


def _build_trial_table(results: list[Result]) -> Table:
    lines = [
        [result["title"], format_mean(result), format_by_seed(result["dice"] - results[0]["dice"], "+.2f")]
        for result in results
    ]
    return Table("Choice cases: one change at a time", ["", "Dice", "Change, by seed"], lines)


def build_learning_rate_table(title: str, results: list[Result]) -> Table:
    cells_by_arm = defaultdict(list)
    for result in results:
        cells_by_arm[result["title"], result["steps"]].append(f"{result['rate']:g}: {format_mean(result)}")
    lines = [[arm_title, str(steps), ", ".join(cells)] for (arm_title, steps), cells in cells_by_arm.items()]
    return Table(title, ["", "Steps", "Rate: Dice"], lines)


def _build_prediction_table(results: list[Result]) -> Table:
    lines = [[result["title"], format_mean(result), format_difference(result, results[0])] for result in results]
    return Table("Report cases: prediction", ["", "Dice", "Change"], lines)


def _plot_dice_by_steps(results: list[Result], path: Path) -> None:
    results_by_title = defaultdict(list)
    for result in sorted(results, key=lambda result: result["steps"]):
        results_by_title[result["title"]].append(result)
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    for title in dict.fromkeys(result["title"] for result in results):
        steps = [result["steps"] for result in results_by_title[title]]
        means = [result["dice"].mean() for result in results_by_title[title]]
        is_curve = title in (FAST.title, BASELINE.title)
        label = title if is_curve else f"{title} ({means[0]:.1f})"
        axes.plot(steps, means, "o-" if is_curve else "x", label=label, linewidth=2, markersize=7, markeredgewidth=2)
    # An arm far below the baseline would compress the axis, so only the legend shows its score.
    lowest_mean = results_by_title[BASELINE.title][0]["dice"].mean()
    highest_mean = max(result["dice"].mean() for result in results)
    axes.set_ylim(lowest_mean - 0.5, highest_mean + 0.5)
    axes.set(xscale="log", xlabel="Training steps", ylabel="Dice on the report cases, mean of three seeds")
    ticks = sorted({result["steps"] for result in results})
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=90)


def write_tables(tables: list[Table], path: Path) -> None:
    write_text(path, "\n".join(f"### {table.title}\n\n{table.to_markdown()}" for table in tables))
    print(f"Wrote {path}")


def write_results(results: dict[str, list[Result]], output_directory: Path) -> None:
    """Write tables.md, study.json and steps.png from the results of each stage."""
    tables = [
        _build_main_table(results["upright"]),
        _build_tilt_table("Report cases, tilted", results["upright"], results["tilted"]),
        _build_trial_table(results["trials"]),
        _build_tilt_table("Choice cases: the range of rotations", results["ranges"], results["ranges_tilted"]),
        build_learning_rate_table("Choice cases: rates", results["rates"]),
        build_learning_rate_table("Choice cases: other sizes and lengths", results["carry_over"]),
        _build_prediction_table(results["prediction"]),
    ]
    write_tables(tables, output_directory / "tables.md")
    content = {
        stage: [{**result, "dice": result["dice"].round(3).tolist()} for result in stage_results]
        for stage, stage_results in results.items()
    }
    write_json(output_directory / "study.json", content)
    _plot_dice_by_steps(results["upright"], output_directory / "steps.png")
