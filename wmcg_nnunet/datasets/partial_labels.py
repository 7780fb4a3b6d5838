"""Records which labels were not drawn in each case of a dataset. docs/partial-labels.md describes the record."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wmcg_nnunet.config.undrawn_labels import RECORD_KEY, UndrawnLabels


def write_undrawn_labels(
    raw_directory: Path, dataset_json: dict[str, Any], undrawn: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """Store `undrawn` in a copy of `dataset_json`, which the caller then saves.

    Args:
        raw_directory: The dataset's directory in nnUNet_raw. Error messages name it, and no file is written.
        dataset_json: The content of dataset.json.
        undrawn: For each case, the keys of "labels" that were not drawn in it. Other labels count as drawn, so a mask
            without one of them says that it is absent.

    Returns:
        The content of dataset.json with the record, or `dataset_json` itself if nothing is undrawn.

    Raises:
        InputError: If a name in `undrawn` is not a foreground label.
    """
    record = {case: list(names) for case, names in sorted(undrawn.items()) if names}
    if not record:
        return dataset_json
    result = dataset_json | {RECORD_KEY: record}
    UndrawnLabels.parse(result, raw_directory / "dataset.json")
    return result
