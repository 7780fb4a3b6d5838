"""Computes the content of report.json from the scores of each case."""

from collections.abc import Sequence
from math import isnan

import numpy as np

from wmcg_nnunet.evaluation.metrics import METRICS
from wmcg_nnunet.evaluation.report.budget import read_training_budget
from wmcg_nnunet.evaluation.report.labeling import Labeling
from wmcg_nnunet.evaluation.report.ranking import build_ranking_row, format_predict_command
from wmcg_nnunet.evaluation.report.schema import (
    ALL_FOLDS,
    CaseRow,
    ComparisonRow,
    DifferenceRow,
    FoldId,
    ModelDescription,
    RankingRow,
    Report,
    SummaryRow,
)
from wmcg_nnunet.evaluation.report.scoring import ScoredEntry
from wmcg_nnunet.evaluation.report.training_time import read_training_time
from wmcg_nnunet.evaluation.statistics import (
    Estimate,
    apply_holm_correction,
    compute_mean_of_labels,
    compute_mean_with_interval,
    compute_standard_deviation,
    compute_wilcoxon_p,
    fill_true_negatives,
)
from wmcg_nnunet.images.label_lists import MEAN_ROW_NAME, LabelGroups
from wmcg_nnunet.versions import get_versions


def _collect_label_groups(models: list[ScoredEntry]) -> LabelGroups:
    """Return the listed labels, followed by the unlisted ids that occur in any file."""
    unlisted = {name: labels for scored in models for name, labels in scored.unlisted_groups.items()}
    return models[0].labeling.label_groups | dict(sorted(unlisted.items(), key=lambda item: item[1]))


def find_shared_cases(models: list[ScoredEntry]) -> list[str]:
    return sorted(set.intersection(*(set(scored.scores) for scored in models if scored.scores)))


def _select_columns(label_names: list[str], labeling: Labeling) -> dict[str, list[int]]:
    """Return the columns of a (cases, labels) table that each row of the report averages."""
    averaged = [index for index, name in enumerate(label_names) if labeling.is_averaged(name)]
    return {name: [index] for index, name in enumerate(label_names)} | {MEAN_ROW_NAME: averaged}


def build_common_tables(models: list[ScoredEntry], metric: str, cases: list[str], label_names: list[str]) -> np.ndarray:
    """Return the scores as (models, cases, labels), with the same scored cells for every model."""
    tables = np.stack([scored.build_table(metric, cases, label_names) for scored in models])
    return fill_true_negatives(tables, 0.0 if metric == "hd95" else 1.0)


def _build_summary_rows(scored: ScoredEntry, label_names: list[str]) -> list[SummaryRow]:
    pairs = scored.entry.pairs
    folds: list[FoldId] = [ALL_FOLDS, *sorted({pair.fold for pair in pairs if pair.fold is not None})]
    rows: list[SummaryRow] = []
    for fold in folds:
        cases = [pair.case for pair in pairs if fold in (ALL_FOLDS, pair.fold)]
        tables = {metric: scored.build_table(metric, cases, label_names) for metric in METRICS}
        for name, columns in _select_columns(label_names, scored.labeling).items():
            for metric, table in tables.items():
                estimate = compute_mean_with_interval(table[:, columns])
                rows.append({"model": scored.entry.name, "fold": fold, "organ": name, "metric": metric, **estimate})
    return rows


def _replace_nan(value: float) -> float | None:
    """JSON has no NaN."""
    return None if isnan(value) else value


def _build_case_rows(scored: ScoredEntry) -> list[CaseRow]:
    return [
        CaseRow(
            model=scored.entry.name,
            fold=pair.fold,
            case=pair.case,
            organ=name,
            dice=_replace_nan(score.dice),
            hd95=_replace_nan(score.hd95),
            surface_dice=_replace_nan(score.surface_dice),
            outcome=score.outcome,
        )
        for pair in scored.entry.pairs
        for name, score in scored.scores[pair.case].items()
    ]


