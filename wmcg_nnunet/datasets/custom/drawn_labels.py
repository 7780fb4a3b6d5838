"""Decides for each case and label whether it was not drawn, or drawn and possibly absent."""

from collections import defaultdict
from collections.abc import Sequence

from wmcg_nnunet.datasets.custom.annotations import AnnotatedCase, StructureIndex
from wmcg_nnunet.datasets.custom.messages import MessageLog, format_case_counts
from wmcg_nnunet.datasets.custom.names import get_name_key, matches_pattern
from wmcg_nnunet.datasets.custom.rules import Missing, StructureRules
from wmcg_nnunet.errors import format_suggestion
from wmcg_nnunet.images.label_lists import IGNORE

REMOVED_VOXELS = "The voxels of a structure in the column not_drawn were removed"
MISSING_FILE = "A structure has no mask file or segment, so it counts as not drawn"
MISSING_VALUE = "A label map lacks a structure, and cannot tell why, so it counts as drawn and absent"
EMPTY_STRUCTURE = "A mask or segment is empty, so it counts as drawn and absent"
INCOMPLETE_MERGE = "A part of a merged structure is missing, so the whole counts as not drawn, and was removed"
ABSENT_FIX = " If it is absent, enter it in the case list's column absent, or pass --missing absent."
FIXES = {
    MISSING_FILE: ABSENT_FIX,
    MISSING_VALUE: " If it was not drawn, enter it in the case list's column not_drawn, or pass --missing not-drawn.",
    EMPTY_STRUCTURE: " If it was not drawn, enter it in the case list's column not_drawn.",
    INCOMPLETE_MERGE: ABSENT_FIX,
}


class DrawnLabelResolver:
    """Fills in the `drawn` labels of every case, and reports each assumption that this takes."""

    def __init__(
        self, cases: Sequence[AnnotatedCase], index: StructureIndex, rules: StructureRules, log: MessageLog
    ) -> None:
        self._cases = [case for case in cases if not case.record.errors]
        self._parts_by_label = index.parts_by_label
        self._names = index.names | {get_name_key(name): name for name in index.parts_by_label}
        self._rules = rules
        self._log = log
        self._assumptions: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        # Structures that one case has both of are not two spellings of one structure.
        self._companions: dict[str, set[str]] = defaultdict(set)
        for keys in {frozenset(case.sources) for case in cases}:
            for key in keys:
                self._companions[key] |= keys

    def _resolve_declarations(self, case: AnnotatedCase, column: str) -> set[str]:
        """Return the keys of the structures and labels that the case list has in `column`."""
        keys = set()
        for pattern in getattr(case.entry, column):
            matches = {key for key, name in self._names.items() if matches_pattern(name, pattern)}
            if not matches:
                message = f"The column {column} has {pattern!r}, which matches no structure."
                self._log.add_error(f"{message} {format_suggestion(pattern, self._names.values())}", case.entry.name)
            keys |= matches
        return keys

    def _counts_as_absent(self, case: AnnotatedCase, part: str) -> bool:
        if self._rules.missing:
            return self._rules.missing == Missing.absent
        return part in case.possible_sources

    def _list_missing_parts(self, case: AnnotatedCase, name: str) -> set[str]:
        """Return the parts of a merged label that `case` lacks."""
        parts = self._parts_by_label[name] if self._rules.is_merged(name) else set()
        companions = {key for part in parts & case.sources.keys() for key in self._companions[part]}
        return (parts & companions) - case.sources.keys()

    def _decide_label(self, case: AnnotatedCase, name: str, not_drawn: set[str], absent: set[str]) -> tuple[bool, str]:
        """Return whether the label `name` was drawn in `case`, and the assumption behind that, if any."""
        parts = self._parts_by_label[name]
        keys = {get_name_key(name), *parts}
        listed = parts & case.sources.keys()
        present = {part for part in listed if case.has_voxels(case.sources[part])}
        if present and (get_name_key(name) in absent or present & absent):
            self._log.add_error(f"The column absent has {name}, which has voxels. Correct the row.", case.entry.name)
        if keys & not_drawn:
            return False, REMOVED_VOXELS if present else ""
        if not all(self._counts_as_absent(case, part) for part in self._list_missing_parts(case, name) - absent):
            return False, INCOMPLETE_MERGE
        if present or keys & absent or self._rules.missing == Missing.absent:
            return True, ""
        if listed:
            return True, EMPTY_STRUCTURE
        if self._rules.missing == Missing.not_drawn:
            return False, ""
        return (True, MISSING_VALUE) if parts & case.possible_sources else (False, MISSING_FILE)

    def _resolve_case(self, case: AnnotatedCase) -> None:
        not_drawn = self._resolve_declarations(case, "not_drawn")
        absent = self._resolve_declarations(case, "absent")
        if not_drawn & absent:
            self._log.add_error("A structure is in both not_drawn and absent. Correct the row.", case.entry.name)
        if not case.entry.labels and not absent:
            return
        for name, parts in self._parts_by_label.items():
            listed = parts & case.sources.keys()
            if name == IGNORE:
                is_drawn, assumption = bool(listed), ""
            else:
                is_drawn, assumption = self._decide_label(case, name, not_drawn, absent)
            if is_drawn:
                case.drawn[name] = {index for part in listed for index in case.sources[part]}
            if assumption:
                self._assumptions[assumption][name].append(case.entry.name)

    def resolve(self) -> None:
        for case in self._cases:
            self._resolve_case(case)
        label_map_cases = {case.entry.name for case in self._cases if case.label_maps}
        for assumption, cases_by_name in self._assumptions.items():
            if assumption == MISSING_VALUE and label_map_cases == set().union(*cases_by_name.values()):
                self._log.add_error(
                    f"No label map has every structure, so they may be partly labeled. They lack "
                    f"{format_case_counts(cases_by_name)}. Pass --missing not-drawn or --missing absent, or fill in "
                    "the case list's columns not_drawn and absent."
                )
            else:
                self._log.add_structure_warning(assumption, cases_by_name, FIXES.get(assumption, ""))
