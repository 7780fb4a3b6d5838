"""Checks, from the headers alone, that the segment names of a report's Slicer files identify its labels."""

from dataclasses import dataclass
from pathlib import Path

from wmcg_nnunet.errors import InputError, format_suggestion
from wmcg_nnunet.evaluation.masks import LabelMapping, Structure, identify_segments
from wmcg_nnunet.evaluation.report.entries import ReportSource
from wmcg_nnunet.images.label_lists import BACKGROUND, IGNORE, LabelGroups, find_name, normalize_name
from wmcg_nnunet.images.slicer_reader import SegmentationHeader, read_segmentation_header


def _is_reserved(name: str) -> bool:
    return normalize_name(name) in (BACKGROUND, IGNORE)


@dataclass(frozen=True)
class _SegmentationFile:
    path: Path
    header: SegmentationHeader
    mapping: LabelMapping
    is_reference: bool

    def identify_segments(self, label_groups: LabelGroups) -> list[Structure]:
        structures = identify_segments(self.path, self.header, label_groups, self.mapping)
        return [structure for structure in structures if not _is_reserved(structure.name)]

    @property
    def is_named(self) -> bool:
        """Whether its segments are identified by their names alone."""
        return all(structure.is_named for structure in self.identify_segments({}))


class SegmentIndex:
    """The segments of every mask and reference in a report."""

    def __init__(self, entries: list[ReportSource], mappings: list[LabelMapping]) -> None:
        self._files: list[_SegmentationFile] = []
        self._has_label_maps = False
        for path in dict.fromkeys(pair.reference for entry in entries for pair in entry.pairs):
            self._add_file(path, {}, is_reference=True)
        for entry, mapping in zip(entries, mappings, strict=True):
            for pair in entry.pairs:
                self._add_file(pair.prediction, mapping, is_reference=False)
        self._check_mapped_names(mappings)

    def _add_file(self, path: Path, mapping: LabelMapping, is_reference: bool) -> None:
        if header := read_segmentation_header(path):
            self._files.append(_SegmentationFile(path, header, mapping, is_reference))
        elif mapping and all(isinstance(key, str) for key in mapping):
            raise InputError(f"--map has only segment names, but {path} has no segments. Map its ids, such as 5=6.")
        else:
            self._has_label_maps = True

    def _check_mapped_names(self, mappings: list[LabelMapping]) -> None:
        names = sorted({segment.name for file in self._files if file.mapping for segment in file.header.segments})
        for key in (key for mapping in mappings for key in mapping):
            if isinstance(key, str) and find_name(key, names) is None:
                hint = format_suggestion(key, names) if names else "Map ids, such as 5=6,7=11."
                raise InputError(f"--map names the segment {key!r}, which no mask has. {hint}")

    def has_only_named_masks(self, entry: ReportSource) -> bool:
        named_paths = {file.path for file in self._files if file.is_named}
        return all(pair.prediction in named_paths for pair in entry.pairs)

    def infer_label_groups(self) -> LabelGroups:
        """Return the label groups of a report that has no label list."""
        named_files = [file for file in self._files if file.is_named]
        if self._has_label_maps or len(named_files) < len(self._files):
            return _number_by_stored_values(named_files)
        names: dict[bool, list[str]] = {True: [], False: []}
        for file in named_files:
            names[file.is_reference] += [structure.name for structure in file.identify_segments({})]
        mask_names = set(names[False])
        return {name: [] for name in _drop_duplicates(names[True]) if find_name(name, mask_names)}

    def find_unlisted_names(self, label_groups: LabelGroups, known_groups: LabelGroups) -> list[str]:
        """Return the segment names that are not in `known_groups`. Reject a possible synonym of a scored label."""
        structures = [file.identify_segments(known_groups) for file in self._files]
        _check_groups_cover_segments(label_groups, [item for items in structures for item in items])
        unlisted = [[item.name for item in items if item.labels is None] for items in structures]
        names = _drop_duplicates([name for file_names in unlisted for name in file_names])
        candidates: LabelGroups = label_groups | {name: [] for name in names}
        contents = [
            {name for name, labels in candidates.items() if any(item.belongs_to(name, labels) for item in items)}
            for items in structures
        ]
        for name in names:
            # Two names in one file are different structures.
            distinct = set().union(*(content for content in contents if name in content))
            file = next(file for file, content in zip(self._files, contents, strict=True) if name in content)
            other_side = [
                content
                for other, content in zip(self._files, contents, strict=True)
                if other.is_reference != file.is_reference
            ]
            if synonyms := sorted(set(label_groups).union(*other_side) - distinct):
                raise InputError(
                    f"{file.path} has the segment {name!r}, which matches no label, and no segment for "
                    f"{', '.join(map(repr, synonyms))}. Rename the segment, give it an id with --organs '{name}=ID'"
                    + ("." if file.is_reference else f", or translate it with --map '{name}=ID'.")
                )
        return names


def _drop_duplicates(names: list[str]) -> list[str]:
    """Keep the first spelling of each name."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(normalize_name(name), name)
    return list(spellings.values())


def _number_by_stored_values(files: list[_SegmentationFile]) -> LabelGroups:
    """Pair segments with the ids of label maps by their values, which must be the same in every file."""
    label_groups: LabelGroups = {}
    for file in files:
        for segment in file.header.segments:
            if _is_reserved(segment.name):
                continue
            name = find_name(segment.name, label_groups) or segment.name
            labels = label_groups.setdefault(name, [segment.value or 1])
            if segment.layer or labels != [segment.value or 1] or list(label_groups.values()).count(labels) > 1:
                raise InputError(
                    f"The segment {segment.name!r} of {file.path} cannot be paired with a label id, since the segments "
                    "overlap or their values differ between files. Give the ids with --organs, such as liver=1,tumor=2."
                )
    return label_groups


def _check_groups_cover_segments(label_groups: LabelGroups, structures: list[Structure]) -> None:
    """Reject a label group that covers only a part of a segment, such as one id of a nested region."""
    regions = {frozenset(structure.labels): structure.name for structure in structures if structure.labels}
    for label_name, labels in label_groups.items():
        uncovered = set(labels).difference(*(region for region in regions if region <= set(labels)))
        for region, name in regions.items():
            if region & uncovered:
                raise InputError(
                    f"{label_name!r} has the ids {labels}, which cover only a part of the segment {name!r} with the "
                    f"ids {sorted(region)}. Select entire segments with --organs, or score NIfTI label maps."
                )
