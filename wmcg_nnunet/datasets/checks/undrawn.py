"""Checks the record of undrawn labels: its syntax, its cases, the masks, and its copy in nnUNet_preprocessed."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from wmcg_nnunet.config.undrawn_labels import CHECKSUM_KEY, RECORD_KEY, CaseAnnotation, UndrawnLabels
from wmcg_nnunet.datasets.checks.problems import Problem
from wmcg_nnunet.errors import InputError

RECORD_NAME = f'"{RECORD_KEY}" in dataset.json'


def parse_record(directory: Path, dataset_json: dict[str, Any]) -> UndrawnLabels:
    """Return the record of the dataset in `directory`, or an empty one if `check_record` rejects it."""
    try:
        return UndrawnLabels.parse(dataset_json, directory / "dataset.json")
    except InputError:
        return UndrawnLabels()


def check_record(path: Path, dataset_json: dict[str, Any]) -> Iterator[Problem]:
    """Check the syntax and the label names of the record in `dataset_json`, the content of the file at `path`."""
    if CHECKSUM_KEY in dataset_json and RECORD_KEY not in dataset_json:
        yield Problem(f"{path} is a model's copy, which lacks \"{RECORD_KEY}\". Restore the dataset's own file.")
    try:
        if UndrawnLabels.parse(dataset_json, path) and path.is_file():
            UndrawnLabels.read(path)
    except InputError as error:
        yield Problem(str(error))


def check_record_cases(record: UndrawnLabels, cases: Sequence[str]) -> Iterator[Problem]:
    """Check that each key of `record` matches a case, and that each case and each label has something to train on."""
    if not record or not cases:
        return
    if unmatched := tuple(record.find_unmatched_keys(cases)):
        closest = get_close_matches(unmatched[0], cases, 1)
        hint = f" The closest to {unmatched[0]!r} is {closest[0]!r}." if closest else ""
        yield Problem(f"{RECORD_NAME} has these keys, which match no case. Correct or remove them.{hint}", unmatched)
    drawn_names = {}
    for case in cases:
        annotation = record.get_annotation(case)
        drawn_names[case] = {name for name, ids in record.label_groups.items() if annotation.is_drawn(ids)}
    if unlabeled := tuple(case for case, names in drawn_names.items() if not names):
        yield Problem(f"{RECORD_NAME} leaves no label drawn. Remove these cases, or correct it.", unlabeled)
    if unused := sorted(record.label_groups.keys() - set().union(*drawn_names.values())):
        yield Problem(
            f"{RECORD_NAME} lists {', '.join(unused)} for every case, so the model could predict that anywhere. "
            'Correct it, or remove that from "labels".'
        )


def check_undrawn_values(values: Sequence[float], annotation: CaseAnnotation) -> Iterator[str]:
    """Check the distinct `values` of a case's mask against its `annotation`."""
    if names := annotation.find_conflicts(values):
        yield (
            f"The mask holds {', '.join(names)}, which {RECORD_NAME} lists as not drawn. Correct the record and plan "
            "again, or correct the mask and preprocess again."
        )


def compare_records(
    raw_directory: Path, raw_json: dict[str, Any], preprocessed_directory: Path, preprocessed_record: UndrawnLabels
) -> Iterator[Problem]:
    """Check that training reads the record that nnUNet_raw has. Only planning copies it."""
    raw_path = raw_directory / "dataset.json"
    if problems := list(check_record(raw_path, raw_json)):
        yield from problems
    elif parse_record(raw_directory, raw_json).names_by_key != preprocessed_record.names_by_key:
        yield Problem(
            f'{raw_path} has other "{RECORD_KEY}" than its copy in {preprocessed_directory}, which training reads. '
            "Copy it there, or plan again."
        )
