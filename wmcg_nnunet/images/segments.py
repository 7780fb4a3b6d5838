"""Segments of a mask. With nnU-Net's regions, one segment spans several label values, and segments overlap."""

from dataclasses import dataclass
from itertools import count

import numpy as np


@dataclass(frozen=True)
class Segment:
    name: str
    labels: tuple[int, ...]  # its values in the mask
    value: int  # unique among the segments; it selects the color
    layer: int  # segments of one layer do not overlap


def create_segments(label_groups: dict[str, list[int]]) -> list[Segment]:
    """Return a segment for each label or region, in ascending order of value."""
    values: dict[str, int] = {}
    unused_values = count(max(map(max, label_groups.values())) + 1)
    # Smaller regions choose first, so each gets the label that distinguishes it from those inside it.
    for name in sorted(label_groups, key=lambda name: len(label_groups[name])):
        available_labels = set(label_groups[name]) - {0, *values.values()}
        values[name] = min(available_labels) if available_labels else next(unused_values)

    segments: list[Segment] = []
    for name in sorted(values, key=values.__getitem__):
        occupied = {segment.layer for segment in segments if set(segment.labels) & set(label_groups[name])}
        layer = next(index for index in count() if index not in occupied)
        segments.append(Segment(name, tuple(label_groups[name]), values[name], layer))
    return segments


def create_layer_lookup(segments: list[Segment]) -> np.ndarray:
    """Return (label, layer): the value of the segment that covers a mask's label in each layer, or 0."""
    label_count = max(max(segment.labels) for segment in segments) + 1
    layer_count = max(segment.layer for segment in segments) + 1
    lookup = np.zeros((label_count, layer_count), np.uint8 if segments[-1].value < 256 else np.int16)
    for segment in segments:
        lookup[list(segment.labels), segment.layer] = segment.value
    return lookup


def describe_labels(label_groups: dict[str, list[int]]) -> dict[int, str]:
    """Name each label value. One that is only a part of a region is named as that, such as "kidney without tumor"."""
    regions = {name: set(labels) for name, labels in label_groups.items()}
    names = {}
    for label in sorted(set().union(*regions.values()) - {0}):
        containing = [name for name, labels in regions.items() if label in labels]
        smallest = [name for name in containing if not any(regions[other] < regions[name] for other in containing)]
        common = set.intersection(*(regions[name] for name in smallest))
        overlapping = [name for name, labels in regions.items() if label not in labels and labels & common]
        excluded = [name for name in overlapping if not any(regions[name] < regions[other] for other in overlapping)]
        names[label] = " and ".join(smallest) + (f" without {', '.join(excluded)}" if excluded else "")
    return names
