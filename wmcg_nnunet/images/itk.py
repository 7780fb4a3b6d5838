"""Converts between SimpleITK and nibabel images."""

import nibabel as nib
import numpy as np
import SimpleITK as sitk

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.geometry import LPS_TO_RAS, get_array
from wmcg_nnunet.images.memory import VolumeHeader


def get_simpleitk_header(source: sitk.Image | sitk.ImageFileReader, name: object) -> VolumeHeader:
    """Describe a SimpleITK image, or an ImageFileReader that has read its image information."""
    size = source.GetSize()
    dimension = source.GetDimension()
    is_image = isinstance(source, sitk.Image)
    component_count = source.GetNumberOfComponentsPerPixel() if is_image else source.GetNumberOfComponents()
    if dimension < 3 or size[3:] not in ((), (1,)) or component_count != 1:
        raise InputError(f"{name} is not a single 3D volume. Save one 3D volume of numbers per file.")
    directions = np.reshape(source.GetDirection(), (dimension, dimension))[:3, :3]
    affine = nib.affines.from_matvec(directions * source.GetSpacing()[:3], source.GetOrigin()[:3])
    dtype = sitk.GetArrayFromImage(sitk.Image([1, 1], source.GetPixelID())).dtype
    return VolumeHeader(size[:3], dtype, LPS_TO_RAS @ affine)


def convert_from_simpleitk(image: sitk.Image, name: object) -> nib.Nifti1Image:
    header = get_simpleitk_header(image, name)
    voxels = sitk.GetArrayFromImage(image).reshape(header.shape[::-1]).T
    return nib.Nifti1Image(voxels, header.affine, dtype=voxels.dtype)


def convert_to_simpleitk(image: nib.Nifti1Image, reference: sitk.Image) -> sitk.Image:
    """Return `image` with the geometry of `reference`. A fourth axis becomes the components of a vector image."""
    voxels = get_array(image)
    result = sitk.GetImageFromArray(voxels.swapaxes(0, 2), isVector=voxels.ndim == 4)
    result.CopyInformation(reference[:, :, :, 0] if reference.GetDimension() == 4 else reference)
    return result
