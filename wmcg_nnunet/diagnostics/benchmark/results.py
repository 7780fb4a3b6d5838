"""Writes the benchmark's measurements as Markdown tables and a plot."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from wmcg_nnunet.diagnostics.benchmark.records import PACKAGE, Measurement
from wmcg_nnunet.tables import Table

Case = dict[str, Measurement]  # by candidate
Part = dict[str, Case]  # by the case's name and unit
MAX_COLUMN_COUNT = 5


def _group_measurements(measurements: list[Measurement]) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for measurement in measurements:
        part = parts.setdefault(measurement["part"], {})
        case = part.setdefault(f"{measurement['case']} ({measurement['unit']})", {})
        case[measurement["candidate"]] = measurement
    return parts


def _compute_ratio(case: Case, candidate: str) -> float | None:
    if candidate == PACKAGE or not {candidate, PACKAGE} <= case.keys():
        return None
    value = case[candidate]["value"]
    reference = case[PACKAGE]["value"]
    return value / reference if value and reference else None


def _format_cell(case: Case, candidate: str) -> str:
    if candidate not in case:
        return ""
    measurement = case[candidate]
    value = measurement["value"]
    if value is None:
        return measurement["failure"]
    digits = 2 if value < 10 or measurement["unit"] == "%" else 1 if value < 100 else 0
    cell = f"{value:,.{digits}f}"
    if repeats := measurement.get("repeats"):
        cell += f" [{min(repeats):,.{digits}f}–{max(repeats):,.{digits}f}]"
    if ratio := _compute_ratio(case, candidate):
        cell += f" ({ratio:.2f}×)"
    return cell


def _list_candidates(part: Part) -> list[str]:
    return list(dict.fromkeys(candidate for case in part.values() for candidate in case))


def build_tables(measurements: list[Measurement]) -> list[Table]:
    """Return one table per part, with candidates as columns unless there are too many."""
    tables = []
    for title, part in _group_measurements(measurements).items():
        candidates = _list_candidates(part)
        grid = [["", *candidates]]
        grid += [[name, *(_format_cell(case, candidate) for candidate in candidates)] for name, case in part.items()]
        if len(grid[0]) > max(len(grid), MAX_COLUMN_COUNT):
            grid = [list(column) for column in zip(*grid, strict=True)]
        tables.append(Table(title, grid[0], grid[1:]))
    return tables


def format_markdown(machine: Mapping[str, str], measurements: list[Measurement]) -> str:
    description = ", ".join(f"{key} {value}" for key, value in machine.items())
    tables = "".join(f"\n### {table.title}\n\n{table.to_markdown()}" for table in build_tables(measurements))
    return f"{description}\n\nEach cell is: median [range of the repeats] (multiple of {PACKAGE}).\n{tables}"


def _save_plot(machine: Mapping[str, str], measurements: list[Measurement], path: Path) -> None:
    parts = {
        title: part for title, part in _group_measurements(measurements).items() if len(_list_candidates(part)) > 1
    }
    if not parts:
        return
    heights = [len(part) + 2 for part in parts.values()]
    figure = Figure(figsize=(11, 1 + 0.32 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(parts), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, part) in zip(panels, parts.items(), strict=True):
        for candidate in _list_candidates(part):
            points = [(ratio, y) for y, case in enumerate(part.values()) if (ratio := _compute_ratio(case, candidate))]
            if points:
                axes.plot(*zip(*points, strict=True), "o", label=candidate)
        axes.axvline(1, color="black", label=PACKAGE)
        axes.set(title=title, xscale="log", ylim=(len(part) - 0.5, -0.5))
        axes.set_yticks(range(len(part)), list(part))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.grid(alpha=0.3, which="both")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.suptitle(f"Time or memory as a multiple of {PACKAGE}: {machine['device']}")
    figure.savefig(path, dpi=80)


def write_results(machine: Mapping[str, str], measurements: list[Measurement], directory: Path) -> None:
    (directory / "benchmark.md").write_text(format_markdown(machine, measurements), encoding="utf-8")
    _save_plot(machine, measurements, directory / "benchmark.png")
