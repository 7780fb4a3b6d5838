"""Reads and writes a dataset's split into training and validation cases."""

from pathlib import Path
from typing import TypedDict

import numpy as np

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json, write_json
from wmcg_nnunet.results.folds import ALL

SPLITS = "splits_final.json"
UPSTREAM_SEED = 12345
UPSTREAM_FOLD_COUNT = 5


class FoldCases(TypedDict):
    train: list[str]
    val: list[str]


def read_split(directory: Path) -> list[FoldCases]:
    """Return the folds of the split in a dataset's `directory`, or no folds if it has none."""
    path = directory / SPLITS
    if not path.is_file():
        return []
    folds = read_json(path)
    expected = '[{"train": ["case_1", "case_2"], "val": ["case_3"]}]'
    if not isinstance(folds, list) or not folds:
        raise InputError(f"{path} must hold a list of folds, such as {expected}.")
    for index, fold in enumerate(folds):
        parts = [fold.get(key) if isinstance(fold, dict) else None for key in ("train", "val")]
        if not all(isinstance(part, list) and all(isinstance(case, str) for case in part) for part in parts):
            raise InputError(f'Fold {index} of {path} must list quoted names in "train" and "val", as in {expected}.')
    return folds


def count_folds(preprocessed_dataset: Path) -> int:
    return len(read_split(preprocessed_dataset)) or UPSTREAM_FOLD_COUNT


def check_fold(preprocessed_dataset: Path, fold: int | str) -> None:
    """Reject a fold that the split lacks. nnU-Net would train it on a random split."""
    count = count_folds(preprocessed_dataset)
    if fold != ALL and fold not in range(count):
        raise InputError(f"There is no fold {fold}: the split has {count} folds. Use 0 to {count - 1}, or 'all'.")


def ensure_split(preprocessed_dataset: Path, cases: list[str]) -> None:
    """Write nnU-Net's default split if there is none. The write is atomic, because folds may start concurrently."""
    from nnunetv2.utilities.crossval_split import generate_crossval_split  # imports scikit-learn, which is slow

    if not (preprocessed_dataset / SPLITS).is_file():
        if len(cases) < UPSTREAM_FOLD_COUNT:
            raise InputError(
                f"{len(cases)} cases are too few for {UPSTREAM_FOLD_COUNT} folds. Train fold 'all', or write {SPLITS}."
            )
        write_json(
            preprocessed_dataset / SPLITS, generate_crossval_split(sorted(cases), UPSTREAM_SEED, UPSTREAM_FOLD_COUNT)
        )


def select_subset(cases: list[str], count: int | None, seed: int) -> list[str]:
    """Return `count` random cases, or all for None. With the same `seed`, a larger subset contains a smaller one."""
    if count is None:
        return cases
    if count > len(cases):
        raise InputError(f"num_training_cases is {count}, but this fold has {len(cases)} training cases. Lower it.")
    return sorted(np.random.default_rng(seed).permutation(sorted(cases))[:count].tolist())
