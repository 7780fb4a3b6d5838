"""Converts a directory or a case list of a user's own scans and labels into an nnU-Net raw dataset."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from wmcg_nnunet.datasets.custom.names import get_name_key
from wmcg_nnunet.datasets.custom.pipeline import DEFAULT_NAME, Conversion, ConversionResult
from wmcg_nnunet.datasets.custom.rules import Missing, StructureRules, list_value_names
from wmcg_nnunet.datasets.custom.work_directory import WorkDirectory
from wmcg_nnunet.datasets.custom.workers import choose_worker_count
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.label_lists import parse_label, read_label_list

CASE_LIST_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_DATASET_ID = 999


def _list_names(names: str | Sequence[str]) -> list[str]:
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]


def _parse_label_values(labels: Mapping[str, int | Sequence[int]]) -> dict[str, list[int]]:
    label_values = {}
    for name, value in labels.items():
        values = [parse_label(item) for item in (value if isinstance(value, list | tuple) else [value])]
        if values == [0]:
            continue
        if not all(values):
            raise InputError(f"--labels must give {name!r} positive integers, got {value!r}.")
        label_values[name] = list(filter(None, values))
    return label_values


def _check_arguments(source: Path, dataset_id: int, channels: list[str], name: str, jobs: int | None) -> None:
    if not source.exists():
        raise InputError(f"{source} does not exist. Pass a directory of scans and labels, or a CSV that lists them.")
    if not source.is_dir() and source.suffix.lower() not in CASE_LIST_SUFFIXES:
        raise InputError(
            f'SOURCE must be a directory or a CSV, got {source}. Extract an archive, or save a workbook as "CSV UTF-8".'
        )
    if not 1 <= dataset_id <= MAX_DATASET_ID:
        raise InputError(f"--id must be from 1 to {MAX_DATASET_ID}, got {dataset_id}.")
    keys = set(map(get_name_key, channels)) - {""}
    if not channels or len(keys) < len(channels):
        raise InputError(f"--channels must be distinct names, such as CT or T1,T2, got {','.join(channels)!r}.")
    if not re.fullmatch(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*", name):
        raise InputError(f"--name must consist of ASCII letters, digits, - and _, got {name!r}.")
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be at least 1, got {jobs}.")


def convert_custom(
    source: str | os.PathLike[str],
    dataset_id: int,
    channels: str | Sequence[str],
    *,
    name: str = DEFAULT_NAME,
    labels: str | os.PathLike[str] | Mapping[str, int | Sequence[int]] | None = None,
    rename: Mapping[str, str] | None = None,
    merge: Mapping[str, Sequence[str]] | None = None,
    keep: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    priority: str | Sequence[str] = (),
    missing: str | None = None,
    regions: bool = True,
    jobs: int | None = None,
) -> ConversionResult:
    """Convert scans and labels into a dataset in nnUNet_raw, as `wmcg convert custom` does.

    Structures are matched by name, whatever the letter case and separators. In a name, `*` stands for any text.

    Args:
        source: A directory, or a CSV with the columns case, patient, images and labels. It is not modified.
        dataset_id: The id of the dataset. An unchanged earlier conversion of the same images is replaced.
        channels: The channel names, such as "CT" or ["T1", "T2"]. The first channel defines the voxel grid.
        name: The dataset's name after its id.
        labels: The names of a label map's values, such as {"liver": 1, "kidneys": [2, 3]}; a dataset.json with them;
            or one name for every nonzero value. By default, a dataset.json next to the label maps' directory.
        rename: From a structure's name to its new name. Several names can be spellings of one structure.
        merge: From a new name to its parts. It counts as drawn in a case only if all its parts are.
        keep: The only structures to use.
        drop: Structures not to use.
        priority: Structures that get the voxels of an overlap, in descending priority. By default, the smaller does.
        missing: "absent" or "not-drawn": what it means that a case lacks a structure. By default, a missing mask or
            segment is not drawn and a missing value of a label map is absent, with a warning.
        regions: Whether nested structures become nnU-Net's regions.
        jobs: The number of worker processes. By default, one per core, as far as the memory suffices.

    Returns:
        The `directory` of the dataset, the paths of the `case_list` and the `review_page`, the names of the
        `training_cases` and the `test_cases`, the `label_table`, and the `warnings`.

    Raises:
        InputError: With every error of the input. The case list and the review page are still written.
    """
    source = Path(os.path.abspath(source))
    channel_names = _list_names(channels)
    _check_arguments(source, dataset_id, channel_names, name, jobs)
    if missing is not None and missing not in Missing:
        raise InputError(f"--missing must be absent or not-drawn, got {missing!r}.")
    rules = StructureRules(
        rename=rename or {},
        merge={merged: _list_names(parts) for merged, parts in (merge or {}).items()},
        keep=_list_names(keep),
        drop=_list_names(drop),
        priority=_list_names(priority),
        missing=Missing(missing) if missing else None,
        allows_regions=regions,
    )
    if isinstance(labels, Mapping):
        rules = replace(rules, label_values=_parse_label_values(labels))
    elif str(labels).lower().endswith(".json"):
        rules = replace(rules, label_values=list_value_names(read_label_list(Path(str(labels)))))
    elif labels:
        if re.search("[=,]", str(labels)):
            raise InputError(f"labels must be one name, a JSON file or a mapping from names to values, got {labels!r}.")
        rules = replace(rules, binary_name=str(labels).strip())
    work = WorkDirectory(dataset_id)
    target = work.path.parents[1] / f"Dataset{dataset_id:03}_{name}"
    if source.resolve().is_relative_to(target.resolve()):
        raise InputError(f"SOURCE is within {target}, which would be written. Choose another --id.")
    with work.lock():
        return Conversion(target, work, channel_names, rules, jobs or choose_worker_count()).run(source)
