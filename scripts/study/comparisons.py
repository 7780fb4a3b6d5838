"""The parts of the study that compare a few arms: patch growth, Dice against time, and partly labeled cases."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import partial_labels
import time_design
from design import TEST_SEEDS, VALIDATION_SEEDS, Arm
from matplotlib.figure import Figure
from schema import Result
from stages import Study
from tables import build_learning_rate_table, format_by_seed, format_difference, format_mean, write_tables
from timing import measure_training_seconds

from wmcg_nnunet.tables import Table


def _measure_with_times(study: Study, arms: Sequence[Arm], seeds: Sequence[int]) -> list[Result]:
    results = study.measure_arms(arms, seeds)
    for result, seconds in zip(results, measure_training_seconds(arms), strict=True):
        result["seconds"] = seconds
    return results


def _build_table(title: str, results: Sequence[Result]) -> Table:
    """Compare each result with the first."""
    columns = {
        "Model": [result["title"] for result in results],
        "Steps": [str(result["steps"]) for result in results],
        "Time (s)": [f"{result['seconds']:.0f}" for result in results if "seconds" in result],
        "Dice": list(map(format_mean, results)),
        "By seed": [format_by_seed(result["dice"], ".2f") for result in results],
        "Minus the first row": [format_difference(result, results[0]) for result in results],
    }
    columns = {name: cells for name, cells in columns.items() if cells}
    return Table(title, list(columns), list(zip(*columns.values(), strict=True)))


def _plot_curves(results: Sequence[Result], path: Path) -> None:
    curves = defaultdict(list)
    for result in sorted(results, key=lambda result: result["steps"]):
        curves[result["title"]].append(result)
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    time_axes, step_axes = figure.subplots(1, 2, sharey=True)
    for title, curve in curves.items():
        means = [result["dice"].mean() for result in curve]
        time_axes.plot([result["seconds"] for result in curve], means, "o-", label=title)
        step_axes.plot([result["steps"] for result in curve], means, "o-")
    time_axes.set(xlabel="Training time on one CPU core (s)", ylabel="Dice on the report cases, mean of three seeds")
    step_axes.set(xlabel="Training steps")
    for axes in (time_axes, step_axes):
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(curves), frameon=False)
    figure.savefig(path, dpi=90)


def compare_growth(study: Study) -> None:
    results = _measure_with_times(study, time_design.GROWTH_ARMS, TEST_SEEDS)
    write_tables([_build_table("Report cases: patch growth", results)], study.output_directory / "growth.md")


def compare_times(study: Study) -> None:
    searches = [study.tune_learning_rate(arm) for arm in (time_design.UNET, time_design.GROWING_UNET)]
    unet, growing_unet = (arm for arm, _ in searches)
    arms = [
        unet,
        unet.create_variant(steps=time_design.SHORT_STEPS),
        growing_unet.create_variant(steps=time_design.GROWING_UNET_LONG_STEPS),
        growing_unet,
        time_design.MEDNEXT,
        time_design.MEDNEXT.create_variant(steps=time_design.SHORT_STEPS),
    ]
    results = _measure_with_times(study, arms, TEST_SEEDS)
    trials = _measure_with_times(study, [time_design.MEDNEXT, *time_design.TRIALS], VALIDATION_SEEDS)
    tables = [
        _build_table("Report cases: Dice against time", results),
        _build_table("Choice cases: one change at a time", trials),
        build_learning_rate_table("Choice cases: rates", [result for _, tried in searches for result in tried]),
    ]
    write_tables(tables, study.output_directory / "time.md")
    _plot_curves(results, study.output_directory / "time.png")


def compare_partial_labels(study: Study) -> None:
    for arm in partial_labels.ARMS:
        partial_labels.prepare_partial_dataset(arm.dataset_name)
    results = study.measure_arms(partial_labels.ARMS, TEST_SEEDS)
    write_tables([_build_table("Report cases: partial labels", results)], study.output_directory / "partial.md")
