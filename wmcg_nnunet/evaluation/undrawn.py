"""Checks references against their record of undrawn labels, for reports and robustness measurements."""

from collections.abc import Iterable
from pathlib import Path

from wmcg_nnunet.config.undrawn_labels import RECORD_KEY, CaseAnnotation, UndrawnLabels
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.slicer_reader import find_mask_files, get_case_name


def check_reference_ids(path: Path, ids: Iterable[float], annotation: CaseAnnotation) -> None:
    """Reject a reference that holds an undrawn label, since the record is then outdated or describes other files."""
    if names := annotation.find_conflicts(ids):
        raise InputError(
            f'{path} holds {", ".join(names)}, which "{RECORD_KEY}" in dataset.json lists as not drawn. Correct the '
            "record, or move these references away from that dataset.json."
        )


def describe_unmatched_keys(record: UndrawnLabels, label_directory: Path) -> list[str]:
    """Return a note on the keys of `record` that match no file in `label_directory`, if there are any."""
    if not record:
        return []
    keys = record.find_unmatched_keys(map(get_case_name, find_mask_files(label_directory).values()))
    if not keys:
        return []
    return [f'{len(keys)} keys of "{RECORD_KEY}" match no reference in {label_directory}, such as {keys[0]!r}.']
