"""Keeps a model's training cases out of its validation: in fine-tuning, resuming, cross-validation and reports."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json
from wmcg_nnunet.results.checkpoints import RECORD_KEY, Checkpoint, get_record
from wmcg_nnunet.results.folds import ALL, Fold
from wmcg_nnunet.results.splits import SPLITS, read_split

TRAINING_CASES_KEY = "seen_cases"
OTHER_DATASETS_KEY = "seen_elsewhere"


def get_training_case_ids(checkpoint: Checkpoint | None) -> set[str]:
    """Return the recorded training cases of a checkpoint's dataset, including those of its pretrained source."""
    return set(get_record(checkpoint or {}).get(TRAINING_CASES_KEY, ()))


def remove_case_names(checkpoint: Checkpoint) -> Checkpoint:
    record = get_record(checkpoint)
    return checkpoint | {
        RECORD_KEY: {key: record[key] for key in record.keys() - {TRAINING_CASES_KEY, OTHER_DATASETS_KEY}}
    }


class TrainingHistory:
    """Records the cases, by dataset, that a fold's weights were trained on. Rejects validation cases among them."""

    def __init__(self, dataset_directory: Path, training_cases: Iterable[str], validation_cases: Iterable[str]) -> None:
        self.dataset_directory = dataset_directory
        self._cases = {dataset_directory.name: set(map(str, training_cases))}
        # Fold "all" validates on its training cases, and so holds none out.
        self._held_out = set(validation_cases) - self._cases[dataset_directory.name]

    def _read_cases(self, checkpoint: Checkpoint) -> dict[str, set[str]]:
        record = get_record(checkpoint)
        arguments = checkpoint.get("init_args", {})
        dataset_name = arguments.get("plans", {}).get("dataset_name")
        cases = {name: set(ids) for name, ids in record.get(OTHER_DATASETS_KEY, {}).items()}
        if TRAINING_CASES_KEY in record:
            cases[dataset_name] = get_training_case_ids(checkpoint)
        elif dataset_name == self.dataset_directory.name:
            # An upstream trainer records no cases, but it names its fold.
            folds = read_split(self.dataset_directory)
            fold = dict(enumerate(folds)).get(arguments["fold"])
            all_cases = {case for other in folds for case in (*other["train"], *other["val"])}
            cases[dataset_name] = set(fold["train"]) if fold else all_cases
        return cases

    def _add_checkpoint(self, checkpoint: Checkpoint) -> list[str]:
        """Add the checkpoint's training cases, and return the held-out cases among all recorded ones."""
        for dataset_name, cases in self._read_cases(checkpoint).items():
            self._cases.setdefault(dataset_name, set()).update(cases)
        return sorted(self._held_out & self._cases[self.dataset_directory.name])

    def add_pretrained(self, path: Path, checkpoint: Checkpoint) -> None:
        if leaked := self._add_checkpoint(checkpoint):
            raise InputError(
                f"{path} was trained on {len(leaked)} of this fold's validation cases, such as {leaked[0]}, so the "
                "validation scores would be too high. Start from the same fold of the same split."
            )

    def add_resumed(self, fold_directory: Path, checkpoint: Checkpoint) -> None:
        if leaked := self._add_checkpoint(checkpoint):
            raise InputError(
                f"The split has changed: this fold has trained on {leaked[0]}, which is now one of its validation "
                f"cases. Restore {SPLITS}, or move {fold_directory} elsewhere to restart training."
            )

    def to_record(self) -> dict[str, Any]:
        other_cases = {name: sorted(cases) for name, cases in self._cases.items()}
        return {TRAINING_CASES_KEY: other_cases.pop(self.dataset_directory.name), OTHER_DATASETS_KEY: other_cases}


def find_validation_problem(fold: Fold, dataset_directory: Path) -> str:
    """Return why the fold's stored validation does not count, or an empty string if it does."""
    masks = fold.list_validated_masks()
    if not masks or not all(mask.is_file() for mask in masks):
        return "it has not finished its validation"
    if fold.name == ALL:
        return ""
    suffix = read_json(fold.model_directory / "dataset.json")["file_ending"]
    cases = {mask.name.removesuffix(suffix) for mask in masks}
    if leaked := sorted(cases & get_training_case_ids(fold.read_latest_metadata())):
        return f"it was validated on {leaked[0]}, which it had trained on"
    split = read_split(dataset_directory)
    if split and (int(fold.name) >= len(split) or cases != set(split[int(fold.name)]["val"])):
        return f"it was validated on other cases than {SPLITS} now gives it"
    return ""


def find_held_out_masks(
    folds: list[Fold], suffix: str, dataset_directory: Path
) -> tuple[dict[str, list[Path]], list[str]]:
    """Return each fold's validation masks of cases that it did not train on, each case once, and notes on the others.

    nnU-Net scores every file in a fold's validation directory, and the split may have changed since.
    """
    split = read_split(dataset_directory)
    masks: dict[str, list[Path]] = {}
    notes: list[str] = []
    assigned: set[str] = set()
    for fold in folds:
        trained = get_training_case_ids(fold.read_latest_metadata())
        listed = {path.name.removesuffix(suffix): path for path in fold.list_validated_masks()}
        # Fold "all" validates on its training cases.
        if fold.name == ALL or not listed or not all(path.is_file() for path in listed.values()):
            continue
        planned = set(split[int(fold.name)]["val"]) if int(fold.name) < len(split) else set()
        current = planned if planned and planned <= listed.keys() and not planned & trained else set(listed)
        reasons = {
            "that it trained on": listed.keys() & trained,
            "from an earlier run": listed.keys() - current - trained,
            "that another fold validated too, under another split": (current - trained) & assigned,
        }
        notes += [
            f"Fold {fold.name}: left out {len(cases)} cases {reason}, such as {min(cases)}."
            for reason, cases in reasons.items()
            if cases
        ]
        if kept := current - trained - assigned:
            masks[fold.name] = [listed[case] for case in sorted(kept)]
            assigned |= kept
    return masks, notes
