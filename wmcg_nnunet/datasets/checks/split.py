"""Checks splits_final.json against the cases that exist."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

from wmcg_nnunet.datasets.checks.problems import Problem
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.results.splits import SPLITS, read_split


def check_split(directory: Path, cases: Sequence[str]) -> Iterator[Problem]:
    """Check the split in `directory`, if it has one."""
    path = directory / SPLITS
    try:
        folds = read_split(directory)
    except InputError as error:
        yield Problem(str(error))
        return
    if not folds:
        return
    named = {case for fold in folds for case in (*fold["train"], *fold["val"])}
    if unused := tuple(sorted(set(cases) - named)):
        message = (
            f"These {len(unused)} cases are in no fold of {path}, so training leaves them out. To use them, add them "
            "to it, or delete it and retrain every fold."
        )
        yield Problem(message, unused, is_error=False)
    if unknown := tuple(sorted(named - set(cases))):
        closest = get_close_matches(unknown[0], cases, 1)
        hint = f" The closest to {unknown[0]!r} is {closest[0]!r}." if closest else ""
        yield Problem(f"{path} names these cases, which do not exist. Correct or remove the names.{hint}", unknown)
    for index, fold in enumerate(folds):
        if not fold["train"] or not fold["val"]:
            yield Problem(f'Fold {index} of {path} needs a case in both "train" and "val". Fold "all" uses every case.')
        if leaked := tuple(sorted(set(fold["train"]) & set(fold["val"]))):
            yield Problem(f'Fold {index} of {path} validates on its training cases. Remove them from "val".', leaked)
        if repeated := tuple(case for case, count in Counter(fold["val"]).items() if count > 1):
            yield Problem(f'Fold {index} of {path} repeats these cases in "val". List each once.', repeated)
