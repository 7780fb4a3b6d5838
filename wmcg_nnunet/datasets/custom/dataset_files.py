"""Assembles the dataset's directory from the cache."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from wmcg_nnunet.datasets.custom.annotations import AnnotatedCase
from wmcg_nnunet.datasets.custom.case_list import CaseEntry
from wmcg_nnunet.datasets.custom.label_scheme import LabelScheme
from wmcg_nnunet.datasets.custom.names import extract_channel
from wmcg_nnunet.datasets.custom.patients import contains_identifier
from wmcg_nnunet.datasets.custom.work_directory import link_file
from wmcg_nnunet.datasets.partial_labels import write_undrawn_labels
from wmcg_nnunet.files import write_json
from wmcg_nnunet.images.files import SUFFIX, remove_suffix


def _find_channel_file_names(entries: Sequence[CaseEntry], channels: Sequence[str]) -> list[str]:
    """Return the name of each channel's file or DICOM directory, if every case has its own directory with those."""
    names_by_case = set()
    for entry in entries:
        paths = entry.image_paths
        # A DICOM directory without a channel's name is usually named after its series number.
        is_named = all(
            SUFFIX.search(path.name) or (path.is_dir() and extract_channel(path.name, channels)[0] is not None)
            for path in paths
        )
        if not is_named or len(paths) != len(entry.images) or len({path.parent for path in paths}) > 1:
            return []
        names_by_case.add(tuple(remove_suffix(path.name).lower() for path in paths))
    is_shared = len(names_by_case) == 1 and (len(entries) > 1 or tuple(map(str.lower, channels)) in names_by_case)
    return [remove_suffix(path.name) for path in entries[0].image_paths] if is_shared else []


def create_dataset_json(
    cases: Sequence[AnnotatedCase], channels: Sequence[str], scheme: LabelScheme, identifiers: Collection[str]
) -> dict[str, Any]:
    """Return the content of dataset.json, without the undrawn labels. It contains none of `identifiers`."""
    dataset_json = {
        "channel_names": {str(index): name for index, name in enumerate(channels)},
        **scheme.create_json_entries(),
        "numTraining": sum(case.is_training_case for case in cases),
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
        "converted_by": "wmcg-nnunet",
    }
    file_names = _find_channel_file_names([case.entry for case in cases], channels)
    if file_names and not any(contains_identifier(name, identifiers) for name in file_names):
        dataset_json["channel_file_names"] = file_names
    return dataset_json


def write_case_files(directory: Path, case: AnnotatedCase, mask_path: Path) -> None:
    subset = "Tr" if case.is_training_case else "Ts"
    for index in range(len(case.entry.images)):
        image_path = directory / f"images{subset}" / f"{case.entry.name}_{index:04}.nii.gz"
        link_file(case.record.get_channel_path(index), image_path)
    if case.is_labeled:
        (directory / f"labels{subset}").mkdir(exist_ok=True)
        # It is a copy, because users correct masks in place.
        shutil.copyfile(mask_path, directory / f"labels{subset}" / f"{case.entry.name}.nii.gz")


def write_descriptions(
    directory: Path, cases: Sequence[AnnotatedCase], scheme: LabelScheme, dataset_json: dict[str, Any]
) -> None:
    """Write dataset.json with the undrawn labels. Those of test cases go into a second one in labelsTs."""
    undrawn = {case.entry.name: scheme.list_undrawn_labels(case) for case in cases if case.is_labeled}
    training_undrawn = {case.entry.name: undrawn.pop(case.entry.name) for case in cases if case.is_training_case}
    write_json(directory / "dataset.json", write_undrawn_labels(directory, dataset_json, training_undrawn))
    if any(undrawn.values()):
        test_json = write_undrawn_labels(directory / "labelsTs", scheme.create_json_entries(), undrawn)
        write_json(directory / "labelsTs" / "dataset.json", test_json)
