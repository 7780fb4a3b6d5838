"""Checks the labels and regions that dataset.json declares, and a mask's values against them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

MAX_LISTED_VALUES = 8
MAX_RECORDED_VALUES = 2**15  # more than any mask of labels has


def _parse_ids(value: Any) -> list[int] | None:
    """Return the ids of a label or region, or None if `value` is neither."""
    entries = value if isinstance(value, list) else [value]
    if entries and all(str(entry).removesuffix(".0").isdecimal() for entry in entries):
        return [int(float(entry)) for entry in entries]
    return None


def get_declared_ids(dataset_json: dict[str, Any]) -> set[int] | None:
    """Return every id that a mask may hold, or None if the labels cannot be parsed."""
    labels = dataset_json.get("labels")
    parsed = list(map(_parse_ids, labels.values())) if isinstance(labels, dict) else []
    if not parsed or None in parsed:
        return None
    return {0, *(label_id for ids in parsed for label_id in ids or ())}


def _find_fitting_order(regions: Sequence[set[int]]) -> list[int] | None:
    """Each region must paint an id that no later region contains."""
    candidates = [region.difference(*regions[index + 1 :]) for index, region in enumerate(regions)]
    if not all(candidates):
        return None
    order = [min(ids) for ids in candidates]
    return None if _find_misassigned_id(regions, order) else order


def _find_misassigned_id(regions: Sequence[set[int]], order: Sequence[int]) -> tuple[int, int] | None:
    """Return an id and what a perfect prediction would write for it, if the two lie in different regions."""
    for label_id in sorted(set().union(*regions)):
        membership = [label_id in region for region in regions]
        # nnU-Net paints the regions in order, so the last one wins.
        written_id = [value for value, is_member in zip(order, membership, strict=True) if is_member][-1]
        if [written_id in region for region in regions] != membership:
            return label_id, written_id
    return None


def _check_regions(regions: Sequence[set[int]], order: Any) -> Iterator[str]:
    fitting_order = _find_fitting_order(regions)
    fix = f"Set it to {fitting_order}."
    if fitting_order is None:
        fix = "List each region before those that it contains, and give each one an id that no later region has."
    ids = _parse_ids(order) if isinstance(order, list) else None
    if ids is None or len(ids) != len(regions):
        yield f"regions_class_order must hold one id for each of the {len(regions)} regions, got {order}. {fix}"
    elif misassigned := _find_misassigned_id(regions, ids):
        yield (
            f"regions_class_order {order} does not fit the regions: a perfect prediction would write label "
            f"{misassigned[0]} as {misassigned[1]}, which lies in other regions. {fix}"
        )


def check_declared_labels(dataset_json: dict[str, Any]) -> Iterator[str]:
    """Yield an error message for each fault of `labels` and `regions_class_order`."""
    labels: Any = dataset_json.get("labels")
    if get_declared_ids(dataset_json) is None:
        yield f'"labels" must map names to ids, such as {{"background": 0, "liver": 1}}, got {labels}.'
        return
    if labels.get("background") not in (0, "0"):
        yield '"labels" must hold "background": 0, in lower case.'
    id_sets = [set(_parse_ids(value) or ()) for name, value in labels.items() if name != "ignore"]
    regions = [ids for ids in id_sets if ids != {0}]
    if not regions:
        yield '"labels" must hold a label besides the background.'
        return
    ids = sorted({0}.union(*regions))
    if any(isinstance(value, list) and len(value) > 1 for value in labels.values()):
        yield from _check_regions(regions, dataset_json.get("regions_class_order"))
    elif ids[-1] >= len(ids):
        yield f'The ids in "labels" must be consecutive from 0, got {ids}. Renumber them, also in the masks.'
    if labels.get("ignore", ids[-1] + 1) != ids[-1] + 1 or not isinstance(labels.get("ignore", 0), int):
        yield f'The "ignore" label must be the number {ids[-1] + 1}, the highest id, got {labels["ignore"]!r}.'


def find_distinct_values(mask: np.ndarray) -> list[float]:
    """Return the distinct nonzero values of `mask`."""
    values = mask.ravel(order="K")
    # A mask consists of long runs, so only the values at their starts need sorting.
    run_starts = values[1:][values[1:] != values[:-1]]
    distinct = np.unique(np.concatenate([values[:1], run_starts]))
    return distinct[distinct != 0][:MAX_RECORDED_VALUES].astype(float).tolist()


def check_mask_values(values: Sequence[float], declared_ids: set[int] | None, name: str) -> Iterator[str]:
    """`name` is the subject of the error message."""
    if declared_ids is None:
        return
    undeclared = [value for value in values if value not in declared_ids]
    if not undeclared:
        return
    if not all(float(value).is_integer() for value in undeclared):
        yield f"{name} holds non-integer values. Resample masks by nearest neighbor, and preprocess again."
        return
    listed = ", ".join(f"{value:g}" for value in undeclared[:MAX_LISTED_VALUES])
    ellipsis = ", ..." if len(undeclared) > MAX_LISTED_VALUES else ""
    yield (
        f'{name} holds {listed}{ellipsis}, which "labels" in dataset.json does not declare. Relabel those voxels or '
        "declare the ids, and preprocess again."
    )