def _build_difference_rows(scored: ScoredEntry, baseline: ScoredEntry, label_names: list[str]) -> list[DifferenceRow]:
    """Return the paired differences on the cases that both have, each with the two means that it compares."""
    cases = [case for case in scored.scores if case in baseline.scores]
    tables = {metric: build_common_tables([scored, baseline], metric, cases, label_names) for metric in METRICS}
    rows = []
    for name, columns in _select_columns(label_names, scored.labeling).items():
        for metric, (table, baseline_table) in tables.items():
            estimate = compute_mean_with_interval((table - baseline_table)[:, columns])
            has_cases = estimate["cases"] > 0
            row: DifferenceRow = {
                "model": scored.entry.name,
                "minus": baseline.entry.name,
                "organ": name,
                "metric": metric,
                **estimate,
                "model_mean": float(compute_mean_of_labels(table[:, columns])) if has_cases else None,
                "baseline_mean": float(compute_mean_of_labels(baseline_table[:, columns])) if has_cases else None,
            }
            rows.append(row)
    return rows


def _add_difference(row: ComparisonRow, differences: np.ndarray) -> None:
    estimate = compute_mean_with_interval(differences)
    row["difference"] = estimate["mean"]
    row["difference_low"] = estimate["low"]
    row["difference_high"] = estimate["high"]
    row["p"] = compute_wilcoxon_p(differences)


def _add_holm_p_values(rows: list[ComparisonRow]) -> None:
    """Correct the p-values of `rows` as one family of tests."""
    p_values = {index: row["p"] for index, row in enumerate(rows) if row["p"] is not None}
    for index, adjusted in zip(p_values, apply_holm_correction(list(p_values.values())), strict=True):
        rows[index]["p_holm"] = adjusted


def _build_label_rows(
    scored: ScoredEntry,
    metric: str,
    cases: list[str],
    label_names: list[str],
    table: np.ndarray,
    baseline_table: np.ndarray | None,
) -> list[ComparisonRow]:
    """Return one source's rows, from tables of `build_common_tables`. The baseline has no `baseline_table`."""
    is_true_negative = np.isnan(scored.build_table(metric, cases, label_names)) & ~np.isnan(table)
    rows = []
    for name, columns in _select_columns(label_names, scored.labeling).items():
        row: ComparisonRow = {
            "model": scored.entry.name,
            "organ": name,
            "metric": metric,
            **compute_mean_with_interval(table[:, columns]),
            "sd": compute_standard_deviation(table[:, columns]),
            "difference": None,
            "difference_low": None,
            "difference_high": None,
            "p": None,
            "p_holm": None,
            "true_negatives": int(is_true_negative[:, columns].sum()),
        }
        if baseline_table is not None:
            _add_difference(row, table[:, columns] - baseline_table[:, columns])
        rows.append(row)
    return rows


def _correct_families(rows: list[ComparisonRow]) -> list[ComparisonRow]:
    """Apply Holm's correction to the means of labels as one family of tests, and to the single labels as another."""
    _add_holm_p_values([row for row in rows if row["organ"] == MEAN_ROW_NAME])
    _add_holm_p_values([row for row in rows if row["organ"] != MEAN_ROW_NAME])
    return rows


def _build_comparison_rows(models: list[ScoredEntry], metric: str, label_names: list[str]) -> list[ComparisonRow]:
    """Compare each model with the first, on the cases that all have."""
    cases = find_shared_cases(models)
    models = [scored for scored in models if scored.scores]
    tables = build_common_tables(models, metric, cases, label_names)
    rows = []
    for scored, table in zip(models, tables, strict=True):
        baseline_table = None if scored is models[0] else tables[0]
        rows += _build_label_rows(scored, metric, cases, label_names, table, baseline_table)
    return _correct_families(rows)


def _build_ensemble_rows(
    models: list[ScoredEntry], ensembles: Sequence[ScoredEntry], metric: str, label_names: list[str]
) -> list[ComparisonRow]:
    """Compare each ensemble with the first model. Ensembles change neither the cells nor the families of `models`."""
    cases = find_shared_cases(models)
    models = [scored for scored in models if scored.scores]
    rows = []
    for ensemble in ensembles:
        tables = build_common_tables([*models, ensemble], metric, cases, label_names)
        rows += _build_label_rows(ensemble, metric, cases, label_names, tables[-1], tables[0])
    return _correct_families(rows)


