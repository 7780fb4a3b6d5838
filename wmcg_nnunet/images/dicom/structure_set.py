"""Writes a mask as a DICOM RT structure set (RTSTRUCT), whose contours lie in the slices of its source series."""

from datetime import datetime
from pathlib import Path

import highdicom as hd
import nibabel as nib
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes

from wmcg_nnunet.images.contours import trace_contours
from wmcg_nnunet.images.dicom import derived
from wmcg_nnunet.images.dicom.frames import Frame
from wmcg_nnunet.images.dicom.series import Series
from wmcg_nnunet.images.segments import Segment, create_segments

FORMAT_NAME = "DICOM RTSTRUCT"
SERIES_NUMBER_OFFSET = 2000
STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, by which planning systems refer to a study
COORDINATE_DECIMALS = 4  # in mm; a decimal string has at most 16 characters


def _create_item(**values: object) -> Dataset:
    item = Dataset()
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item


def _create_image_reference(frame: Frame, source: Dataset) -> Dataset:
    reference = _create_item(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID)
    if "PerFrameFunctionalGroupsSequence" in source:
        reference.ReferencedFrameNumber = frame.index + 1
    return reference


def _create_frame_of_reference(source: Dataset, image_references: list[Dataset]) -> Dataset:
    series_item = _create_item(SeriesInstanceUID=source.SeriesInstanceUID, ContourImageSequence=image_references)
    study_item = _create_item(
        ReferencedSOPClassUID=STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[series_item],
    )
    return _create_item(FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study_item])


def _create_contour(polygon: np.ndarray, frame: Frame, image_reference: Dataset) -> Dataset:
    points = frame.origin + polygon[:, ::-1] @ frame.steps.T
    return _create_item(
        ContourImageSequence=[image_reference],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
        ContourData=points.round(COORDINATE_DECIMALS).ravel().tolist(),
    )


def _create_contours(
    mask: nib.Nifti1Image, image_references: dict[Frame, Dataset], segments: list[Segment]
) -> dict[Segment, list[Dataset]]:
    contours: dict[Segment, list[Dataset]] = {segment: [] for segment in segments}
    for frame, reference in image_references.items():
        plane = derived.resample_to_frame(mask, frame)
        present_labels = set(np.unique(plane).tolist())
        for segment in segments:
            if not present_labels.isdisjoint(segment.labels):
                polygons = trace_contours(np.isin(plane, segment.labels))
                contours[segment] += [_create_contour(polygon, frame, reference) for polygon in polygons]
    return contours


def _add_roi(structure_set: Dataset, number: int, segment: Segment, contours: list[Dataset]) -> None:
    """Append `segment` to the three sequences that together define a region of interest (ROI)."""
    description = derived.describe_segment(number, segment)
    definition = _create_item(
        ROINumber=number,
        ReferencedFrameOfReferenceUID=structure_set.FrameOfReferenceUID,
        ROIName=description.SegmentLabel,
        ROIGenerationAlgorithm="AUTOMATIC",
    )
    geometry = _create_item(ReferencedROINumber=number, ROIDisplayColor=derived.get_segment_rgb(segment))
    if contours:  # the sequence is optional, and must not be empty
        geometry.ContourSequence = contours
    # Whether a lesion is a target volume is a clinical decision, so its type stays empty.
    is_organ = description.segmented_property_category == codes.SCT.AnatomicalStructure
    observation = _create_item(
        ObservationNumber=number,
        ReferencedROINumber=number,
        SegmentedPropertyCategoryCodeSequence=description.SegmentedPropertyCategoryCodeSequence,
        RTROIIdentificationCodeSequence=description.SegmentedPropertyTypeCodeSequence,
        RTROIInterpretedType="ORGAN" if is_organ else "",
        ROIInterpreter="",
    )
    structure_set.StructureSetROISequence.append(definition)
    structure_set.ROIContourSequence.append(geometry)
    structure_set.RTROIObservationsSequence.append(observation)


def _create_empty_structure_set(series: Series, source: Dataset, image_references: list[Dataset]) -> Dataset:
    # The default transfer syntax has implicit VRs. With explicit ones, a contour is limited to 64 kB.
    structure_set = hd.SOPClass(
        study_instance_uid=source.StudyInstanceUID,
        sop_class_uid=uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        **derived.create_instance_arguments(series, SERIES_NUMBER_OFFSET),
    )
    structure_set.copy_patient_and_study_information(source)
    creation_time = datetime.now()
    attributes = _create_item(
        OperatorsName="",
        FrameOfReferenceUID=source.FrameOfReferenceUID,
        PositionReferenceIndicator=source.get("PositionReferenceIndicator"),
        StructureSetLabel=derived.SOFTWARE_NAME,
        StructureSetDate=f"{creation_time:%Y%m%d}",
        StructureSetTime=f"{creation_time:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_create_frame_of_reference(source, image_references)],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    structure_set.update(attributes)
    return structure_set


def save_structure_set(path: Path, mask: nib.Nifti1Image, series: Series, label_groups: dict[str, list[int]]) -> None:
    """Write an ROI for each label or region, numbered from 1 in the order of the labels.

    The contours follow the pixel edges of the source slices, and holes use the keyhole technique. A label without a
    voxel is an ROI without contours.

    Raises:
        InputError: If `series` lacks a UID to which the file must refer, or has an invalid tag.
    """
    frames = derived.get_unique_frames(series)
    sources = derived.read_sources(series, frames, FORMAT_NAME)
    with derived.translate_write_errors(series, FORMAT_NAME):
        image_references = {frame: _create_image_reference(frame, sources[frame.file]) for frame in frames}
        structure_set = _create_empty_structure_set(series, sources[frames[0].file], list(image_references.values()))
        contours = _create_contours(mask, image_references, create_segments(label_groups))
        for number, segment in enumerate(contours, 1):
            _add_roi(structure_set, number, segment, contours[segment])
        structure_set.save_as(path, enforce_file_format=True)
