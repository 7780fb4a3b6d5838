"""The files that describe all masks of an output directory: the tables, the review page and dataset.json."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import atomic_write, read_json, write_csv, write_json, write_text
from wmcg_nnunet.images.files import SUFFIX
from wmcg_nnunet.inference.measurements import VOLUME_COLUMNS, flatten_volume_rows
from wmcg_nnunet.inference.records import Record, RecordStore
from wmcg_nnunet.inference.review.listing import REVIEW_COLUMNS, list_review_rows, render_review_page
from wmcg_nnunet.inference.review.schema import Review
from wmcg_nnunet.results.models import get_label_groups

VOLUMES_FILE = "volumes.csv"
PROVENANCE_FILE = "provenance.csv"
DATASET_FILE = "dataset.json"
REVIEW_FILE = "review.csv"
REVIEW_PAGE = "review.html"
OVERLAY_PATTERN = "{}.png"
CASE_VOLUMES_PATTERN = "{}_volumes.csv"
TABLE_COLUMNS = {
    VOLUMES_FILE: VOLUME_COLUMNS,
    PROVENANCE_FILE: ("case", "file", "source", "model"),
    REVIEW_FILE: REVIEW_COLUMNS,
}
SUMMARY_FILES = (*TABLE_COLUMNS, REVIEW_PAGE)
LabelGroups = dict[str, list[int]]


def _read_label_groups(path: Path) -> LabelGroups | None:
    """Return None unless `path` is an nnU-Net dataset.json."""
    try:
        return get_label_groups(read_json(path))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _require_same_labels(path: Path, existing: LabelGroups, expected: LabelGroups) -> None:
    for name in {**expected, **existing}:
        existing_values = sorted(existing.get(name, []))
        expected_values = sorted(expected.get(name, []))
        if existing_values != expected_values:
            raise InputError(
                f"{path} has other labels than this model: {name!r} is {existing_values or 'absent'} there and "
                f"{expected_values or 'absent'} in the model. One dataset.json describes all masks of a directory, so "
                "choose another output directory."
            )


def reserve_labels(records: RecordStore, label_groups: LabelGroups) -> None:
    """Refuse a directory whose masks differ from `label_groups`. Remove a dataset.json that no mask needs."""
    directory = records.directory
    for record in records.find_masks():
        recorded = {row["organ"]: list(map(int, row["label"].split())) for row in record.volumes}
        _require_same_labels(directory / record.name, recorded, label_groups)
    described = _read_label_groups(directory / DATASET_FILE)
    if described is None or described == label_groups:
        return
    # A mask that was renamed has no record.
    has_masks = any(SUFFIX.search(path.name) or path.suffix == ".dcm" for path in directory.glob("[!.]*"))
    if has_masks or not records.is_unedited(DATASET_FILE):
        _require_same_labels(directory / DATASET_FILE, described, label_groups)
    else:
        (directory / DATASET_FILE).unlink()


def _write_summary(records: RecordStore, name: str, save: Callable[[Path], object]) -> None:
    with atomic_write(records.directory / name) as temporary_path:
        save(temporary_path)
        records.require_replaceable(name)
        records.save(Record(name), temporary_path)


def _write_table(records: RecordStore, name: str, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        _write_summary(records, name, partial(write_csv, rows=rows))
    elif (records.directory / name).exists():
        header = ",".join(TABLE_COLUMNS[name]) + "\r\n"
        _write_summary(records, name, lambda path: path.write_bytes(header.encode()))


def _write_reviews(records: RecordStore, reviews: dict[str, Review]) -> None:
    _write_table(records, REVIEW_FILE, list_review_rows(reviews))
    if reviews:
        overlays = {case_name: records.directory / OVERLAY_PATTERN.format(case_name) for case_name in reviews}
        _write_summary(records, REVIEW_PAGE, partial(write_text, text=render_review_page(reviews, overlays)))
    else:
        records.remove_if_unedited(REVIEW_PAGE)


def write_summaries(
    records: RecordStore, dataset_json: dict[str, Any] | None, attempted_cases: set[str]
) -> dict[str, Review]:
    """Rebuild the summaries from the masks on disk, and remove a case's volumes if they describe no mask there.

    `dataset_json` is None if this run wrote no mask. Return the review of each unedited mask.
    """
    masks = records.find_masks()
    unedited = {record.volumes[0]["case"]: record for record in masks if records.is_current(record)}
    volumes = {case_name: record.volumes for case_name, record in unedited.items()}
    provenance = sorted(
        (record.volumes[0]["case"], record.name, record.source.description, record.model.description)
        for record in masks
    )
    for case_name in (attempted_cases | {row[0] for row in provenance}) - volumes.keys():
        records.remove_if_unedited(CASE_VOLUMES_PATTERN.format(case_name))
    volume_rows = [row for case_name in sorted(volumes) for row in volumes[case_name]]
    _write_table(records, VOLUMES_FILE, flatten_volume_rows(volume_rows))
    _write_table(
        records, PROVENANCE_FILE, [dict(zip(TABLE_COLUMNS[PROVENANCE_FILE], row, strict=True)) for row in provenance]
    )
    is_replaceable = records.is_unedited(DATASET_FILE) or not (records.directory / DATASET_FILE).exists()
    if dataset_json is not None and is_replaceable:
        _write_summary(records, DATASET_FILE, partial(write_json, content=dataset_json))
    reviews = {case_name: record.review for case_name, record in unedited.items() if record.review}
    _write_reviews(records, reviews)
    return reviews
