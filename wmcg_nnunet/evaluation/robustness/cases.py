"""Finds labeled scans: each fold's validation cases, or those of --scans and --labels."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import nibabel as nib

from wmcg_nnunet.config.undrawn_labels import CaseAnnotation, UndrawnLabels, find_undrawn_labels
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.masks import read_label_map
from wmcg_nnunet.evaluation.models import FOLD_ALL_NOTE, has_only_fold_all
from wmcg_nnunet.evaluation.raw_cases import list_raw_cases, read_raw_channels
from wmcg_nnunet.evaluation.undrawn import describe_unmatched_keys
from wmcg_nnunet.images.finding import Case, find_scans
from wmcg_nnunet.images.slicer_reader import find_mask_files, get_case_name
from wmcg_nnunet.inference.compatibility import get_channel_file_names
from wmcg_nnunet.results.locations import get_root
from wmcg_nnunet.results.models import ModelDirectory


@dataclass
class LabeledCase:
    name: str
    files: list[Path]
    read: Callable[[], list[nib.Nifti1Image]]  # returns the channels, followed by the label map
    annotation: CaseAnnotation = field(default_factory=CaseAnnotation)


def _read_with_nnunet(model: ModelDirectory, image_paths: list[str], label_path: str) -> list[nib.Nifti1Image]:
    reader = model.create_reader()
    channels = read_raw_channels(reader, image_paths)
    (labels,), _ = reader.read_seg(label_path)
    return [*channels, nib.Nifti1Image(labels.T, channels[0].affine)]


def find_validation_cases(model: ModelDirectory) -> dict[str, list[LabeledCase]]:
    """Return each fold's held-out cases. Fold "all" has none, because it validates on its training cases."""
    masks_by_fold, _ = model.find_held_out_masks()
    if has_only_fold_all(model):
        raise InputError(f"{model.directory}: {FOLD_ALL_NOTE} Pass test cases with --scans and --labels.")
    if not masks_by_fold:
        raise InputError(
            f"No fold of {model.directory} has finished a validation on held-out cases. Finish one, or pass other "
            "cases with --scans and --labels."
        )
    raw_directory = get_root("nnUNet_raw") / model.plans.dataset_name
    raw_cases = list_raw_cases(raw_directory)
    undrawn_labels = UndrawnLabels.read(raw_directory / "dataset.json") if raw_cases else UndrawnLabels()

    def find_case(mask_path: Path) -> LabeledCase:
        name = mask_path.name.removesuffix(model.dataset_json["file_ending"])
        files = [*raw_cases[name]["images"], raw_cases[name]["label"]] if name in raw_cases else []
        if not files or not all(Path(file).is_file() for file in files):
            raise InputError(
                f"{raw_directory} lacks the case {name}. Restore it, or pass other cases with --scans and --labels."
            )
        read = partial(_read_with_nnunet, model, files[:-1], files[-1])
        return LabeledCase(name, list(map(Path, files)), read, undrawn_labels.get_annotation(name))

    return {fold: [find_case(path) for path in paths] for fold, paths in masks_by_fold.items()}


def _read_with_labels(case: Case, label_path: Path, model: ModelDirectory) -> list[nib.Nifti1Image]:
    channels = case.read()
    return [*channels, read_label_map(label_path, model.label_groups, model.labels.ignore_label, channels[0])]


def find_named_cases(scans: Path, labels: Path, model: ModelDirectory, output: Path) -> list[LabeledCase]:
    """Pair the scans of --scans with the files of --labels.

    Args:
        scans: A scan or a directory of scans, as for `wmcg predict`.
        labels: A directory with one file per case, named after the case; or the label file of the only case.
        model: The model whose channels, modality and label ids the cases must have.
        output: The output directory, which is excluded from the search for scans.

    Raises:
        InputError: If `labels` contains the scans, or lacks the file of a case.
    """
    search_result = find_scans(scans, model.channel_count, model.modality, output, get_channel_file_names(model))
    for description in search_result.skipped:
        print(f"Skipped {description}")
    cases = [
        case for case in search_result.cases if not any(file.is_relative_to(labels.absolute()) for file in case.files)
    ]
    if not cases:
        raise InputError(f"--labels {labels} also contains the scans. Move the labels to a separate directory.")
    if not labels.is_dir() and not (labels.is_file() and len(cases) == 1):
        raise InputError(f"--labels must be a directory, or a file if there is only one scan, got {labels}.")
    paths_by_name = find_mask_files(labels) if labels.is_dir() else {cases[0].name.lower(): labels}
    if missing := [case.name for case in cases if case.name.lower() not in paths_by_name]:
        raise InputError(
            f"{labels} has no {missing[0]}.nii.gz ({len(missing)} missing). Give each label file its scan's case name."
        )
    label_paths = [paths_by_name[case.name.lower()] for case in cases]
    label_directory = labels if labels.is_dir() else labels.parent
    undrawn_labels = find_undrawn_labels(label_directory)
    for note in describe_unmatched_keys(undrawn_labels, label_directory):
        print(note)
    return [
        LabeledCase(
            case.name,
            [*case.files, path],
            partial(_read_with_labels, case, path, model),
            undrawn_labels.get_annotation(get_case_name(path)),
        )
        for case, path in zip(cases, label_paths, strict=True)
    ]
