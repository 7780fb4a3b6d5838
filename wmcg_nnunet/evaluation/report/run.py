"""Scores models and directories of masks, and writes the report in every format."""

from collections.abc import Sequence
from math import isfinite
from pathlib import Path
from typing import Final

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.masks import LabelMapping
from wmcg_nnunet.evaluation.metrics import METRICS
from wmcg_nnunet.evaluation.outputs import ResultWriter
from wmcg_nnunet.evaluation.report import text
from wmcg_nnunet.evaluation.report.ensembles import EnsembleBuilder
from wmcg_nnunet.evaluation.report.entries import find_entries
from wmcg_nnunet.evaluation.report.labeling import resolve_labelings
from wmcg_nnunet.evaluation.report.loading import choose_worker_count
from wmcg_nnunet.evaluation.report.page import render_page
from wmcg_nnunet.evaluation.report.ranking_text import build_ranking_table, list_predict_commands
from wmcg_nnunet.evaluation.report.schema import Report
from wmcg_nnunet.evaluation.report.scoring import score_entry
from wmcg_nnunet.evaluation.report.summary import summarize_scores
from wmcg_nnunet.images.label_lists import LabelList
from wmcg_nnunet.ops.gpu import choose_device
from wmcg_nnunet.tables import escape_markdown, print_tables

CSV_TABLES: Final = ("comparison", "ranking", "summary", "differences", "cases")
FILE_NAMES = ("report.json", "report.html", "table.md", "table.tex", *(f"{name}.csv" for name in CSV_TABLES))


def write_report(
    sources: Sequence[str | Path],
    output: Path,
    labels: Path | None = None,
    tolerance: float = 1.0,
    names: Sequence[str] = (),
    selection: LabelList | None = None,
    mappings: dict[str, LabelMapping] | None = None,
    postprocess: bool = True,
    ensembles: bool | None = None,
    device: str = "auto",
) -> Report:
    """Score each source, and write the files of FILE_NAMES.

    Args:
        sources: Model directories, fold directories, dataset ids or directories of masks. The first source that has
            a case is the baseline.
        output: The output directory.
        labels: The directory of reference labels. Default: nnU-Net's preprocessed copy, which only a model has.
        tolerance: Tolerance of the surface Dice, in mm.
        names: One name per model or directory of masks, in order. Default: the shortest unique names.
        selection: The labels to score, from `parse_label_selection`. Default: all labels.
        mappings: Translations from the masks' ids to the references' ids, from `parse_mappings`.
        postprocess: Whether to apply the post-processing that nnU-Net chose for each model.
        ensembles: Whether to score ensembles of two models. True predicts the probabilities that are not stored, and
            None scores only the ensembles that need no prediction.
        device: The PyTorch device that predicts if `ensembles` is True.

    Returns:
        The content of report.json.

    Raises:
        InputError: If an argument is invalid, there is no case to score, a mask is unreadable or does not match its
            reference, an output file exists and was edited, or `ensembles` is True and a case cannot be predicted.
    """
    if not isfinite(tolerance):
        raise InputError(f"--tolerance must be a finite distance in mm, got {tolerance}.")
    entries = sorted(find_entries(sources, labels, names, postprocess), key=lambda entry: not entry.pairs)
    labelings = resolve_labelings(entries, labels, selection, mappings or {})
    worker_count = choose_worker_count(entries)
    builder = EnsembleBuilder(output, choose_device(device) if ensembles else None, postprocess)
    writer = ResultWriter(output, FILE_NAMES)
    models = [
        score_entry(entry, labeling, tolerance, worker_count)
        for entry, labeling in zip(entries, labelings, strict=True)
    ]
    if not any(scores for scored in models for scores in scored.scores.values()):
        raise InputError("Every mask and reference is empty, so there is no label to score. Check the directories.")
    ensemble_entries = [] if ensembles is False else builder.build_entries(models)
    scored_ensembles = [score_entry(entry, labeling, tolerance, worker_count) for entry, labeling in ensemble_entries]
    report = summarize_scores(models, tolerance, scored_ensembles, builder.notes, postprocess)
    # Rendering reads masks again and can fail, which must not leave a mixture of two reports.
    page = render_page(report, models)
    writer.write_json("report.json", report)
    for name in CSV_TABLES:
        writer.write_csv(f"{name}.csv", report[name])
    tables = text.list_comparison_tables(report, METRICS, for_paper=True)
    if ranking_table := build_ranking_table(report):
        tables.append(ranking_table)
    markdown_tables = [f"{escape_markdown(table.title)}\n\n{table.to_markdown()}" for table in tables]
    latex_tables = [table.to_latex() for table in tables]
    writer.write_text("table.md", "\n".join(markdown_tables))
    writer.write_text("table.tex", "% \\usepackage{adjustbox,booktabs}\n" + "\n".join(latex_tables))
    writer.write_text("report.html", page)
    return report


def print_report(report: Report) -> None:
    """Print each model's tables and notes, followed by the comparison and the ranking of all models and ensembles."""
    ensembles = text.list_ensembles(report)
    for model in (name for name in report["models"] if name not in ensembles):
        print_tables(model, text.build_model_tables(report, model))
        print(*text.list_caveats(report, model), *text.describe_outcomes(report, model), sep="\n")
    tolerance = report["surface_tolerance_mm"]
    print(f"Square brackets contain 95% intervals over cases. The surface Dice tolerance is {tolerance:g} mm.")
    tables = (
        text.build_budget_table(report),
        *text.list_comparison_tables(report, ["dice"]),
        build_ranking_table(report),
    )
    print_tables("All models", [table for table in tables if table])
    for name, command in list_predict_commands(report).items():
        print(f"Predict with {name}:\n  {command}")
    notes = [f"{name}: {note}" for name in ensembles for note in text.list_caveats(report, name)]
    for note in notes + report["ensemble_notes"]:
        print(note)
