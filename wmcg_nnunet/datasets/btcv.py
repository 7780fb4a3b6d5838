"""Converts the BTCV abdomen dataset (Landman et al. 2015; Synapse syn3193805)."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath

import nibabel as nib

from wmcg_nnunet.datasets.conversion import (
    CaseReader,
    collect_source_files,
    create_dataset,
    format_ids,
    get_label_values,
    index_by_id,
)
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.files import DATA_SUFFIX, SUFFIX, read_image
from wmcg_nnunet.images.geometry import describe_geometry_mismatch

LABEL_NAMES = (
    "spleen",
    "right kidney",
    "left kidney",
    "gallbladder",
    "esophagus",
    "liver",
    "stomach",
    "aorta",
    "inferior vena cava",
    "portal and splenic vein",
    "pancreas",
    "right adrenal gland",
    "left adrenal gland",
)
METADATA = {"dataset_name": "BTCV", "reference": "Landman et al. 2015, Synapse syn3193805", "license": "see Synapse"}
TRAINING_IDS = {*range(1, 11), *range(21, 41)}
TEST_IDS = set(range(61, 81))
ZENODO_DATASET_MESSAGE = (
    'This looks like the other "BTCV" (Zenodo record 1169361), which has different cases and label ids. '
    "Download RawData.zip from Synapse syn3193805."
)


def _is_raw_image_file(path: PurePosixPath) -> bool:
    return bool(SUFFIX.search(path.name) or DATA_SUFFIX.search(path.name)) and "regdata" not in path.parts


def _read_case(image_path: Path, label_path: Path | None) -> tuple[nib.Nifti1Image, nib.Nifti1Image | None]:
    image = read_image(image_path)
    if label_path is None:
        return image, None
    labels = read_image(label_path)
    values = get_label_values(labels, len(LABEL_NAMES), label_path, ZENODO_DATASET_MESSAGE)
    if mismatch := describe_geometry_mismatch(image, labels):
        raise InputError(f"The geometry of {image_path} and {label_path} differs: {mismatch}. Use the original files.")
    return image, nib.Nifti1Image(values, labels.affine)


def convert_btcv(sources: Sequence[Path], target: Path) -> list[str]:
    """Convert the BTCV download into an nnU-Net raw dataset.

    Args:
        sources: RawData.zip or Abdomen.zip, or their extracted directories.
        target: The dataset directory to create.

    Returns:
        Notes to print for the user.

    Raises:
        InputError: If `target` exists, or the download is incomplete, corrupt or of another dataset. Nothing is
            written in that case.
    """
    with create_dataset(target) as writer:
        files = collect_source_files(sources, writer.temporary_directory, _is_raw_image_file)
        images = index_by_id(files, r"img(\d+)")
        labels = index_by_id(files, r"label(\d+)")
        if any("multiorgan" in str(file.relative_path) for file in files) or labels.keys() & TEST_IDS:
            raise InputError(ZENODO_DATASET_MESSAGE)
        if missing := labels.keys() - images.keys():
            raise InputError(
                f"There is no image for the labels {format_ids(missing)}. Pass the complete RawData download."
            )
        test_paths = {file.path for file in files if {"test", "testing"} & set(file.relative_path.parts[-3:-1])}
        test_ids = TEST_IDS | ({case_id for case_id, path in images.items() if path in test_paths} - TRAINING_IDS)
        if missing := images.keys() - labels.keys() - test_ids:
            raise InputError(
                f"There is no label for the training images {format_ids(missing)}. Download RawData.zip again."
            )
        if not labels:
            raise InputError(
                f"{sources[0]} contains no img0001.nii.gz and label0001.nii.gz. Pass RawData.zip or its extracted "
                "directory."
            )
        cases: dict[str, CaseReader] = {
            f"BTCV_{case_id:04}": partial(_read_case, path, labels.get(case_id))
            for case_id, path in sorted(images.items())
        }
        writer.write_cases(cases, LABEL_NAMES, METADATA)
    notes = [f"{len(labels)} training and {len(images) - len(labels)} test cases."]
    if absent := TRAINING_IDS - labels.keys():
        notes.append(f"The paper's 30 cases also include {format_ids(absent)}, so your results will not be comparable.")
    return notes
