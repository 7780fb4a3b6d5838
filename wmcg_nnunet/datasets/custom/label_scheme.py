"""Numbers the labels, turns nested ones into nnU-Net's regions, and resolves the other overlaps by priority."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from wmcg_nnunet.datasets.custom.annotations import AnnotatedCase, StructureIndex
from wmcg_nnunet.datasets.custom.messages import MessageLog, format_names
from wmcg_nnunet.datasets.custom.names import get_name_key, get_sort_key
from wmcg_nnunet.datasets.custom.rules import StructureRules
from wmcg_nnunet.images.label_lists import BACKGROUND, IGNORE

MIN_NESTED_FRACTION = 0.9  # of a label's volume, in the cases where both labels are drawn
MIN_IDENTICAL_FRACTION = 0.99


def _list_combination_labels(case: AnnotatedCase) -> list[set[str]]:
    """Return the labels of each of the case's combinations of structures."""
    labels_by_index = defaultdict(list)
    for name, indices in case.drawn.items():
        for index in indices:
            labels_by_index[index].append(name)
    return [{name for index in indices for name in labels_by_index[index]} for indices in case.record.combinations]


@dataclass(frozen=True)
class LabelScheme:
    ids: dict[str, int]  # of the voxels that each label does not yield to another. The ignore label is the last.
    containers: dict[str, set[str]]  # the labels that each label is nested in
    priority: list[str]  # the first one gets the voxels of an overlap

    @property
    def groups(self) -> dict[str, list[int]]:
        """The ids of each label except the ignore label. A region precedes those within it, as nnU-Net requires."""
        names = sorted(self.containers, key=lambda name: (len(self.containers[name]), self.ids[name]))
        return {
            name: sorted(self.ids[other] for other in names if other == name or name in self.containers[other])
            for name in names
        }

    def assign_ids(self, case: AnnotatedCase) -> tuple[int, ...]:
        """Return the label id of each of the case's combinations of structures."""
        ranks = {name: rank for rank, name in enumerate([IGNORE, *self.priority])}
        label_ids = []
        for names in _list_combination_labels(case):
            innermost = names.difference(*(self.containers.get(name, ()) for name in names))
            label_ids.append(self.ids[min(innermost, key=ranks.__getitem__)] if innermost else 0)
        return tuple(label_ids)

    def list_undrawn_labels(self, case: AnnotatedCase) -> list[str]:
        return [name for name in self.ids if name != IGNORE and name not in case.drawn]

    def create_json_entries(self) -> dict[str, Any]:
        """Return the entries of dataset.json that describe the labels."""
        groups = self.groups
        labels = {BACKGROUND: 0} | {name: ids if len(ids) > 1 else ids[0] for name, ids in groups.items()}
        entries: dict[str, Any] = {"labels": labels | ({IGNORE: self.ids[IGNORE]} if IGNORE in self.ids else {})}
        if any(self.containers.values()):
            entries["regions_class_order"] = [self.ids[name] for name in groups]
        return entries


class _OverlapStatistics:
    """The volumes of the labels and of their pairwise overlaps, in mL."""

    def __init__(self, cases: Sequence[AnnotatedCase]) -> None:
        self.overlaps: dict[tuple[str, str], float] = defaultdict(float)
        self._volumes: list[tuple[Collection[str], dict[str, float]]] = []  # with each case's drawn labels
        for case in cases:
            volumes: dict[str, float] = defaultdict(float)
            for names, voxel_count in zip(_list_combination_labels(case), case.record.voxel_counts, strict=True):
                volume = voxel_count * case.record.voxel_milliliters
                for name in names if voxel_count else ():
                    volumes[name] += volume
                for first, second in permutations(names - {IGNORE} if voxel_count else (), 2):
                    self.overlaps[first, second] += volume
            self._volumes.append((case.drawn.keys(), dict(volumes)))

    def compute_mean_volume(self, name: str) -> float:
        present = [volumes[name] for _, volumes in self._volumes if name in volumes]
        return sum(present) / max(len(present), 1)

    def compute_inside_fraction(self, inner: str, outer: str) -> float:
        if (inner, outer) not in self.overlaps:
            return 0
        return self.overlaps[inner, outer] / sum(
            volumes.get(inner, 0) for drawn, volumes in self._volumes if outer in drawn
        )


def _find_containers(largest_first: list[str], statistics: _OverlapStatistics) -> dict[str, set[str]]:
    containers: dict[str, set[str]] = {}
    for name in largest_first:
        direct = [
            other for other in containers if statistics.compute_inside_fraction(name, other) >= MIN_NESTED_FRACTION
        ]
        containers[name] = set(direct).union(*(containers[other] for other in direct))
    return containers


def _describe_overlaps(scheme: LabelScheme, statistics: _OverlapStatistics) -> Iterator[str]:
    overlaps = []
    if nested := [f"{name} in {' and '.join(sorted(outer))}" for name, outer in scheme.containers.items() if outer]:
        yield f"Nested structures became regions: {format_names(nested)}. To prevent that, pass --no-regions."
    for (first, second), volume in sorted(statistics.overlaps.items(), key=lambda item: (-item[1], item[0])):
        if scheme.priority.index(first) > scheme.priority.index(second):
            continue
        fractions = statistics.compute_inside_fraction(first, second), statistics.compute_inside_fraction(second, first)
        if min(fractions) >= MIN_IDENTICAL_FRACTION:
            yield f"{first} and {second} have almost the same voxels. If they are one structure, use --rename."
        if second not in scheme.containers[first] and first not in scheme.containers[second]:
            overlaps.append(f"{first} over {second} ({volume:.3g} mL)")
    if overlaps:
        yield (f"Overlaps follow --priority, and otherwise go to the smaller structure: {format_names(overlaps)}.")


def create_label_scheme(
    cases: Sequence[AnnotatedCase], index: StructureIndex, rules: StructureRules, log: MessageLog
) -> LabelScheme:
    """Number the labels in the order of a label list or else of --keep, and the others alphabetically."""
    statistics = _OverlapStatistics(cases)
    ordered_keys = [*index.label_order, *map(get_name_key, rules.keep)]

    def get_order_key(name: str) -> tuple[int, object]:
        keys = {get_name_key(name), *index.parts_by_label[name]}
        ranks = (rank for rank, key in enumerate(ordered_keys) if key in keys)
        return next(ranks, len(ordered_keys)), get_sort_key(name)

    drawn_names = {name for case in cases for name in case.drawn}
    names = sorted(sorted(drawn_names - {IGNORE}), key=get_order_key)
    largest_first = sorted(names, key=statistics.compute_mean_volume, reverse=True)
    containers = {name: set[str]() for name in names}
    if rules.allows_regions:
        containers = _find_containers(largest_first, statistics)
    ids = {name: label_id for label_id, name in enumerate([*names, *drawn_names & {IGNORE}], 1)}
    smallest_first = largest_first[::-1]
    scheme = LabelScheme(ids, containers, sorted(smallest_first, key=rules.get_priority))
    for message in _describe_overlaps(scheme, statistics):
        log.add_warning(message)
    return scheme
