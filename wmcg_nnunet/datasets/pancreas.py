"""Converts NIH Pancreas-CT (Roth et al. 2015; TCIA), whose label headers do not match the scans' geometry."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy.ndimage import binary_dilation, find_objects

from wmcg_nnunet.archives import StoredFile
from wmcg_nnunet.datasets.conversion import (
    CaseReader,
    SourceFile,
    collect_source_files,
    create_dataset,
    format_ids,
    get_label_values,
    index_by_id,
)
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import write_json
from wmcg_nnunet.images.dicom.volume import read_series
from wmcg_nnunet.images.files import read_image
from wmcg_nnunet.images.finding import find_scans, is_dicom
from wmcg_nnunet.images.geometry import describe_geometry_mismatch, get_array, get_orientation, reorient_image

METADATA = {"dataset_name": "NIH Pancreas-CT", "reference": "Roth et al. 2015, TCIA", "license": "CC BY 3.0"}
LAST_TRAINING_ID = 62
NO_FLIP = ""
FLIP_AXES = {NO_FLIP: (), "y": (1,), "z": (2,), "y and z": (1, 2)}
SOFT_TISSUE_RANGE = (-50, 250)  # in HU
MIN_SOFT_TISSUE_FRACTION = 0.7
MEDIAN_TOLERANCE = 40  # in HU
MIN_SCORE_MARGIN = 0.1


def compute_alignment_score(intensities: np.ndarray, mask: np.ndarray) -> float:
    """Score how well `mask` outlines an organ in `intensities` (in HU), from -1 to 1.

    The score is the fraction of voxels near the mask's median intensity inside the mask, minus that fraction in a
    two-voxel shell around it. It is -1 if the mask does not cover soft tissue. The intensity inside alone would also
    accept a mask that lies within the liver.
    """
    box = tuple(slice(max(side.start - 2, 0), side.stop + 2) for side in find_objects(mask)[0])
    intensities = intensities[box].astype(np.float32)
    is_inside = mask[box] > 0
    inside_values = intensities[is_inside]
    low, high = SOFT_TISSUE_RANGE
    if np.mean((inside_values > low) & (inside_values < high)) < MIN_SOFT_TISSUE_FRACTION:
        return -1.0
    is_near_median = np.abs(intensities - np.median(inside_values)) < MEDIAN_TOLERANCE
    is_shell = binary_dilation(is_inside, iterations=2) & ~is_inside
    return float(is_near_median[is_inside].mean() - is_near_median[is_shell].mean())


def choose_flip(intensities: np.ndarray, mask: np.ndarray) -> str | None:
    """Return the key of FLIP_AXES that aligns `mask` with the scan, or None if no key scores clearly best.

    NO_FLIP is preferred, unless another flip scores at least MIN_SCORE_MARGIN higher.
    """
    scores = {name: compute_alignment_score(intensities, np.flip(mask, axes)) for name, axes in FLIP_AXES.items()}
    best, second_best = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[NO_FLIP] > max(scores[best] - MIN_SCORE_MARGIN, 0):
        return NO_FLIP
    return best if scores[best] > max(scores[second_best], 0) + MIN_SCORE_MARGIN else None


def _read_scan(scan_paths: set[Path]) -> nib.Nifti1Image:
    cases = [case for path in sorted(scan_paths) for case in find_scans(path, modality="CT").cases]
    if len(cases) > 1:
        raise InputError(f"The case has several scans: {'; '.join(case.source for case in cases)}. Keep only one.")
    return read_series(cases[0].series, by_instance_number=True) if cases[0].series else cases[0].read()[0]


def _read_case(
    scan_paths: set[Path], label_path: Path, name: str, applied_flips: dict[str, str]
) -> tuple[nib.Nifti1Image, nib.Nifti1Image]:
    """Return the scan and its aligned label map. A flip is recorded in `applied_flips[name]`."""
    image = _read_scan(scan_paths)
    labels = read_image(label_path, oriented=False)
    if not describe_geometry_mismatch(image, labels):
        labels = reorient_image(labels, get_orientation(image))
    mask = get_label_values(labels, 1, label_path, "Use TCIA_pancreas_labels-02-05-2017.")
    if mask.shape != image.shape:
        raise InputError(
            f"The geometry differs: the scan has the shape {image.shape}, and {label_path} has {mask.shape}. Download "
            "both again."
        )
    flip = choose_flip(get_array(image), mask)
    if flip is None:
        raise InputError(
            f"{label_path} outlines no soft-tissue organ in the scan, flipped or not. Check that both are of the same "
            "case."
        )
    if flip != NO_FLIP:
        applied_flips[name] = flip
    return image, nib.Nifti1Image(np.flip(mask, FLIP_AXES[flip]), image.affine)


def _find_scan_paths(files: list[SourceFile]) -> dict[int, set[Path]]:
    """Return the image files and the DICOM directories of each case id."""
    scan_paths = {case_id: {path} for case_id, path in index_by_id(files, r"pancreas_(\d+)(?:_0000)?").items()}
    for relative_path, path in files:
        directory_names = [parent.name for parent in relative_path.parents]
        depth = next((index for index, name in enumerate(directory_names) if re.fullmatch(r"pancreas_\d+", name)), None)
        if depth is not None and is_dicom(StoredFile(path)):
            case_id = int(directory_names[depth].removeprefix("pancreas_"))
            scan_paths.setdefault(case_id, set()).add(path.parents[depth])
    return scan_paths


def convert_pancreas(sources: Sequence[Path], target: Path) -> list[str]:
    """Convert the NIH Pancreas-CT download into an nnU-Net raw dataset, with the paper's split as fold 0.

    Args:
        sources: Directories or zip files with the scans, as DICOM or NIfTI, and with the labels.
        target: The dataset directory to create.

    Returns:
        Notes to print for the user.

    Raises:
        InputError: If `target` exists, a file is missing or corrupt, or a label map cannot be aligned with its scan.
            Nothing is written in that case.
    """
    applied_flips: dict[str, str] = {}
    with create_dataset(target) as writer:
        files = collect_source_files(sources, writer.temporary_directory, lambda path: True)
        scans = _find_scan_paths(files)
        labels = index_by_id(files, r"label(\d+)")
        if not scans:
            raise InputError(
                "The sources contain no directory or NIfTI file named like PANCREAS_0001. Also pass the scans."
            )
        if missing := scans.keys() - labels.keys():
            raise InputError(
                f"There is no label for the scans {format_ids(missing)}. Also pass the labels' zip file or directory."
            )
        names = {case_id: f"PANCREAS_{case_id:04}" for case_id in sorted(scans)}
        cases: dict[str, CaseReader] = {
            name: partial(_read_case, scans[case_id], labels[case_id], name, applied_flips)
            for case_id, name in names.items()
        }
        writer.write_cases(cases, ["pancreas"], METADATA)
        write_json(writer.directory / "label_flips.json", dict(sorted(applied_flips.items())))
        notes = [
            f"{labels[case_id].name} was flipped in {applied_flips[name]} to match its scan; check its overlay."
            for case_id, name in names.items()
            if name in applied_flips
        ]
        training_names = [name for case_id, name in names.items() if case_id <= LAST_TRAINING_ID]
        test_names = [name for case_id, name in names.items() if case_id > LAST_TRAINING_ID]
        if training_names and test_names:
            write_json(writer.directory / "splits_final.json", [{"train": training_names, "val": test_names}])
            notes.append(
                f"Fold 0 is the paper's split: {len(training_names)} training and {len(test_names)} test cases."
            )
    if unused := labels.keys() - scans.keys():
        notes.append(f"The labels {format_ids(unused)} have no scan and were skipped (TCIA withdrew 0025 and 0070).")
    return [f"{len(scans)} cases.", *sorted(notes)]
