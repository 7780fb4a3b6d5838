"""The entry "undrawn_labels" of dataset.json, which lists the labels that were not drawn in each case.

Every planner copies dataset.json to nnUNet_preprocessed, so the entry reaches training without nnUNet_raw.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from wmcg_nnunet.errors import InputError, format_suggestion
from wmcg_nnunet.files import read_json

RECORD_KEY = "undrawn_labels"
CHECKSUM_KEY = "undrawn_labels_sha256"  # replaces the record in a model's dataset.json
WILDCARD = "*"
EXAMPLE = '{"case_01": ["kidney"], "lits_*": ["kidney", "spleen"]}'
MIN_KEY_SIMILARITY = 0.85


@dataclass(frozen=True)
class CaseAnnotation:
    """What the mask of one case says about each label. The default is a fully labeled case."""

    undrawn: dict[str, frozenset[int]] = field(default_factory=dict)  # the ids of each undrawn label or region
    # From each id that the mask cannot hold, to the id that its voxels have instead: 0, or an enclosing region's.
    merged_ids: dict[int, int] = field(default_factory=dict)

    def is_drawn(self, label_ids: int | Iterable[int]) -> bool:
        """Return whether the mask holds all voxels, and no others, of the label or region with `label_ids`."""
        ids = frozenset(label_ids if isinstance(label_ids, Iterable) else [label_ids])
        is_unchanged = all((source in ids) == (target in ids) for source, target in self.merged_ids.items())
        return is_unchanged and ids not in self.undrawn.values()

    def find_conflicts(self, mask_ids: Iterable[float]) -> list[str]:
        """Return the undrawn labels that a mask with the values `mask_ids` holds nevertheless."""
        conflicting_ids = self.merged_ids.keys() & set(mask_ids)
        return [name for name, ids in self.undrawn.items() if ids & conflicting_ids]


@dataclass(frozen=True)
class UndrawnLabels:
    """A parsed record. The default is that of a fully labeled dataset, and is false."""

    # A key is a case's name, or a pattern. nnU-Net writes the repr of a trainer's attributes to the model's debug.json.
    names_by_key: dict[str, list[str]] = field(default_factory=dict, repr=False)
    label_groups: dict[str, frozenset[int]] = field(default_factory=dict)  # of every foreground label

    @classmethod
    def parse(cls, dataset_json: dict[str, Any], path: Path) -> Self:
        """Return the record in `dataset_json`, the content of the file at `path`.

        Raises:
            InputError: If the record is malformed, names an unknown label, or is under a misspelled key.
        """
        for key in dataset_json.keys() - {RECORD_KEY, CHECKSUM_KEY}:
            if "undrawn" in key.lower() or get_close_matches(key.lower(), [RECORD_KEY], cutoff=MIN_KEY_SIMILARITY):
                raise InputError(f'{path}: The key {key!r} has no effect. Rename it to "{RECORD_KEY}", or remove it.')
        record = dataset_json.get(RECORD_KEY)
        if not record:
            return cls()
        if not isinstance(record, dict):
            raise InputError(f'{path}: "{RECORD_KEY}" must map cases to lists of labels, such as {EXAMPLE}.')
        label_groups = _parse_label_groups(dataset_json, path)
        names_by_key = {}
        for key, value in record.items():
            names = [value] if isinstance(value, str) else value
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise InputError(
                    f'{path}: "{RECORD_KEY}" must list quoted label names for {key!r}, as in {EXAMPLE}, got {value}.'
                )
            if unknown := [name for name in names if name not in label_groups]:
                raise InputError(
                    f'{path}: "{RECORD_KEY}" lists {unknown[0]!r} for {key!r}, which is not a foreground label in '
                    f'"labels". {format_suggestion(unknown[0], label_groups)}'
                )
            if names:
                names_by_key[key] = sorted(set(names))
        return cls(names_by_key, label_groups)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the record in the dataset.json at `path`. Unlike `parse`, this also rejects a repeated key."""
        content = read_json(path)
        if not isinstance(content, dict):
            return cls()
        record = cls.parse(content, path)
        if record and (repeated := list(_find_repeated_keys(path))):
            raise InputError(f"{path}: The key {repeated[0]!r} is repeated, so only its last value counts. Merge them.")
        return record

    def __bool__(self) -> bool:
        return bool(self.names_by_key)

    @cached_property
    def _patterns(self) -> list[str]:
        return [key for key in self.names_by_key if WILDCARD in key]

    def _match_keys(self, case: str) -> list[str]:
        patterns = [pattern for pattern in self._patterns if fnmatchcase(case, pattern)]
        return [case, *patterns] if case in self.names_by_key else patterns

    def find_unmatched_keys(self, cases: Iterable[str]) -> list[str]:
        """Return the names and patterns that match none of `cases`."""
        return sorted(self.names_by_key.keys() - {key for case in cases for key in self._match_keys(case)})

    def get_annotation(self, case: str) -> CaseAnnotation:
        """Return the annotation of `case`. It lacks the labels of every key that matches it."""
        names = {name for key in self._match_keys(case) for name in self.names_by_key[key]}
        undrawn = {name: ids for name, ids in self.label_groups.items() if name in names}
        return CaseAnnotation(undrawn, _compute_merged_ids(self.label_groups.values(), undrawn.values()))

    def compute_checksum(self) -> str:
        return hashlib.sha256(json.dumps(self.names_by_key, sort_keys=True).encode()).hexdigest()


