"""Lets nnU-Net's ensembling combine probabilities that different readers produced.

nnU-Net averages the arrays as they are stored, and writes the result with the reader of the first model's plans. Under
WMCGPlans the arrays are in RAS, under nnUNetPlans they may not be, and a model's plans name the reader for new scans.
"""

from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from wmcg_nnunet.config.readers import READER_PREFIX, is_reorienting_reader
from wmcg_nnunet.images.geometry import get_loaded_orientation, get_original_orientation
from wmcg_nnunet.integration.compatibility import allow_mixed_readers, load_properties


def _load_properties(probabilities_path: str) -> dict[str, Any]:
    try:
        return load_properties(Path(probabilities_path.removesuffix(".npz")))
    except FileNotFoundError:  # nnU-Net needs only those of the first model
        return {}


def select_writer(paths: Sequence[str], planned_writer: Any) -> Any:
    """Return a writer that takes the properties stored beside the first of `paths`."""
    properties = _load_properties(paths[0])
    if not is_reorienting_reader(type(planned_writer).__name__) or get_original_orientation(properties):
        return planned_writer
    return NibabelIO() if "nibabel_stuff" in properties else SimpleITKIO()


def average_reoriented(paths: Sequence[str]) -> np.ndarray | None:
    """Average the probabilities in the orientation of the first. Return None if they all have that one already."""
    orientations = [get_loaded_orientation(_load_properties(path)) for path in paths]
    if None in orientations or len(set(orientations)) == 1:
        return None
    total = np.float32(0)
    for path, orientation in zip(paths, orientations, strict=True):
        source, target = (nib.orientations.axcodes2ornt(codes) for codes in (orientation, orientations[0]))
        # nnU-Net stores (class, z, y, x), and nibabel takes (x, y, z, class).
        probabilities = np.load(path)["probabilities"].T
        total = total + nib.apply_orientation(probabilities, nib.orientations.ornt_transform(source, target)).T
    return np.asarray(total / len(paths))


def apply_patch(module: Any) -> None:
    upstream_average = module.average_probabilities
    upstream_merge = module.merge_files

    @wraps(upstream_average)
    def average_probabilities(list_of_files: list[str]) -> np.ndarray:
        average = average_reoriented(list_of_files)
        return upstream_average(list_of_files) if average is None else average

    @wraps(upstream_merge)
    def merge_files(
        list_of_files: list[str],
        output_filename_truncated: str,
        output_file_ending: str,
        image_reader_writer: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        writer = select_writer(list_of_files, image_reader_writer)
        upstream_merge(list_of_files, output_filename_truncated, output_file_ending, writer, *args, **kwargs)

    module.average_probabilities = average_probabilities
    module.merge_files = merge_files
    allow_mixed_readers(module, ("SimpleITKIO", "NibabelIO", READER_PREFIX))
