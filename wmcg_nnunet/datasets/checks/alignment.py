"""Checks that nnU-Net's reader pairs each voxel of an image with the right voxel of its mask and its other channels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel as nib
import SimpleITK as sitk

from wmcg_nnunet.images.geometry import describe_geometry_mismatch, get_orientation
from wmcg_nnunet.images.itk import get_simpleitk_header
from wmcg_nnunet.images.memory import VolumeHeader

REORIENT_FIX = "Plan with `-pl WMCGPlanner`, which reorients every file to RAS, and train with `-p WMCGPlans`."


def read_grid(path: Path, reader_name: str) -> nib.Nifti1Image | None:
    """Return an image without voxels on the file's grid, or None if the reader knows no orientations.

    It uses the reader's own library, since nibabel and SimpleITK interpret an ambiguous header differently.
    """
    if reader_name.startswith("Nibabel"):
        return VolumeHeader.from_image(nib.load(path)).create_placeholder()
    if not reader_name.startswith(("SimpleITK", "WMCGReader")):
        return None
    reader: Any = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return get_simpleitk_header(reader, path).create_placeholder() if reader.GetDimension() == 3 else None


def check_alignment(
    image: nib.Nifti1Image | None, other: nib.Nifti1Image | None, name: str, reorients: bool
) -> Iterator[str]:
    """`other` is a mask or a further channel, and `name` is the subject of the error message."""
    if image is None or other is None:
        return
    orientations = f"{get_orientation(other)}, and the first channel as {get_orientation(image)}"
    is_same_orientation = get_orientation(image) == get_orientation(other)
    is_same_grid = not describe_geometry_mismatch(image, other)
    if is_same_grid:
        if not is_same_orientation and not reorients:
            yield f"{name} is stored in the orientation {orientations}, so their voxels do not match. {REORIENT_FIX}"
    elif image.shape != other.shape:
        yield f"{name} has another shape than the first channel. Resample it to that grid."
    elif not is_same_orientation and reorients:
        yield (
            f"{name} has a header with another position and the orientation {orientations}, so reorienting would "
            "separate their voxels. Copy the first channel's geometry into it, or resample it to that grid."
        )
