"""Writes a mask as a DICOM SEG that refers to its source series, slice by slice."""

from pathlib import Path

import highdicom as hd
import nibabel as nib
import numpy as np

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.dicom import derived
from wmcg_nnunet.images.dicom.frames import add_geometry_groups
from wmcg_nnunet.images.dicom.series import Series
from wmcg_nnunet.images.segments import Segment, create_segments

FORMAT_NAME = "DICOM SEG"
SERIES_NUMBER_OFFSET = 1000


def _create_pixel_lookup(segments: list[Segment]) -> np.ndarray:
    """Map a mask's label to its segment number or, where segments overlap, to a flag for each segment."""
    flags = np.zeros((max(max(segment.labels) for segment in segments) + 1, len(segments)), np.uint8)
    for index, segment in enumerate(segments):
        flags[list(segment.labels), index] = 1
    if any(segment.layer for segment in segments):
        return flags
    return (flags @ np.arange(1, len(segments) + 1)).astype(np.min_scalar_type(len(segments)))


def save_dicom_seg(path: Path, mask: nib.Nifti1Image, series: Series, label_groups: dict[str, list[int]]) -> None:
    """Write a segment for each label or region, numbered from 1 in the order of the labels."""
    frames = derived.get_unique_frames(series)
    if len({(frame.shape, *frame.spacing.round(4)) for frame in frames}) > 1:
        raise InputError(
            f"The slices of {series} differ in size, which DICOM SEG does not support. Choose another format."
        )
    sources = list(derived.read_sources(series, frames, FORMAT_NAME).values())
    for source in sources:
        if "PerFrameFunctionalGroupsSequence" in source:
            add_geometry_groups(source, frames[0].index)
        source.SliceThickness = source.get("SliceThickness") or round(float(mask.header.get_zooms()[2]), 4)

    segments = create_segments(label_groups)
    lookup = _create_pixel_lookup(segments)
    is_multiframe = len(sources) == 1
    frame_count = sources[0].NumberOfFrames if is_multiframe else len(frames)
    planes = np.zeros((frame_count, *frames[0].shape[::-1], *lookup.shape[1:]), lookup.dtype)
    for position, frame in enumerate(frames):
        planes[frame.index if is_multiframe else position] = lookup[derived.resample_to_frame(mask, frame)]
    descriptions = [derived.describe_segment(number, segment) for number, segment in enumerate(segments, 1)]
    instance_arguments = derived.create_instance_arguments(series, SERIES_NUMBER_OFFSET)
    with derived.translate_write_errors(series, FORMAT_NAME):
        segmentation = hd.seg.Segmentation(
            sources, planes, hd.seg.SegmentationTypeValues.BINARY, descriptions, **instance_arguments
        )
        segmentation.save_as(path, enforce_file_format=True)
