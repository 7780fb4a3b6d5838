"""The options that name, rename, merge and select structures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from wmcg_nnunet.datasets.custom.names import get_name_key, matches_pattern
from wmcg_nnunet.errors import InputError, format_suggestion
from wmcg_nnunet.images.label_lists import BACKGROUND, IGNORE, LabelList


def list_value_names(label_list: LabelList) -> dict[str, list[int]]:
    """Return the values of each name in a dataset.json, including its ignore label."""
    return label_list.label_groups | ({IGNORE: [label_list.ignore_label]} if label_list.ignore_label else {})


class Missing(StrEnum):
    """What it means that a case lacks a structure."""

    absent = "absent"
    not_drawn = "not-drawn"


@dataclass(frozen=True)
class StructureRules:
    """The names in `rename`, `merge`, `keep`, `drop` and `priority` are patterns, in which * stands for any text."""

    label_values: Mapping[str, Sequence[int]] = field(default_factory=dict)  # the names of a label map's values
    binary_name: str = ""  # the name of every nonzero value of a label map
    rename: Mapping[str, str] = field(default_factory=dict)  # from the old name to the new
    merge: Mapping[str, Sequence[str]] = field(default_factory=dict)  # from the new name to its parts
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()
    priority: Sequence[str] = ()
    missing: Missing | None = None
    allows_regions: bool = True

    @property
    def value_names(self) -> list[str]:
        return [self.binary_name] if self.binary_name else list(self.label_values)

    @property
    def given_names(self) -> list[str]:
        """The names that the user spelled, which take precedence over the spellings in files."""
        return [*self.merge, *self.rename.values(), *self.value_names]

    def get_new_name(self, name: str) -> str:
        return next((new for old, new in self.rename.items() if matches_pattern(name, old)), name)

    def get_final_name(self, name: str) -> str | None:
        """Return the label that the structure `name` becomes, or None if it is dropped."""
        new_name = self.get_new_name(name)
        merged_names = (merged for merged, parts in self.merge.items() if _matches_any([name, new_name], parts))
        final_name = next(merged_names, new_name)
        names = [name, new_name, final_name]
        is_dropped = _matches_any(names, self.drop) or get_name_key(final_name) == BACKGROUND
        return None if is_dropped or (self.keep and not _matches_any(names, self.keep)) else final_name

    def is_merged(self, final_name: str) -> bool:
        return get_name_key(final_name) in map(get_name_key, self.merge)

    def get_priority(self, final_name: str) -> int:
        """Return the index of `final_name` in `priority`, or its length if it is not listed."""
        matches = (index for index, pattern in enumerate(self.priority) if matches_pattern(final_name, pattern))
        return next(matches, len(self.priority))

    def list_unmatched_patterns(self, source_names: Iterable[str]) -> list[str]:
        """Return an error message for each pattern that matches none of `source_names` and none of their new names."""
        source_names = list(source_names)
        new_names = [*source_names, *map(self.get_new_name, source_names)]
        final_names = list(filter(None, map(self.get_final_name, source_names)))
        options = [
            ("--rename", self.rename, source_names),
            ("--merge", [part for parts in self.merge.values() for part in parts], new_names),
            ("--keep", self.keep, [*new_names, *self.merge]),
            ("--drop", self.drop, [*new_names, *self.merge]),
            ("--priority", self.priority, final_names),
        ]
        return [
            f"{option} has {pattern!r}, which matches no structure. {format_suggestion(pattern, names)}"
            for option, patterns, names in options
            for pattern in patterns
            if names and not _matches_any(names, [pattern])
        ]

    def __post_init__(self) -> None:
        if not all(map(get_name_key, [*self.rename.values(), *self.merge, *self.label_values])):
            raise InputError("A name in --labels, --rename or --merge is empty.")


def _matches_any(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(matches_pattern(name, pattern) for name in names for pattern in patterns)
