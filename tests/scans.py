"""Helpers that save scans in the formats and directory layouts that users have."""

import zipfile
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk
from skimage.measure import points_in_poly

from wmcg_nnunet.images.geometry import reorient_image

ORIENTATIONS = ["".join(codes) for axes in permutations(["LR", "PA", "IS"]) for codes in product(*axes)]


def load_voxels(path_or_image):
    """Return the voxels in RAS orientation."""
    image = path_or_image if hasattr(path_or_image, "dataobj") else nib.load(path_or_image)
    return np.asarray(nib.as_closest_canonical(image).dataobj)


def save_scan(image, path, codes=None, dtype=None):
    image = reorient_image(image, codes) if codes else image
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.asarray(image.dataobj).astype(dtype or image.dataobj.dtype), image.affine), path)
    return path


def save_dicom(image, directory, codes="LPS", series="1.2.826.0.1.3680043.2.1125.1"):
    """Write a CT series, and return its files in the order of their instance numbers.

    The instance numbers follow the last axis of `codes`, and the file names are shuffled.
    """
    image = reorient_image(image, codes)
    affine = np.diag([-1, -1, 1, 1]) @ image.affine
    values = np.asarray(image.dataobj).astype(np.int16)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    directory.mkdir(parents=True, exist_ok=True)
    files = []
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index in range(values.shape[2]):
        plane = sitk.GetImageFromArray(values[:, :, index].T)
        plane.SetSpacing(spacing[:2].tolist())
        tags = {
            "0008|0060": "CT",
            "0020|000d": "1.2.826.0.1.3680043.2.1125",
            "0020|000e": series,
            "0020|0013": str(index + 1),
            "0020|0032": "\\".join(f"{v:.4f}" for v in (affine @ [0, 0, index, 1])[:3]),
            "0020|0037": "\\".join(f"{v:.6f}" for v in (affine[:3, :2] / spacing[:2]).T.ravel()),
        }
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        files.append(directory / f"{series[-1]}-{index * 37 % 1009:04}.dcm")
        writer.SetFileName(str(files[-1]))
        writer.Execute(plane)
    return files


def save_dicom_with_frame_of_reference(image, directory):
    """Write a series with the FrameOfReferenceUID that a DICOM SEG refers to."""
    for path in save_dicom(image, directory):
        data = pydicom.dcmread(path)
        data.FrameOfReferenceUID = "2.25.2"
        data.save_as(path)
    return directory


def _list_planes(sources):
    """Return the header and the position of each slice, by SOP instance and frame number."""
    planes = {}
    for data in sources:
        items = [item.PlanePositionSequence[0] for item in data.get("PerFrameFunctionalGroupsSequence", [])] or [data]
        for number, item in enumerate(items, 1):
            planes[data.SOPInstanceUID, number] = data, np.array(item.ImagePositionPatient, float)
    return planes


def rasterize_structure_set(path, sources):
    """Return by ROI name how many contours contain each pixel center of `sources`, as (slices, rows, columns)."""
    structure_set = pydicom.dcmread(path)
    planes = _list_planes(sources)
    names = {roi.ROINumber: roi.ROIName for roi in structure_set.StructureSetROISequence}
    shape = sources[0].Rows, sources[0].Columns
    centers = np.indices(shape).reshape(2, -1).T
    counts = {name: np.zeros((len(planes), *shape), int) for name in names.values()}
    for roi in structure_set.ROIContourSequence:
        for contour in roi.get("ContourSequence", []):
            (reference,) = contour.ContourImageSequence
            key = reference.ReferencedSOPInstanceUID, reference.get("ReferencedFrameNumber", 1)
            source, origin = planes[key]
            along_row, along_column = np.array(source.ImageOrientationPatient, float).reshape(2, 3)
            offsets = np.array(contour.ContourData, float).reshape(contour.NumberOfContourPoints, 3) - origin
            assert np.abs(offsets @ np.cross(along_row, along_column)).max() < 1e-3
            polygon = offsets @ np.array([along_column, along_row]).T / np.array(source.PixelSpacing, float)
            is_inside = points_in_poly(centers, polygon).reshape(shape)
            counts[names[roi.ReferencedROINumber]][list(planes).index(key)] += is_inside
    return counts


def add_hidden_files(directory):
    """Add the metadata files that macOS and Windows create next to each file."""
    for path in [path for path in directory.rglob("*") if path.is_file()]:
        resource_fork = directory / "__MACOSX" / path.relative_to(directory)
        resource_fork.parent.mkdir(parents=True, exist_ok=True)
        siblings = [path.with_name(name) for name in (f"._{path.name}", ".DS_Store", "Thumbs.db")]
        for hidden_path in (resource_fork, *siblings):
            hidden_path.write_bytes(b"\x00\x05\x16\x07")


def create_zip(directory, archive):
    with zipfile.ZipFile(archive, "w") as zip_file:
        for path in sorted(directory.rglob("*")):
            zip_file.write(path, path.relative_to(directory))
    return archive


def truncate_file(path, fraction=0.6):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