def _parse_label_groups(dataset_json: dict[str, Any], path: Path) -> dict[str, frozenset[int]]:
    try:
        groups = {
            name: frozenset(int(float(part)) for part in (value if isinstance(value, list | tuple) else [value]))
            for name, value in dataset_json["labels"].items()
        }
    except (KeyError, AttributeError, TypeError, ValueError, OverflowError):
        raise InputError(f'{path}: "{RECORD_KEY}" needs "labels" to map names to ids, such as "liver": 1.') from None
    return {name: ids for name, ids in groups.items() if name != "ignore" and ids != {0}}


def _find_repeated_keys(path: Path) -> Iterator[str]:
    """Yield the repeated keys of the file's top level and of its record."""
    entries = json.loads(path.read_bytes(), object_pairs_hook=list)
    for pairs in (entries, dict(entries)[RECORD_KEY]):
        yield from (key for key, count in Counter(key for key, _ in pairs).items() if count > 1)


def _compute_merged_ids(groups: Collection[frozenset[int]], undrawn: Collection[frozenset[int]]) -> dict[int, int]:
    """An id belongs to the smallest region that has it. If that is undrawn, the next drawn one takes its voxels."""
    if not undrawn:
        return {}
    largest_first = sorted(groups, key=len, reverse=True)
    owners = {label_id: group for group in largest_first for label_id in group}
    drawn_owners = {label_id: group for label_id, group in owners.items() if group not in undrawn}
    merged_ids = {}
    for label_id in owners.keys() - drawn_owners.keys():
        enclosing = [(len(group), other_id) for other_id, group in drawn_owners.items() if label_id in group]
        merged_ids[label_id] = min(enclosing)[1] if enclosing else 0
    return merged_ids


def find_undrawn_labels(label_directory: Path) -> UndrawnLabels:
    """Return the record for the references in `label_directory`: that of the dataset.json in it, or else above it."""
    for directory in (label_directory, label_directory.absolute().parent):
        if (directory / "dataset.json").is_file():
            return UndrawnLabels.read(directory / "dataset.json")
    return UndrawnLabels()


def replace_with_checksum(dataset_json: dict[str, Any], record: UndrawnLabels) -> dict[str, Any]:
    """Return `dataset_json` as a model stores it: without the case names of `record`, because models are shared."""
    entries = {key: value for key, value in dataset_json.items() if key != RECORD_KEY}
    return entries | {CHECKSUM_KEY: record.compute_checksum()} if record else entries
