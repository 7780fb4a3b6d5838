"""The report as one self-contained HTML page."""

import os
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from wmcg_nnunet import pages
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.masks import Mask
from wmcg_nnunet.evaluation.metrics import METRICS
from wmcg_nnunet.evaluation.report import text
from wmcg_nnunet.evaluation.report.entries import MaskPair, ReportSource
from wmcg_nnunet.evaluation.report.loading import read_pair
from wmcg_nnunet.evaluation.report.ranking_text import build_ranking_table, list_predict_commands
from wmcg_nnunet.evaluation.report.schema import Report
from wmcg_nnunet.evaluation.report.scoring import ScoredEntry
from wmcg_nnunet.evaluation.report.summary import build_common_tables
from wmcg_nnunet.images.files import SUFFIX, read_image
from wmcg_nnunet.images.geometry import describe_geometry_mismatch, get_array, get_orientation, reorient_image
from wmcg_nnunet.images.label_lists import LabelGroups
from wmcg_nnunet.images.overlay import save_overlay
from wmcg_nnunet.images.slicer_reader import get_case_name
from wmcg_nnunet.results.models import get_names_by_label
from wmcg_nnunet.tables import Table

WORST_CASE_COUNT = 3
CURVE_TITLES = {
    "train_losses": "Training loss",
    "val_losses": "Validation loss",
    "ema_fg_dice": "Dice on patches (smoothed)",
}


class _Overlay(NamedTuple):
    title: str
    data_url: str


@dataclass(frozen=True)
class _ModelSection:
    """The values that report.html shows for one model or ensemble."""

    name: str
    directories: list[str]
    caveats: list[str]
    outcomes: list[str]
    tables: list[Table]
    fold_tables: list[Table]
    learning_curves: str | None  # a data URL
    worst_cases: list[_Overlay]


def encode_png(save: Callable[[BytesIO], None]) -> str:
    """Return the PNG that `save` writes as a data URL."""
    buffer = BytesIO()
    save(buffer)
    return "data:image/png;base64," + b64encode(buffer.getvalue()).decode()


def _plot_label_scores(report: Report, models: list[ScoredEntry]) -> str:
    """Plot each shared case's scores by label and model, with one panel per metric."""
    label_names = list(report["organs"])
    label_count = len(label_names)
    figure = Figure(figsize=(11, 1.7 + (0.16 + 0.11 * len(models)) * label_count), layout="constrained")
    panels = figure.subplots(1, len(METRICS), sharey=True)
    tables = {metric: build_common_tables(models, metric, report["shared_cases"], label_names) for metric in METRICS}
    # The HD95 penalty of a missed or false positive label would compress the axis, so it is clipped to this limit.
    overlap_masks = tables["dice"] > 0
    hd95_limit = 1.08 * max(tables["hd95"][overlap_masks].max(initial=0), 1)
    for axes, (metric, title) in zip(panels, METRICS.items(), strict=True):
        for index, (scored, has_overlap) in enumerate(zip(models, overlap_masks, strict=True)):
            table = np.ma.masked_invalid(tables[metric][index])
            color = f"C{index}"
            label_y = np.arange(label_count) + 0.8 * ((index + 0.5) / len(models) - 0.5)
            case_y = np.broadcast_to(label_y, table.shape)
            means = table.mean(0)
            if metric == "hd95":
                is_clipped = ~has_overlap & ~table.mask
                axes.plot(np.full(table.shape, hd95_limit)[is_clipped], case_y[is_clipped], "x", color=color)
                table = np.ma.masked_where(~has_overlap, table)
                means = np.ma.minimum(means, hd95_limit)
            axes.scatter(table, case_y, 11, color, alpha=0.45, linewidths=0)
            axes.scatter(
                means, label_y, 30, color, marker="D", edgecolors="black", linewidths=0.7, label=scored.entry.name
            )
        axes.set(title=title, yticks=range(label_count), yticklabels=label_names, ylim=(label_count - 0.5, -0.5))
        axes.set_yticks(np.arange(label_count) + 0.5, minor=True)
        axes.tick_params("x", labeltop=True)  # with many labels, the bottom is screens away
        axes.grid(axis="x", alpha=0.3)
        axes.grid(axis="y", which="minor", alpha=0.3)
    legend = figure.legend(panels[0].collections[1::2], [" "] * len(models), loc="outside upper center", ncols=3)
    # The texts are set afterwards, because Matplotlib omits legend entries that start with an underscore.
    for legend_text, scored in zip(legend.get_texts(), models, strict=True):
        legend_text.set_text(scored.entry.name)
    return encode_png(figure.savefig)


def _plot_learning_curves(entry: ReportSource) -> str:
    figure = Figure(figsize=(11, 3), layout="constrained")
    panels = figure.subplots(1, len(CURVE_TITLES))
    for fold in entry.list_scored_folds():
        metadata = fold.read_latest_metadata()
        color = f"C{int(fold.name) % 10}"
        history = metadata.get("logging", {}) if metadata else {}
        for axes, (key, title) in zip(panels, CURVE_TITLES.items(), strict=True):
            series = history.get(key, [])
            axes.plot(series, color, marker="." if len(series) < 30 else "", label=f"fold {fold.name}")
            axes.set(title=title, xlabel="epoch")
            axes.locator_params("x", integer=True)
    panels[-1].legend()
    return encode_png(figure.savefig)