def _build_dice_tables(sources: list[ScoredEntry]) -> dict[str, np.ndarray]:
    """Return each source's Dice on the shared cases and the averaged labels, by name."""
    label_names = list(filter(sources[0].labeling.is_averaged, _collect_label_groups(sources)))
    sources = [scored for scored in sources if scored.scores]
    tables = build_common_tables(sources, "dice", find_shared_cases(sources), label_names)
    return {scored.entry.name: table for scored, table in zip(sources, tables, strict=True)}


def compute_shared_dice(models: list[ScoredEntry]) -> dict[str, float]:
    """Return each model's mean Dice in the comparison, by name. It is 0 if the models share no scored label."""
    tables = _build_dice_tables(models)
    return {
        name: 0.0 if np.isnan(table).all() else float(compute_mean_of_labels(table)) for name, table in tables.items()
    }


def _estimate_gain(ensemble: ScoredEntry, models: list[ScoredEntry]) -> Estimate:
    """Return the paired difference in mean Dice between `ensemble` and its better member."""
    tables = _build_dice_tables([*models, ensemble])
    differences = [tables[ensemble.entry.name] - tables[member.name] for member in ensemble.entry.members]
    return min(map(compute_mean_with_interval, differences), key=lambda estimate: estimate["mean"] or 0)


def _build_ranking(
    report: Report, models: list[ScoredEntry], ensembles: Sequence[ScoredEntry], postprocess: bool
) -> list[RankingRow]:
    """Return a row for each source that has a case, with the highest Dice first."""
    mean_rows = [row for row in report["comparison"] if row["organ"] == MEAN_ROW_NAME]
    rows = [
        build_ranking_row(
            [row for row in mean_rows if row["model"] == scored.entry.name],
            _estimate_gain(scored, models) if scored.entry.members else None,
            report["models"][scored.entry.name]["training_time"],
            format_predict_command(scored.entry, postprocess),
        )
        for scored in (*models, *ensembles)
        if scored.scores
    ]
    return sorted(rows, key=lambda row: -(row["dice"] or 0))


def _describe_model(scored: ScoredEntry) -> ModelDescription:
    entry = scored.entry
    return {
        "folder": str(entry.directory.absolute()),
        "notes": entry.notes + scored.notes,
        "postprocessing": entry.postprocessing.steps if entry.postprocessing else [],
        "members": [member.name for member in entry.members],
        "training_time": read_training_time(entry),
        **read_training_budget(entry),
    }


def summarize_scores(
    models: list[ScoredEntry],
    tolerance: float,
    ensembles: Sequence[ScoredEntry] = (),
    ensemble_notes: Sequence[str] = (),
    postprocess: bool = True,
) -> Report:
    """Return the content of report.json. The first of `models` is the baseline, and `ensembles` follow the models."""
    baseline = models[0]
    label_groups = _collect_label_groups(models)
    label_names = list(label_groups)
    sources = [*models, *ensembles]
    entries = [scored.entry for scored in sources]
    dataset_names = [entry.model.plans.dataset_name for entry in entries if entry.model]
    comparison = [row for metric in METRICS for row in _build_comparison_rows(models, metric, label_names)]
    comparison += [row for metric in METRICS for row in _build_ensemble_rows(models, ensembles, metric, label_names)]
    report = Report(
        dataset=dataset_names[0] if dataset_names else entries[0].pairs[0].reference.absolute().parent.name,
        baseline=baseline.entry.name,
        versions=get_versions(),
        surface_dice_definition="area-weighted",
        surface_tolerance_mm=tolerance,
        organs=label_groups,
        models={scored.entry.name: _describe_model(scored) for scored in sources},
        missing_folds={entry.name: entry.missing_folds for entry in entries},
        shared_cases=find_shared_cases(models),
        ensemble_notes=list(ensemble_notes),
        ranking=[],
        comparison=comparison,
        summary=[row for scored in sources for row in _build_summary_rows(scored, label_names)],
        differences=[row for scored in sources[1:] for row in _build_difference_rows(scored, baseline, label_names)],
        cases=[row for scored in sources for row in _build_case_rows(scored)],
    )
    if dataset_names:
        report["ranking"] = _build_ranking(report, models, ensembles, postprocess)
    return report
