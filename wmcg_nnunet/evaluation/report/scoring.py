"""Scores each entry's masks against their references."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from rich.progress import track

from wmcg_nnunet.evaluation.masks import Mask
from wmcg_nnunet.evaluation.metrics import Score, score_case
from wmcg_nnunet.evaluation.report.entries import MaskPair, ReportSource
from wmcg_nnunet.evaluation.report.labeling import Labeling
from wmcg_nnunet.evaluation.report.loading import read_pair
from wmcg_nnunet.evaluation.undrawn import check_reference_ids
from wmcg_nnunet.images.geometry import get_array, get_spacing_in_mm
from wmcg_nnunet.images.label_lists import IGNORE, LabelGroups

ABSENT = Score(np.nan, np.nan, np.nan, "absent")
NOT_DRAWN = Score(np.nan, np.nan, np.nan, "not drawn")


@dataclass
class _CaseResult:
    scores: dict[str, Score]
    unlisted_groups: LabelGroups
    unscored_names: dict[str, list[str]]  # by "masks" or "references"


@dataclass
class ScoredEntry:
    entry: ReportSource
    labeling: Labeling
    scores: dict[str, dict[str, Score]]  # by case, then by label name
    unlisted_groups: LabelGroups = field(default_factory=dict)  # ids that no label list names
    notes: list[str] = field(default_factory=list)

    def build_table(self, metric: str, cases: list[str], label_names: list[str]) -> np.ndarray:
        """Return `metric` with shape (cases, labels), with NaN where a label is absent."""
        rows = [[getattr(self.scores[case].get(name, ABSENT), metric) for name in label_names] for case in cases]
        return np.array(rows, float).reshape(len(cases), len(label_names))


def _find_unlisted_groups(labeling: Labeling, *masks: Mask) -> LabelGroups:
    """Return a label group for each id in `masks` that no label list names."""
    if labeling.is_selection:
        return {}
    known_groups = labeling.known_groups
    present = {label for mask in masks for item in mask.structures if item.values for label in item.labels or ()}
    unlisted = present.difference([0, labeling.ignore_label], *known_groups.values())
    return {f"id {label}" if str(label) in known_groups else str(label): [label] for label in sorted(unlisted)}


def _find_unscored_names(mask: Mask, label_groups: LabelGroups, ignore_label: int | None) -> list[str]:
    scored = label_groups | {IGNORE: [ignore_label] if ignore_label else []}
    present = [structure for structure in mask.structures if structure.values]
    return [item.name for item in present if not any(item.belongs_to(*group) for group in scored.items())]


def _score_pair(entry: ReportSource, labeling: Labeling, tolerance: float, pair: MaskPair) -> _CaseResult:
    prediction, reference = read_pair(entry, labeling, pair)
    unlisted_groups = _find_unlisted_groups(labeling, prediction, reference)
    label_groups = labeling.label_groups | unlisted_groups
    annotation = entry.undrawn_labels.get_annotation(pair.case)
    # A segment that is a region does not tell which of its ids it holds.
    reference_ids = [
        item.labels[0] for item in reference.structures if item.values and item.labels and not item.labels[1:]
    ]
    check_reference_ids(pair.reference, reference_ids, annotation)
    drawn_groups = {name: labels for name, labels in label_groups.items() if annotation.is_drawn(labels)}
    # Files store the first axis fastest.
    predicted_voxels = np.ascontiguousarray(get_array(prediction.image).T)
    reference_voxels = np.ascontiguousarray(get_array(reference.image).T)
    scores = score_case(
        predicted_voxels,
        reference_voxels,
        {name: reference.get_values(name, labels) for name, labels in drawn_groups.items()},
        get_spacing_in_mm(reference.image)[::-1].tolist(),
        tolerance,
        ignore_label=reference.get_ignored_values(labeling.ignore_label),
        predicted_groups={name: prediction.get_values(name, labels) for name, labels in drawn_groups.items()},
    )
    scores = dict.fromkeys(label_groups, NOT_DRAWN) | scores
    sides = {"masks": prediction, "references": reference}
    unscored_names = {
        side: _find_unscored_names(mask, label_groups, labeling.ignore_label) for side, mask in sides.items()
    }
    return _CaseResult(scores, unlisted_groups, unscored_names)


def _describe_omissions(labeling: Labeling, results: list[_CaseResult]) -> list[str]:
    """Return notes on the ids and segments that the label list lacks, and on those that are not scored."""
    notes = []
    label_names = [label_name for result in results for label_name in result.scores]
    if unlisted := [name for name in label_names if not labeling.is_averaged(name)]:
        notes.append(
            "These labels are in no label list. They are scored, but excluded from the mean of organs: "
            f"{_join_names(unlisted)}."
        )
    for side in ("references", "masks"):
        if names := [name for result in results for name in result.unscored_names[side]]:
            notes.append(f"These labels occur in the {side}, but are not scored: {_join_names(names)}.")
    return notes


def _join_names(names: list[str]) -> str:
    """List each name once, with ids in numeric order."""
    return ", ".join(sorted(set(names), key=lambda name: name.zfill(5) if name.isdigit() else name))


def score_entry(entry: ReportSource, labeling: Labeling, tolerance: float, worker_count: int = 1) -> ScoredEntry:
    """Score every case of `entry` on `worker_count` threads. `tolerance` is that of the surface Dice, in mm."""
    pool = ThreadPoolExecutor(worker_count)
    try:
        pending = pool.map(partial(_score_pair, entry, labeling, tolerance), entry.pairs)
        results = list(track(pending, "Scoring", len(entry.pairs), transient=True))
    finally:
        pool.shutdown(cancel_futures=True)
    scores = {pair.case: result.scores for pair, result in zip(entry.pairs, results, strict=True)}
    unlisted_groups = {name: labels for result in results for name, labels in result.unlisted_groups.items()}
    return ScoredEntry(entry, labeling, scores, unlisted_groups, _describe_omissions(labeling, results))