def find_scan(entry: ReportSource, pair: MaskPair, reference: Mask) -> nib.Nifti1Image | None:
    """Look for the scan in the images directory next to the references, then in the model's raw dataset."""
    label_directory = pair.reference.absolute().parent
    directories = []
    if "labels" in label_directory.name:
        directories.append(label_directory.with_name(label_directory.name.replace("labels", "images")))
    if entry.model:
        directories.append(Path(os.environ.get("nnUNet_raw", ""), entry.model.plans.dataset_name, "imagesTr"))
    case_names = f"{pair.case}_0000".lower(), pair.case.lower()
    paths = [path for directory in directories for path in sorted(directory.glob("*")) if SUFFIX.search(path.name)]
    for path in (path for path in paths if get_case_name(path).lower() in case_names):
        with suppress(InputError):
            scan = read_image(path, oriented=False)
            if not describe_geometry_mismatch(scan, reference.image):
                scan = reorient_image(scan, get_orientation(reference.image))
            elif reference.is_segmentation or scan.shape != reference.image.shape:
                continue
            return nib.Nifti1Image(get_array(scan), reference.image.affine)
    return None


def assign_display_labels(label_groups: LabelGroups) -> dict[int, str]:
    """Assign each label group one display id: an id that no smaller group has, or else an unused one."""
    names = get_names_by_label(label_groups)
    unused_labels = count(max(names, default=0) + 1)
    labels = {label_name: label for label, label_name in sorted(names.items(), reverse=True)}
    return {labels.get(label_name) or next(unused_labels): label_name for label_name in label_groups}


def build_display_map(mask: Mask, label_groups: LabelGroups, names: dict[int, str]) -> nib.Nifti1Image:
    """Return a label map with the ids of `names`, in which a nested region covers the one that contains it."""
    voxels = get_array(mask.image)
    lookup = np.zeros(int(voxels.max()) + 1, np.min_scalar_type(max(names)))
    values = {label: mask.get_values(label_name, label_groups[label_name]) for label, label_name in names.items()}
    for label in sorted(values, key=lambda label: (-len(values[label]), -len(label_groups[names[label]]))):
        lookup[values[label]] = label
    return nib.Nifti1Image(lookup[voxels], mask.image.affine, mask.image.header, dtype=lookup.dtype)


def _draw_case(scored: ScoredEntry, pair: MaskPair, label_groups: LabelGroups, mean_dice: float) -> _Overlay:
    annotation = scored.entry.undrawn_labels.get_annotation(pair.case)
    display_labels = assign_display_labels(label_groups)
    names = {label: name for label, name in display_labels.items() if annotation.is_drawn(label_groups[name])}
    prediction, reference = read_pair(scored.entry, scored.labeling, pair)
    predicted_map = build_display_map(prediction, label_groups, names)
    reference_map = build_display_map(reference, label_groups, names)
    fold_suffix = "" if pair.fold is None else f", fold {pair.fold}"
    title = f"{pair.case}{fold_suffix}: mean Dice {mean_dice:.3f}"
    scan = find_scan(scored.entry, pair, reference)
    if scan is None:
        title += " (scan not found)"
        scan = nib.Nifti1Image(np.zeros(predicted_map.shape, np.uint8), predicted_map.affine)
    save = partial(save_overlay, image=scan, labels=predicted_map, names=names, title=title, reference=reference_map)
    return _Overlay(title, encode_png(save))


def _draw_worst_cases(scored: ScoredEntry, label_groups: LabelGroups) -> list[_Overlay]:
    pairs = scored.entry.pairs
    averaged_names = [name for name in label_groups if scored.labeling.is_averaged(name)]
    table = scored.build_table("dice", [pair.case for pair in pairs], averaged_names)
    mean_dice = np.ma.masked_invalid(table).mean(1).filled(np.inf)
    case_count = min(WORST_CASE_COUNT, np.isfinite(mean_dice).sum())
    indices = np.argsort(mean_dice)[:case_count]
    return [_draw_case(scored, pairs[index], label_groups, mean_dice[index]) for index in indices]


def _build_section(report: Report, name: str, scored: ScoredEntry | None) -> _ModelSection:
    """An ensemble has no `scored`, and so no images."""
    description = report["models"][name]
    return _ModelSection(
        name=name,
        directories=[report["models"][member]["folder"] for member in description["members"] or [name]],
        caveats=text.list_caveats(report, name),
        outcomes=text.describe_outcomes(report, name),
        tables=text.build_model_tables(report, name),
        fold_tables=text.build_fold_tables(report, name),
        learning_curves=_plot_learning_curves(scored.entry)
        if scored and scored.entry.model and scored.scores
        else None,
        worst_cases=_draw_worst_cases(scored, report["organs"]) if scored else [],
    )


def render_page(report: Report, models: list[ScoredEntry]) -> str:
    """Return the content of report.html, with every image embedded. `models` excludes the ensembles."""
    models_by_name = {scored.entry.name: scored for scored in models}
    with rc_context({"text.parse_math": False}):
        sections = [_build_section(report, name, models_by_name.get(name)) for name in report["models"]]
        models_with_scores = [scored for scored in models if scored.scores]
        score_plot = _plot_label_scores(report, models_with_scores) if report["shared_cases"] else None
    return pages.render_page(
        "report.html",
        report["dataset"],
        report=report,
        sections=sections,
        score_plot=score_plot,
        comparison_tables={title: text.list_comparison_tables(report, [metric]) for metric, title in METRICS.items()},
        ranking_table=build_ranking_table(report),
        predict_commands=list_predict_commands(report),
        budget_table=text.build_budget_table(report),
    )
