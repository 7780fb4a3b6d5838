"""Identifies the structures of all cases by name, and determines the dataset's labels."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from wmcg_nnunet.datasets.custom.case_list import CaseEntry
from wmcg_nnunet.datasets.custom.messages import MessageLog, format_names
from wmcg_nnunet.datasets.custom.names import get_name_key
from wmcg_nnunet.datasets.custom.reading import Structure
from wmcg_nnunet.datasets.custom.rules import StructureRules, list_value_names
from wmcg_nnunet.datasets.custom.staging import CaseRecord
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.label_lists import IGNORE, find_label_list


@dataclass
class AnnotatedCase:
    """A case whose structures are keyed by get_name_key."""

    entry: CaseEntry
    record: CaseRecord
    # For each structure that its files list, the indices in `record.structures`. They need not have any voxel.
    sources: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    possible_sources: set[str] = field(default_factory=set)  # that its label map could hold, and does not
    drawn: dict[str, set[int]] = field(default_factory=dict)  # the same as `sources`, by final name

    @property
    def label_maps(self) -> set[Path]:
        return {item.path for item in self.record.structures if item.value is not None or not item.name}

    @property
    def is_labeled(self) -> bool:
        return bool(self.drawn.keys() - {IGNORE})

    @property
    def is_training_case(self) -> bool:
        return self.is_labeled and not self.entry.is_test

    @property
    def listed_labels(self) -> list[str]:
        """The drawn labels that its files have, as opposed to those that are only declared absent."""
        return [name for name, indices in self.drawn.items() if indices]

    def has_voxels(self, indices: set[int]) -> bool:
        pairs = zip(self.record.combinations, self.record.voxel_counts, strict=True)
        return any(count and not indices.isdisjoint(combination) for combination, count in pairs)


def _get_default_name(value: float) -> str:
    return f"label_{value:g}"


def _find_binary_keys(cases: Sequence[AnnotatedCase]) -> set[str]:
    """Return the names whose files have one nonzero value in most cases, and so are masks in the others too."""
    files = {
        (item.path, get_name_key(item.name), item.value is None) for case in cases for item in case.record.structures
    }
    counts = Counter((key, is_binary) for _, key, is_binary in files if key)
    return {key for key, _ in counts if counts[key, True] > counts[key, False]}


@dataclass(frozen=True)
class StructureIndex:
    parts_by_label: dict[str, set[str]]  # the keys of the structures that each label consists of
    names: dict[str, str]  # of every structure in the sources, by key
    label_order: list[str]  # the keys that a label list has, in the order of their values


class StructureIdentifier:
    def __init__(self, cases: Sequence[AnnotatedCase], rules: StructureRules, log: MessageLog) -> None:
        self._cases = cases
        self._rules = rules
        self._log = log
        self._spellings: dict[str, Counter[str]] = defaultdict(Counter)
        self._find_value_names = cache(self._read_value_names)
        self._get_final_name = cache(rules.get_final_name)
        self._binary_keys = _find_binary_keys(cases)
        self._unnamed_values: set[float] = set()
        self._warned_cases: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._label_order: list[str] = []

    def _read_value_names(self, directory: Path) -> Mapping[str, Sequence[int]]:
        if self._rules.value_names:
            return self._rules.label_values
        try:
            label_list = find_label_list([directory, directory.parent])
        except InputError as error:
            self._log.add_error(str(error))
            return {}
        return list_value_names(label_list) if label_list else {}

    def _name_value(self, case: AnnotatedCase, structure: Structure, value: float) -> list[str]:
        """Return the structures that a label map's `value` is part of."""
        value_names = self._find_value_names(structure.path.parent)
        binary_name = self._rules.binary_name
        if binary_name and get_name_key(structure.name) in ("", get_name_key(binary_name)):
            if sum(other.path == structure.path for other in case.record.structures) > 1:
                self._log.add_warning(f"Several nonzero values were all taken as {binary_name}.", case.entry.name)
            return [binary_name]
        key = get_name_key(structure.name)
        if key in self._binary_keys:
            self._log.add_warning(f"Several nonzero values were all taken as {structure.name}.", case.entry.name)
            return [structure.name]
        if key and (not value_names or key in map(get_name_key, value_names)):
            if self._get_final_name(structure.name):
                self._log.add_error(
                    f"The file of {structure.name!r} is ambiguous, because it has several nonzero values. Name them, "
                    f"as in --labels liver=1,tumor=2. If they are all one structure, pass --labels '{structure.name}'. "
                    "If the file is not needed, use --drop.",
                    case.entry.name,
                )
            return [structure.name]
        if names := [name for name, values in value_names.items() if value in values]:
            return names
        name = _get_default_name(value)
        if self._get_final_name(name) == name:
            self._unnamed_values.add(value)
            if value_names:
                self._log.add_error(
                    f"The label map has the value {value:g}, which has no name. Add it to --labels, or pass --drop "
                    f"{name}.",
                    case.entry.name,
                )
        return [name]

    def _add_spelling(self, name: str) -> str:
        self._spellings[get_name_key(name)][name.strip()] += 1
        return get_name_key(name)

    def _identify_sources(self, case: AnnotatedCase) -> None:
        for index, structure in enumerate(case.record.structures):
            if structure.value is not None:
                names = self._name_value(case, structure, structure.value)
            else:  # a segment, a mask, or an empty label map
                names = list(filter(None, [structure.name or self._rules.binary_name]))
            for name in names:
                case.sources[self._add_spelling(name)].add(index)
            if any(map(self._get_final_name, names)):
                if structure.problem:
                    self._log.add_error(structure.problem, case.entry.name)
                if structure.warning:
                    self._warned_cases[structure.warning][names[0]].append(case.entry.name)
        for key, indices in case.sources.items():
            paths = sorted({case.record.structures[index].path for index in indices})
            if len(paths) > 1 and self._get_final_name(self._get_spelling(key)):
                self._log.add_error(
                    f"The labels are ambiguous: {paths[0]} and {paths[1]} have the same structure. Keep one in the "
                    "case list.",
                    case.entry.name,
                )

    def _find_possible_sources(self, case: AnnotatedCase, default_names: list[str]) -> None:
        for path in sorted(case.label_maps) if not self._rules.binary_name else ():
            value_names = self._find_value_names(path.parent)
            ordered_names = sorted(value_names, key=lambda name: min(value_names[name]))
            self._label_order += [key for key in map(get_name_key, ordered_names) if key not in self._label_order]
            case.possible_sources |= set(map(self._add_spelling, value_names or default_names)) - case.sources.keys()

    def _get_spelling(self, key: str) -> str:
        """Return the most frequent spelling of a structure."""
        counts = self._spellings[key]
        return min(counts, key=lambda name: (-counts[name], name))

    def _check_unnamed_values(self, default_names: list[str]) -> None:
        if not self._unnamed_values or self._rules.label_values:
            return
        unnamed_keys = set(map(get_name_key, map(_get_default_name, self._unnamed_values)))
        other_names = [
            self._get_spelling(key) for key in self._spellings.keys() - set(map(get_name_key, default_names))
        ]
        is_binary = all(len(case.sources.keys() & unnamed_keys) <= 1 for case in self._cases)
        values = format_names([f"{value:g}" for value in sorted(self._unnamed_values)])
        subject = f"The label maps have values without a name ({values})"
        if is_binary and len(unnamed_keys) > 1:
            self._log.add_error(
                f"{subject}, and each has only one. If they are one structure, name it, as in --labels liver. "
                "Otherwise, name each, as in --labels liver=1,tumor=2."
            )
        elif any(map(self._get_final_name, other_names)):
            self._log.add_error(f"{subject}, unlike the other structures. Name them, as in --labels liver=1,tumor=2.")
        else:
            self._log.add_warning(f"{subject}. Name them, as in --labels liver=1,tumor=2.")

    def _select_labels(self) -> Iterator[tuple[str, set[str]]]:
        """Yield the name and the parts of each label that has voxels in some case."""
        final_names = {key: self._get_final_name(self._get_spelling(key)) for key in sorted(self._spellings)}
        spellings = {get_name_key(name): name for name in filter(None, final_names.values())}
        empty_names = []
        for label_key, spelling in spellings.items():
            name = next((given for given in self._rules.given_names if get_name_key(given) == label_key), spelling)
            parts = {key for key, final in final_names.items() if final and get_name_key(final) == label_key}
            if any(case.has_voxels(case.sources[part]) for case in self._cases for part in parts & case.sources.keys()):
                yield IGNORE if label_key == IGNORE else name, parts
            else:
                empty_names.append(name)
        if empty_names:
            self._log.add_warning(f"No case has a voxel of {format_names(empty_names)}, so there is no such label.")

    def identify(self, skipped_names: Sequence[str]) -> StructureIndex:
        """Fill in the `sources` and the `possible_sources` of every case.

        Args:
            skipped_names: The names of the mask files that were not read, because the rules drop them.
        """
        for case in self._cases:
            self._identify_sources(case)
        values = {item.value for case in self._cases for item in case.record.structures if item.value is not None}
        default_names = [name for name in map(_get_default_name, values) if get_name_key(name) in self._spellings]
        for case in self._cases:
            self._find_possible_sources(case, default_names)
        self._check_unnamed_values(default_names)
        names = {get_name_key(name): name for name in skipped_names}
        names |= {key: self._get_spelling(key) for key in self._spellings}
        is_complete = not any(case.record.errors for case in self._cases)  # an unreadable file can have any structure
        for message in self._rules.list_unmatched_patterns(names.values()) if is_complete else ():
            self._log.add_error(message)
        for warning, cases_by_name in self._warned_cases.items():
            self._log.add_structure_warning(f"A structure {warning}", cases_by_name)
        if is_complete and self._rules.value_names and not any(case.label_maps for case in self._cases):
            self._log.add_warning("--labels names values, and there is no label map. To select structures, use --keep.")
        label_order = self._label_order or list(map(get_name_key, self._rules.label_values))
        return StructureIndex(dict(self._select_labels()), names, label_order)
