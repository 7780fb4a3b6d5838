"""Decides which labels a report scores, and what each entry's label ids mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wmcg_nnunet.errors import InputError, format_suggestion
from wmcg_nnunet.evaluation.masks import LabelMapping
from wmcg_nnunet.evaluation.report.entries import ReportSource
from wmcg_nnunet.evaluation.report.segment_names import SegmentIndex
from wmcg_nnunet.images.label_lists import LabelGroups, LabelList, find_label_list, normalize_name, parse_label

ALL_MASK_DIRECTORIES = ""  # the key of a --map without a source name


@dataclass(frozen=True)
class Labeling:
    """The labels that one entry is scored on, and the translation of its ids."""

    label_groups: LabelGroups  # by the references' ids; a label without ids is known only as a segment name
    ignore_label: int | None = None
    mapping: LabelMapping = field(default_factory=dict)
    listed_groups: LabelGroups = field(default_factory=dict)  # of every label list, scored or not
    is_selection: bool = False  # whether --organs chose the labels; otherwise each unlisted id is scored too

    def is_averaged(self, label_name: str) -> bool:
        """Return whether the mean includes `label_name`. An unlisted id must not weigh as much as a listed label."""
        return bool(self.label_groups.get(label_name)) or not any(self.label_groups.values())

    @property
    def known_groups(self) -> LabelGroups:
        return self.label_groups | {
            name: ids for name, ids in self.listed_groups.items() if name not in self.label_groups
        }


def parse_mappings(texts: Sequence[str]) -> dict[str, LabelMapping]:
    """Parse and merge the values of --map, such as "5=6,7=11" or "NAME:liver=6", by source name."""
    mappings: dict[str, LabelMapping] = {}
    for text in texts:
        source_name, _, pairs = text.rpartition(":")
        mapping = mappings.setdefault(source_name.strip(), {})
        for pair in pairs.strip(", ").split(","):
            key_text, _, target_text = pair.partition("=")
            label = parse_label(key_text)
            target = parse_label(target_text)
            key = key_text.strip() if label is None else label
            if target is None or key == "" or (key == 0 and target != 0):
                raise InputError(
                    "--map takes the masks' foreground ids or segment names, and the references' ids, such as "
                    f"5=6,7=11, got {text!r}."
                )
            if mapping.setdefault(key, target) != target:
                raise InputError(f"--map translates {key!r} to both {mapping[key]} and {target}. Remove one.")
    return mappings


def _assign_mappings(entries: list[ReportSource], mappings: dict[str, LabelMapping]) -> list[LabelMapping]:
    names = [entry.name for entry in entries]
    if unknown := sorted(mappings.keys() - {ALL_MASK_DIRECTORIES, *names}):
        raise InputError(
            f"--map names {unknown[0]!r}, which is not in this report. {format_suggestion(unknown[0], names)}"
        )
    default = mappings.get(ALL_MASK_DIRECTORIES, {})
    if default and all(entry.model for entry in entries):
        raise InputError(f"--map applies to a model only with its name, as in --map '{names[0]}:5=6'.")
    return [mappings.get(entry.name) or ({} if entry.model else default) for entry in entries]


def _check_same_ids(label_list: LabelList, other_list: LabelList) -> None:
    """Reject a name with different ids in the two lists, and ids with different names."""
    for label_name, ids in label_list.label_groups.items():
        for other, other_ids in other_list.label_groups.items():
            if (normalize_name(label_name) == normalize_name(other)) != (set(ids) == set(other_ids)):
                if label_list.label_groups.get(other) == other_ids:  # a synonym within one list
                    continue
                raise InputError(
                    f"{label_list.source} has {label_name} as {ids}, and {other_list.source} has {other} as "
                    f"{other_ids}. Translate the ids with --map, or list the labels with --organs."
                )


def _is_renumbered(label_list: LabelList, selection: LabelList) -> bool:
    """Return whether --organs gives one of the list's names entirely different ids."""
    selected = {normalize_name(name): set(ids) for name, ids in selection.label_groups.items()}
    return any(
        selected.get(normalize_name(name), set(ids)).isdisjoint(ids) for name, ids in label_list.label_groups.items()
    )


def resolve_labelings(
    entries: list[ReportSource], labels: Path | None, selection: LabelList | None, mappings: dict[str, LabelMapping]
) -> list[Labeling]:
    """Return one labeling per entry.

    The labels come from the first available of `selection`, the references' list, an entry's list and segment names.
    """
    entry_mappings = _assign_mappings(entries, mappings)
    segments = SegmentIndex(entries, entry_mappings)
    reference_list = find_label_list([labels, labels.absolute().parent] if labels else [])
    label_lists = [reference_list] if reference_list else []
    for entry, mapping in zip(entries, entry_mappings, strict=True):
        entry_list = None if mapping else find_label_list([entry.directory])
        if entry_list is None:
            continue
        if label_lists and selection is None:
            if segments.has_only_named_masks(entry):  # they are matched by name, so their ids are irrelevant
                continue
            _check_same_ids(entry_list, label_lists[0])
        label_lists.append(entry_list)

    listed_groups: LabelGroups = {}
    for label_list in reversed(label_lists):
        if selection is None or not _is_renumbered(label_list, selection):
            listed_groups |= label_list.label_groups
    ignore_label = label_lists[0].ignore_label if label_lists else None
    if selection:
        label_groups = selection.label_groups
        is_selected = any(ignore_label in ids for ids in label_groups.values())
        ignore_label = selection.ignore_label or (None if is_selected else ignore_label)
    else:
        label_groups = label_lists[0].label_groups if label_lists else segments.infer_label_groups()
    known_groups = Labeling(label_groups, listed_groups=listed_groups).known_groups
    unlisted_names = segments.find_unlisted_names(label_groups, known_groups)
    if selection is None:
        label_groups = label_groups | {name: [] for name in unlisted_names}
    return [
        Labeling(label_groups, ignore_label, mapping, listed_groups, selection is not None)
        for mapping in entry_mappings
    ]
