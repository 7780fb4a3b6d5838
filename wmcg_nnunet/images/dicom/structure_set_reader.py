"""Reads the regions of interest (ROIs) of a DICOM RT structure set (RTSTRUCT) as masks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.contour_filling import fill_contours
from wmcg_nnunet.images.dicom.identity import open_dataset
from wmcg_nnunet.images.dicom.planes import NamedMask, Plane, SliceStack

CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
UNDEFINED_LENGTH = 0xFFFFFFFF
MAX_CONTOUR_EXTENT = 2**13  # in pixels


def _parse_points(contour: Dataset) -> np.ndarray:
    """Parse the undecoded value, because pydicom creates an object for each number."""
    text = contour.get_item("ContourData").value or b""
    points = np.array(text.rstrip(b"\0 ").split(b"\\") if text else [], float).reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError("a contour has a coordinate that is not finite")
    return points


def _is_truncated(dataset: Dataset) -> bool:
    """pydicom returns a short value without an error, and the missing ROIs would count as empty."""
    element: object = dataset.get_item("ROIContourSequence")
    if isinstance(element, RawDataElement) and element.length != UNDEFINED_LENGTH:
        return len(element.value or b"") < element.length
    return element is None


def _read_contours(path: Path) -> list[tuple[str, list[np.ndarray]]]:
    """Return each ROI's name and closed contours. ROIs of only points or lines, such as isocenters, are skipped."""
    with open_dataset(path) as dataset:
        if _is_truncated(dataset):
            raise EOFError("it ends before its last contour")
        items_by_number: dict[int, list[Dataset]] = defaultdict(list)
        for roi in dataset.ROIContourSequence:
            items_by_number[int(roi.ReferencedROINumber)] += roi.get("ContourSequence", [])
        rois = []
        for roi in dataset.StructureSetROISequence:
            items = items_by_number[int(roi.ROINumber)]
            closed = [_parse_points(item) for item in items if item.ContourGeometricType in CLOSED_TYPES]
            # A repeated contour would cancel itself.
            contours = list({points.tobytes(): points for points in closed if len(points)}.values())
            if closed or not items:
                rois.append((str(roi.get("ROIName") or f"ROI {roi.ROINumber}"), contours))
        return rois


def _fill_slices(contours: list[np.ndarray], stack: SliceStack, name: str) -> Iterator[Plane]:
    affine = stack.get_affine()
    to_index = np.linalg.inv(affine)
    indices = sorted((nib.affines.apply_affine(to_index, points) for points in contours), key=lambda item: item[0, 2])
    slice_starts = np.flatnonzero(np.diff([points[0, 2] for points in indices]) > 0.4) + 1
    for start, stop in zip([0, *slice_starts], [*slice_starts, len(indices)], strict=True):
        polygons = [points[:, :2] for points in indices[start:stop]]
        if np.ptp(np.concatenate(polygons), axis=0).max() > MAX_CONTOUR_EXTENT:
            raise InputError(f"{name} spans more than {MAX_CONTOUR_EXTENT} pixels. Check that it is of this scan.")
        first_index, pixels = fill_contours(polygons)
        yield Plane(nib.affines.apply_affine(affine, [*first_index, indices[start][0, 2]]), pixels)


def read_structure_set(path: Path, stacks: Sequence[SliceStack]) -> Iterator[NamedMask]:
    """Yield a mask for each ROI.

    Args:
        path: The RTSTRUCT file.
        stacks: The slices on which it can have been drawn, in order of preference.

    Raises:
        InputError: If the file is corrupt.
    """
    rois = _read_contours(path)
    all_contours = [points for _, contours in rois for points in contours]
    stack = max(stacks, key=lambda stack: sum(map(stack.is_parallel, all_contours)))
    heights = np.array([points[0] @ stack.normal for points in all_contours if stack.is_parallel(points)])
    fitted_stack = stack.fit_to_planes(heights) if len(heights) else stack
    for name, contours in rois:
        subject = f"The ROI {name!r} of {path}"
        try:
            if not all(map(stack.is_parallel, contours)):
                raise InputError(f"{subject} is not parallel to the slices. Add the scan that it was drawn on.")
            planes = list(_fill_slices(contours, fitted_stack, subject)) if contours else []
            mask = NamedMask(name, fitted_stack.create_mask(planes, subject))
        except InputError as error:
            mask = NamedMask(name, None, str(error))
        yield mask
