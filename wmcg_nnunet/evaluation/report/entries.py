"""Finds the sources that a report compares: models, through their validation masks, and directories of masks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wmcg_nnunet.config.undrawn_labels import CHECKSUM_KEY, RECORD_KEY, UndrawnLabels, find_undrawn_labels
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.models import FOLD_ALL_NOTE, has_only_fold_all, load_postprocessing
from wmcg_nnunet.evaluation.undrawn import describe_unmatched_keys
from wmcg_nnunet.images.slicer_reader import find_mask_files, get_case_name
from wmcg_nnunet.inference.postprocessing import Postprocessing
from wmcg_nnunet.results import splits
from wmcg_nnunet.results.folds import ALL, Fold
from wmcg_nnunet.results.locations import find_models, get_root, parse_model_name
from wmcg_nnunet.results.models import ModelDirectory, get_distinct_names


@dataclass(frozen=True)
class MaskPair:
    """The predicted mask and the reference of one case."""

    case: str
    fold: int | None  # None for a directory of masks, and for an ensemble of models with different splits
    prediction: Path
    reference: Path


@dataclass
class ReportSource:
    """One source of a report, with the cases to score."""

    name: str
    directory: Path
    pairs: list[MaskPair]
    model: ModelDirectory | None = None  # None for a directory of masks; for an ensemble, its first member's
    missing_folds: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    postprocessing: Postprocessing | None = None
    undrawn_labels: UndrawnLabels = field(default_factory=UndrawnLabels)  # of the references
    members: list["ReportSource"] = field(default_factory=list)  # the models of an ensemble

    def list_scored_folds(self) -> list[Fold]:
        """Return the folds of a single model that have a case in `pairs`."""
        indices = sorted({pair.fold for pair in self.pairs if pair.fold is not None})
        return [Fold(self.directory, str(index)) for index in indices]


def _format_unpaired_cases(paths: dict[str, Path], other_paths: dict[str, Path]) -> str:
    """List the cases of `paths` that `other_paths` lacks."""
    return ", ".join(sorted(get_case_name(paths[key]) for key in paths.keys() - other_paths.keys()))


def _create_mask_entry(directory: Path, label_directory: Path | None) -> ReportSource:
    if label_directory is None:
        raise InputError(
            f"{directory} is not a model directory. To score the masks in it, pass their references with --labels."
        )
    masks = find_mask_files(directory)
    references = find_mask_files(label_directory)
    pairs = [
        MaskPair(get_case_name(references[key]), None, masks[key], references[key])
        for key in masks
        if key in references
    ]
    if not pairs:
        raise InputError(
            f"No mask in {directory} has the case name of a reference in {label_directory}. Give each mask the file "
            "name of its reference."
        )
    notes = []
    if cases := _format_unpaired_cases(masks, references):
        notes.append(f"These cases have no reference and are not scored: {cases}.")
    if cases := _format_unpaired_cases(references, masks):
        notes.append(f"These cases have no mask and are not scored: {cases}.")
    return ReportSource(directory.absolute().name, directory, pairs, notes=notes)


def _pair_validation_masks(
    masks_by_fold: dict[str, list[Path]], label_directory: Path, suffix: str, allow_removed: bool
) -> list[MaskPair]:
    references = find_mask_files(label_directory) if label_directory.is_dir() else {}
    pairs = []
    missing_paths = []
    for fold, paths in masks_by_fold.items():
        for path in paths:
            case = path.name.removesuffix(suffix)
            expected_path = label_directory / path.name
            reference = expected_path if expected_path.is_file() else references.get(case.lower())
            if reference is None:
                missing_paths.append(expected_path)
            else:
                pairs.append(MaskPair(case, int(fold), path, reference))
    if missing_paths and not (allow_removed and pairs):
        raise InputError(f"{missing_paths[0]} is missing. Pass the directory of reference labels with --labels.")
    return pairs


def describe_postprocessing(postprocessing: Postprocessing | None, model: ModelDirectory) -> list[str]:
    """Return the note on `postprocessing`, or no note if it has no step."""
    if not postprocessing or not postprocessing.steps:
        return []
    return [
        f"{postprocessing.describe(model.label_names)} It is applied, as in `wmcg predict`. It was chosen on "
        "validation cases, so its gain here is optimistic; --no-postprocess scores without it."
    ]


def _create_model_entry(
    model: ModelDirectory, label_directory: Path | None, postprocess: bool, allow_removed: bool
) -> ReportSource:
    if label_directory is None:
        label_directory = get_root("nnUNet_preprocessed") / model.plans.dataset_name / "gt_segmentations"
    masks_by_fold, notes = model.find_held_out_masks()
    pairs = _pair_validation_masks(masks_by_fold, label_directory, model.dataset_json["file_ending"], allow_removed)
    expected_folds = {fold.name for fold in model.list_folds()}
    if ALL in expected_folds:
        notes.append(FOLD_ALL_NOTE)
    if not model.selected_fold and not has_only_fold_all(model):
        expected_folds |= set(map(str, range(splits.count_folds(model.preprocessed))))
    missing_folds = sorted(int(fold) for fold in expected_folds - masks_by_fold.keys() if fold.isdigit())
    postprocessing = load_postprocessing(model) if postprocess and pairs else None
    notes += describe_postprocessing(postprocessing, model)
    return ReportSource(model.directory.name, model.directory, pairs, model, missing_folds, notes, postprocessing)


def _add_undrawn_labels(entry: ReportSource, labels: Path | None) -> None:
    """Read the record of the references. It does not depend on the data that a model was trained on."""
    label_directory = entry.pairs[0].reference.parent
    entry.undrawn_labels = find_undrawn_labels(label_directory)
    if labels:
        entry.notes += describe_unmatched_keys(entry.undrawn_labels, labels)
    if entry.model and CHECKSUM_KEY in entry.model.dataset_json and not entry.undrawn_labels:
        entry.notes.append(
            f'It was trained on partly labeled cases, but {label_directory} has no "{RECORD_KEY}" in a dataset.json in '
            "or above it, so every label is scored."
        )


def _is_model(directory: Path) -> bool:
    """Test for folds and not for plans.json, which nnUNetv2_predict also copies into its output directory."""
    return bool(Fold.from_directory(directory.absolute()) or Fold.list_in(directory))


def _choose_short_names(entries: list[ReportSource]) -> list[str]:
    """Return each entry's shortest unique name. That of a model starts with its trainer, without the prefix."""
    long_names = iter(get_distinct_names([entry.model for entry in entries if entry.model]))
    candidates_by_entry = []
    for entry in entries:
        if entry.model:
            trainer, configuration = parse_model_name(entry.directory)
            trainer = re.sub("^nnUNetTrainer_?", "", trainer) or "nnU-Net"
            fold_suffix = f", fold {entry.model.selected_fold.name}" if entry.model.selected_fold else ""
            candidates = [trainer + fold_suffix, f"{trainer} ({configuration}){fold_suffix}", next(long_names)]
        else:
            directory = entry.directory.absolute()
            candidates = [entry.name, "/".join(directory.parts[-2:]), str(directory)]
        candidates_by_entry.append(candidates)
    columns = list(zip(*candidates_by_entry, strict=True))
    short_names = []
    for candidates in candidates_by_entry:
        unique_names = [name for name, column in zip(candidates, columns, strict=True) if column.count(name) == 1]
        short_names.append(unique_names[0] if unique_names else candidates[-1])
    return short_names


