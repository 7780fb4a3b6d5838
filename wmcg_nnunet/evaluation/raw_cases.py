"""Reads the cases of a raw dataset with nnU-Net's readers, which support every format that a model can train on."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import nibabel as nib
import numpy as np
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from wmcg_nnunet.images.geometry import get_loaded_affine


class RawCaseFiles(TypedDict):
    """One case of a raw dataset, as nnU-Net lists it."""

    images: list[str]
    label: str


def list_raw_cases(raw_directory: Path) -> dict[str, RawCaseFiles]:
    """Return the files of each training case, or no case if the dataset does not exist."""
    if not (raw_directory / "dataset.json").exists():
        return {}
    return get_filenames_of_train_images_and_targets(str(raw_directory))


def read_raw_channels(reader: BaseReaderWriter, image_paths: Sequence[str]) -> list[nib.Nifti1Image]:
    """Return a case's channels in the orientation in which `reader` loads them."""
    channels, properties = reader.read_images(image_paths)
    affine = get_loaded_affine(properties)
    if affine is None:
        affine = np.eye(4)
    # nnU-Net reads the spacing from a different header field than the affine.
    affine[:3, :3] *= properties["spacing"][::-1] / nib.affines.voxel_sizes(affine)
    return [nib.Nifti1Image(channel.T, affine) for channel in channels]
