"""Finds a model's held-out masks and the labels to audit, and measures each case."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rich.progress import track

from wmcg_nnunet.config.undrawn_labels import CHECKSUM_KEY, UndrawnLabels, find_undrawn_labels
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.audit.measurement import Measurements, measure_case
from wmcg_nnunet.evaluation.masks import Mask
from wmcg_nnunet.evaluation.models import has_only_fold_all
from wmcg_nnunet.evaluation.report.entries import MaskPair, ReportSource, find_entries
from wmcg_nnunet.evaluation.report.labeling import Labeling, resolve_labelings
from wmcg_nnunet.evaluation.report.loading import choose_worker_count, read_pair
from wmcg_nnunet.evaluation.undrawn import check_reference_ids
from wmcg_nnunet.images.label_lists import LabelGroups
from wmcg_nnunet.results.locations import find_dataset_directory, find_models
from wmcg_nnunet.results.models import ModelDirectory

MIN_CASE_COUNT = 10  # for a usable estimate of what is usual


@dataclass
class AuditSource:
    """The cases to audit."""

    entry: ReportSource
    labeling: Labeling
    undrawn_labels: UndrawnLabels | None  # None if the model trained on partly labeled cases and the record is lost
    notes: list[str]

    @property
    def label_groups(self) -> LabelGroups:
        """The labels that have ids, and that the model therefore can predict."""
        return {name: ids for name, ids in self.labeling.label_groups.items() if ids}

    @property
    def label_directory(self) -> Path:
        return self.entry.pairs[0].reference.parent

    def list_drawn(self, pair: MaskPair, label: Mask) -> list[bool]:
        """Return whether each of `label_groups` was drawn in the case of `pair`."""
        if self.undrawn_labels is None:
            return [bool(label.get_values(name, ids)) for name, ids in self.label_groups.items()]
        annotation = self.undrawn_labels.get_annotation(pair.case)
        return [annotation.is_drawn(ids) for ids in self.label_groups.values()]

    def _measure_pair(self, pair: MaskPair) -> Measurements:
        prediction, label = read_pair(self.entry, self.labeling, pair)
        ids = [item.labels[0] for item in label.structures if item.values and item.labels and not item.labels[1:]]
        check_reference_ids(pair.reference, ids, self.entry.undrawn_labels.get_annotation(pair.case))
        is_drawn = self.list_drawn(pair, label)
        return measure_case(prediction, label, self.label_groups, is_drawn, self.labeling.ignore_label)

    def measure_cases(self) -> Measurements:
        """Return the stacked measurements, in the order of `entry.pairs`."""
        pool = ThreadPoolExecutor(choose_worker_count([self.entry]))
        try:
            pending = pool.map(self._measure_pair, self.entry.pairs)
            return Measurements.stack(list(track(pending, "Auditing", len(self.entry.pairs), transient=True)))
        finally:
            pool.shutdown(cancel_futures=True)


def _find_model(name: str | Path) -> ModelDirectory:
    directory, *others = find_models([name])
    if others:
        paths = "\n".join(map(str, [directory, *others]))
        raise InputError(
            f"{name} has {len(others) + 1} models. Pass the directory of one, preferably the best:\n{paths}"
        )
    model = ModelDirectory(directory)
    if has_only_fold_all(model):
        raise InputError(
            f"{directory} has only the fold 'all', which trained on every label and so reproduces the wrong ones. "
            "Cross-validate with `wmcg cv`."
        )
    return model


def _find_raw_labels(model: ModelDirectory) -> Path | None:
    dataset_directory = find_dataset_directory("nnUNet_raw", model.plans.dataset_name)
    return dataset_directory / "labelsTr" if dataset_directory and (dataset_directory / "labelsTr").is_dir() else None


def find_source(model_name: str | Path, label_directory: Path | None, postprocess: bool) -> AuditSource:
    """Pair the held-out masks with their labels. `write_audit` describes the arguments."""
    model = _find_model(model_name)
    # Users correct the raw labels, which the preprocessed copy follows only after preprocessing again.
    label_directory = label_directory or _find_raw_labels(model)
    directory = model.selected_fold.directory if model.selected_fold else model.directory
    (entry,) = find_entries([directory], label_directory, postprocess=postprocess, allow_removed=True)
    (labeling,) = resolve_labelings([entry], label_directory, None, {})
    masks_by_fold, notes = model.find_held_out_masks()
    if removed_count := sum(map(len, masks_by_fold.values())) - len(entry.pairs):
        notes.append(f"Cases that were skipped because their label was removed: {removed_count}.")
    if label_directory is None:
        notes.append(
            "nnUNet_raw has no labelsTr of this dataset, so the preprocessed copy was audited. To audit corrected "
            "labels, pass their directory with --labels."
        )
    if entry.missing_folds:
        folds = ", ".join(map(str, entry.missing_folds))
        notes.append(f"These folds have no finished validation, so their cases were not audited: {folds}.")
    if len(entry.pairs) < MIN_CASE_COUNT:
        notes.append(f"{len(entry.pairs)} cases are too few to tell what is usual, so the scores are unreliable.")
    undrawn_labels: UndrawnLabels | None = entry.undrawn_labels
    if not undrawn_labels and CHECKSUM_KEY in model.dataset_json:
        undrawn_labels = find_undrawn_labels(model.preprocessed) or None
    if undrawn_labels is None:
        notes.append("The model trained on partly labeled cases whose record was not found. Absent labels are skipped.")
    return AuditSource(entry, labeling, undrawn_labels, notes)