def _explain_missing_cases(entry: ReportSource) -> str:
    """Return why the model of `entry` has no case to score, and the fix."""
    if entry.model and has_only_fold_all(entry.model):
        return (
            f"{entry.name}: {FOLD_ALL_NOTE} Run `wmcg predict` on a test set, then `wmcg report MASKS --labels "
            "REFERENCES`; or cross-validate with `wmcg cv`."
        )
    fix = "No numbered fold has a finished validation on held-out cases. Run `wmcg cv`, or nnUNetv2_train with --val."
    return " ".join([f"{entry.name}:", *entry.notes, fix])


def find_entries(
    sources: Sequence[str | Path],
    labels: Path | None,
    names: Sequence[str] = (),
    postprocess: bool = True,
    allow_removed: bool = False,
) -> list[ReportSource]:
    """Return one entry per model or directory of masks. `write_report` describes the arguments.

    With `allow_removed`, a model's cases that have no reference are skipped instead of refused.
    """
    if labels is not None and not labels.is_dir():
        raise InputError(f"--labels must be a directory of reference labels, got {labels}.")
    entries = []
    for directory in find_models(sources):
        if not directory.is_dir():
            raise InputError(
                f"The directory {directory} does not exist. Pass a model directory, a dataset id or a directory of "
                "masks."
            )
        if _is_model(directory):
            entries.append(_create_model_entry(ModelDirectory(directory), labels, postprocess, allow_removed))
        else:
            entries.append(_create_mask_entry(directory, labels))
        if entries[-1].pairs:
            _add_undrawn_labels(entries[-1], labels)
    if names and not len(names) == len(set(names)) == len(entries):
        raise InputError(
            f"--name must give one distinct name for each of the {len(entries)} sources, in order, got {list(names)}."
        )
    for entry, name in zip(entries, names or _choose_short_names(entries), strict=True):
        entry.name = name
    dataset_names = sorted({entry.model.plans.dataset_name for entry in entries if entry.model})
    if len(dataset_names) > 1:
        raise InputError(f"The models belong to different datasets: {dataset_names}. Report each dataset separately.")
    if not any(entry.pairs for entry in entries):
        raise InputError("\n".join(map(_explain_missing_cases, entries)))
    return entries
