"""Spacing, orientation and shear of volumes. Scans and masks are nibabel images whose voxels are in memory."""

from math import prod
from typing import Any

import nibabel as nib
import numpy as np

from wmcg_nnunet.errors import InputError

MAX_VOXELS = 2**31
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MILLIMETERS_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def check_size(shape: tuple[int, ...], name: object) -> None:
    voxel_count = prod(map(int, shape))
    if voxel_count > MAX_VOXELS:
        raise InputError(f"{name} has {voxel_count:,} voxels, and the limit is {MAX_VOXELS:,}. Crop or split it.")


def get_array(image: nib.spatialimages.SpatialImage) -> np.ndarray:
    return np.asarray(image.dataobj)


def get_spatial_unit(image: nib.Nifti1Image) -> str:
    """Return the NIfTI name of the spatial unit. nibabel's getter fails on invalid time bits, which are ignored."""
    return str(nib.nifti1.unit_codes.label.get(int(image.header["xyzt_units"]) % 8, "unknown"))


def get_affine_in_mm(image: nib.Nifti1Image) -> np.ndarray:
    scale = MILLIMETERS_PER_UNIT.get(get_spatial_unit(image), 1.0)
    return np.diag([scale, scale, scale, 1]) @ image.affine


def get_spacing_in_mm(image: nib.Nifti1Image) -> np.ndarray:
    # Round to float32, as a header does, so that an oblique scan's spacing does not depend on its axis order.
    return nib.affines.voxel_sizes(get_affine_in_mm(image)).astype(np.float32).astype(float)


def reorient_image(image: nib.Nifti1Image, codes: str) -> nib.Nifti1Image:
    """Permute and flip the axes of `image` to the orientation `codes`, such as "RAS"."""
    source_orientation = nib.io_orientation(image.affine)
    target_orientation = nib.orientations.axcodes2ornt(codes)
    return image.as_reoriented(nib.orientations.ornt_transform(source_orientation, target_orientation))


def get_orientation(image: nib.Nifti1Image) -> str:
    return "".join(nib.aff2axcodes(image.affine))


def get_loaded_affine(properties: dict[str, Any]) -> np.ndarray | None:
    """Return the affine of a case as nnU-Net's reader loaded it, or None if the case's `properties` have none."""
    if nibabel := properties.get("nibabel_stuff"):
        return np.array(nibabel.get("reoriented_affine", nibabel["original_affine"]))
    itk = properties.get("sitk_stuff", {})
    if len(itk.get("direction", ())) != 9:
        return None
    return LPS_TO_RAS @ nib.affines.from_matvec(np.reshape(itk["direction"], (3, 3)) * itk["spacing"], itk["origin"])


def get_loaded_orientation(properties: dict[str, Any]) -> str | None:
    """Return the axis codes of a case as nnU-Net's reader loaded it, or None if its `properties` have no affine."""
    affine = get_loaded_affine(properties)
    return None if affine is None else "".join(nib.aff2axcodes(affine))


def get_original_orientation(properties: dict[str, Any]) -> str | None:
    """Return the axis codes of a case's file if nnU-Net's reader reoriented it, and otherwise None."""
    if "reoriented_affine" in properties.get("nibabel_stuff", ()):
        return "".join(nib.aff2axcodes(np.array(properties["nibabel_stuff"]["original_affine"])))
    return properties.get("sitk_stuff", {}).get("original_orientation")


def describe_geometry_mismatch(first: nib.Nifti1Image, second: nib.Nifti1Image) -> str:
    """Describe how two grids differ, ignoring axis order and rounding. Return an empty string if they match."""
    first = reorient_image(first, "RAS")
    second = reorient_image(second, "RAS")
    if first.shape != second.shape:
        return f"shapes {first.shape} and {second.shape}"
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(first.shape) - 1)
    first_corners = nib.affines.apply_affine(get_affine_in_mm(first), corners)
    second_corners = nib.affines.apply_affine(get_affine_in_mm(second), corners)
    distance = np.linalg.norm(first_corners - second_corners, axis=1).max()
    return f"corners up to {distance:.1f} mm apart" if distance > get_spacing_in_mm(first).min() / 4 else ""


def compute_shear(affine: np.ndarray) -> float:
    """Return the largest deviation from a right angle between two axes of `affine`, in degrees."""
    directions = affine[:3, :3] / nib.affines.voxel_sizes(affine)
    max_cosine = np.abs(np.triu(directions.T @ directions, 1)).max().clip(0, 1)
    return float(np.degrees(np.arcsin(max_cosine)))


def copy_geometry(scan: nib.Nifti1Image, voxels: np.ndarray) -> nib.Nifti1Image:
    """Return `voxels` with the geometry of `scan`. No other header field is copied, as it can identify the patient."""
    image = nib.Nifti1Image(voxels, scan.affine)
    image.set_sform(*scan.get_sform(coded=True))
    image.set_qform(*scan.get_qform(coded=True))
    if not image.header["qform_code"]:  # ITK opens a sheared sform only if the file also has a qform
        image.set_qform(scan.affine, 1)
    image.header.set_xyzt_units(get_spatial_unit(scan))
    return image
