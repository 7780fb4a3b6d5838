"""The parts that DICOM SEG and RTSTRUCT files share: their source frames, equipment tags and segment descriptions."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import highdicom as hd
import nibabel as nib
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from scipy import ndimage

from wmcg_nnunet.archives import StoredFile
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.colors import get_label_color
from wmcg_nnunet.images.dicom.frames import Frame, read_dataset
from wmcg_nnunet.images.dicom.series import Series, get_slice_positions
from wmcg_nnunet.images.dicom.terminology import find_segment_codes
from wmcg_nnunet.images.geometry import LPS_TO_RAS, get_array
from wmcg_nnunet.images.segments import Segment

# A SEG or RTSTRUCT must have these tags, which may be empty. Anonymizers remove them.
OPTIONAL_TAGS = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
)
REQUIRED_TAGS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID")
SINGLE_FRAME_CLASSES = (uid.CTImageStorage, uid.MRImageStorage, uid.PositronEmissionTomographyImageStorage)
SOFTWARE_NAME = "wmcg-nnunet"


def get_unique_frames(series: Series) -> list[Frame]:
    """Return one frame for each slice position, in ascending order."""
    _, unique_indices = np.unique(get_slice_positions(series.frames).round(2), return_index=True)
    return [series.frames[index] for index in unique_indices]


def read_sources(series: Series, frames: list[Frame], format_name: str) -> dict[StoredFile, Dataset]:
    """Return the header of each file of `frames`. Refuse a series to which a `format_name` file cannot refer."""
    sources = {file: read_dataset(file) for file in dict.fromkeys(frame.file for frame in frames)}
    for source in sources.values():
        if missing := [keyword for keyword in REQUIRED_TAGS if not source.get(keyword)]:
            raise InputError(f"{series} has no {missing[0]}, to which a {format_name} refers. Choose another format.")
        if len(sources) < len(frames) and source.SOPClassUID in SINGLE_FRAME_CLASSES:
            raise InputError(
                f"{series} has several frames and the single-frame SOP class {source.SOPClassUID.name}, so a "
                f"{format_name} cannot refer to its frames. Choose another format."
            )
        for keyword in OPTIONAL_TAGS:
            setattr(source, keyword, source.get(keyword))
    return sources


def create_instance_arguments(series: Series, series_number_offset: int) -> dict[str, Any]:
    """Return highdicom's arguments for the only instance of a new series, which is derived from `series`."""
    return {
        "series_instance_uid": hd.UID(),
        "series_number": series_number_offset + int(series.headers[0].series_number or 0) % 1000,
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": SOFTWARE_NAME,
        "manufacturer_model_name": SOFTWARE_NAME,
        "software_versions": version(SOFTWARE_NAME),
        "device_serial_number": "0",
        "specific_character_set": "ISO_IR 192",
        "series_description": "Automatic segmentation",
    }


@contextmanager
def translate_write_errors(series: Series, format_name: str) -> Iterator[None]:
    """Raise InputError for an invalid tag of `series`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # highdicom warns of violations of the standard in the source
            yield
    except (AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot write a {format_name} that refers to {series} ({error}). Choose another format."
        ) from error


def resample_to_frame(mask: nib.Nifti1Image, frame: Frame) -> np.ndarray:
    """Return the nearest labels as (rows, columns). The mask of a tilted or uneven series is on a different grid."""
    from_frame = nib.affines.from_matvec(np.column_stack([frame.steps, frame.normal]), frame.origin)
    to_mask = np.linalg.solve(mask.affine, LPS_TO_RAS @ from_frame)
    plane = ndimage.affine_transform(get_array(mask), to_mask, output_shape=(*frame.shape, 1), order=0, mode="nearest")
    return plane[:, :, 0].T


def get_segment_rgb(segment: Segment) -> list[int]:
    return [round(255 * component) for component in get_label_color(segment.value)]


def describe_segment(number: int, segment: Segment) -> hd.seg.SegmentDescription:
    """Return the name, color and standard codes of `segment`."""
    segment_codes = find_segment_codes(segment.name)
    algorithm = hd.AlgorithmIdentificationSequence(
        SOFTWARE_NAME, codes.DCM.ArtificialIntelligence, version(SOFTWARE_NAME)
    )
    description = hd.seg.SegmentDescription(
        number,
        segment.name.replace("\\", "/")[:64],
        segment_codes.category,
        segment_codes.property_type,
        hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        algorithm,
        anatomic_regions=[segment_codes.anatomic_region] if segment_codes.anatomic_region else None,
        display_color=hd.color.CIELabColor.from_rgb(*get_segment_rgb(segment)),
    )
    if segment_codes.laterality:
        modifiers = [hd.sr.CodedConcept.from_code(segment_codes.laterality)]
        if segment_codes.anatomic_region:
            description.AnatomicRegionSequence[0].AnatomicRegionModifierSequence = modifiers
        else:
            description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = modifiers
    return description
