"""Loads a mask and its reference onto one grid, and decides from their headers whether they fit in memory."""

from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.masks import LabelMapping, Mask, read_mask, wrap_label_map
from wmcg_nnunet.evaluation.report.entries import MaskPair, ReportSource
from wmcg_nnunet.evaluation.report.labeling import Labeling
from wmcg_nnunet.images.files import SUFFIX, read_image_header, read_labels
from wmcg_nnunet.images.geometry import describe_geometry_mismatch, get_array, get_orientation, reorient_image
from wmcg_nnunet.images.memory import LOAD_COPY_COUNT, get_available_memory, require_memory
from wmcg_nnunet.images.slicer_reader import read_segmentation_header
from wmcg_nnunet.results.models import ModelDirectory

MAX_WORKER_COUNT = 4
SCORING_BYTES_PER_VOXEL = 14  # both label maps, and the surfaces of a label that spans the entire grid


def _estimate_memory(path: Path) -> int:
    """Return the peak bytes of loading `path` and scoring it against a mask on the same grid."""
    if not SUFFIX.search(path.name):  # only nnU-Net's readers know the format, and they read no separate header
        return 0
    if segmentation := read_segmentation_header(path):
        return segmentation.voxel_count * (SCORING_BYTES_PER_VOXEL + LOAD_COPY_COUNT * segmentation.layer_count)
    header = read_image_header(path)
    # Floats are also rounded and compared with the rounded copy.
    copy_count = 2 * LOAD_COPY_COUNT if header.dtype.kind == "f" else LOAD_COPY_COUNT
    return max(header.voxel_count * SCORING_BYTES_PER_VOXEL, header.byte_count * copy_count)


def choose_worker_count(entries: list[ReportSource]) -> int:
    """Return how many cases fit in memory at once. Reject a case that does not fit alone."""
    paths = dict.fromkeys(
        path for entry in entries for pair in entry.pairs for path in (pair.prediction, pair.reference)
    )
    byte_counts = {path: _estimate_memory(path) for path in paths}
    largest_path = max(byte_counts, key=byte_counts.__getitem__)
    require_memory(byte_counts[largest_path], f"Scoring {largest_path}")
    return int(np.clip(get_available_memory() // max(byte_counts[largest_path], 1), 1, MAX_WORKER_COUNT))


def _read_model_labels(path: Path, model: ModelDirectory) -> nib.Nifti1Image:
    """Read a label map in any format that `model` can train on."""
    if SUFFIX.search(path.name):
        return read_labels(path)
    try:
        labels, properties = model.create_reader().read_seg(str(path))
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} is truncated or unreadable ({error}). Validate again with --val.") from error
    return nib.Nifti1Image(labels[0].astype(np.int16), np.diag([*properties["spacing"], 1]))


def _read_validation_mask(path: Path, entry: ReportSource, model: ModelDirectory, mapping: LabelMapping) -> Mask:
    image = _read_model_labels(path, model)
    if entry.postprocessing:
        entry.postprocessing.apply(get_array(image))
    return wrap_label_map(image, mapping)


def read_pair(entry: ReportSource, labeling: Labeling, pair: MaskPair) -> tuple[Mask, Mask]:
    """Return the mask on the reference's axes, and the reference."""
    if entry.model:
        prediction = _read_validation_mask(pair.prediction, entry, entry.model, labeling.mapping)
    else:
        prediction = read_mask(pair.prediction, labeling.known_groups, labeling.mapping)
    if entry.model and not SUFFIX.search(pair.reference.name):
        reference = wrap_label_map(_read_model_labels(pair.reference, entry.model), {})
    else:
        reference = read_mask(pair.reference, labeling.known_groups, {})
    prediction = prediction.pad_to_cover(reference.image, pair.prediction)
    reference = reference.pad_to_cover(prediction.image, pair.reference)

    orientation = get_orientation(reference.image)
    has_same_axes = prediction.image.shape == reference.image.shape and get_orientation(prediction.image) == orientation
    # nnU-Net pairs a model's validation masks with their references by index, and so does its Dice.
    is_paired_by_index = entry.model and has_same_axes and not reference.is_segmentation
    if not is_paired_by_index and (mismatch := describe_geometry_mismatch(prediction.image, reference.image)):
        raise InputError(
            f"{pair.prediction} and {pair.reference} differ in their geometry: {mismatch}. Resample the mask to "
            "the reference's grid, or pass the matching references with --labels."
        )
    voxels = get_array(reorient_image(prediction.image, orientation))
    image = type(reference.image)(voxels, reference.image.affine, reference.image.header, dtype=voxels.dtype)
    return replace(prediction, image=image), reference
