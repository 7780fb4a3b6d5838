"""Reads the header and the pixels of one DICOM file."""

import io
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.pixels import apply_modality_lut, iter_pixels

from wmcg_nnunet.archives import StoredFile
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.geometry import MAX_VOXELS

HEADER_BUFFER_BYTES = 2**17
SCAN_MODALITIES = ("CT", "MR", "PT", "NM", "OT", "")
NON_SLICE_IMAGE_TYPES = {
    "a scout": {"LOCALIZER", "SCOUT", "TOPOGRAM"},
    "a projection": {"MIP", "MINIP", "MIN IP", "PROJECTION IMAGE", "PJN", "VRT", "SSD", "CSA MIP", "CSA MIP THIN"},
    "a screenshot or dose report": {"SCREEN SAVE", "DOSE_INFO", "DOSE REPORT"},
}
# Each tag, with the functional group that holds it in an enhanced file.
GEOMETRY_TAGS = {
    "ImagePositionPatient": ("PlanePositionSequence", 3),
    "ImageOrientationPatient": ("PlaneOrientationSequence", 6),
    "PixelSpacing": ("PixelMeasuresSequence", 2),
}
# The functional group and the tags that distinguish volumes within one series, in order of priority.
SPLIT_TAGS = {
    "acquisition": ("FrameContentSequence", "AcquisitionNumber", "FrameAcquisitionNumber"),
    "time": ("FrameContentSequence", "TemporalPositionIdentifier", "TemporalPositionIndex"),
    "stack": ("FrameContentSequence", "StackID"),
    "echo": ("MREchoSequence", "EchoNumbers", "EffectiveEchoTime"),
    "kernel": ("CTReconstructionSequence", "ConvolutionKernel"),
    "thickness": ("PixelMeasuresSequence", "SliceThickness"),
    "type": ("", "ImageType"),
}


@dataclass(eq=False)
class Frame:
    """One slice. Its vectors are in DICOM's patient coordinates, in mm."""

    file: StoredFile
    index: int  # in its file
    number: int | None
    shape: tuple[int, int]  # columns, rows
    origin: np.ndarray
    steps: np.ndarray  # (3, 2): to the next column, and to the next row
    split_values: dict[str, str]  # by key of SPLIT_TAGS

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.steps, axis=0)

    @property
    def directions(self) -> np.ndarray:
        return self.steps / self.spacing

    @property
    def normal(self) -> np.ndarray:
        return np.cross(*self.directions.T)


@dataclass
class Header:
    file: StoredFile
    series: str = ""
    series_number: str = ""
    patient: str = ""
    modality: str = ""
    frames: list[Frame] = field(default_factory=list)
    skip_reason: str = ""  # the type of file, if it is not part of a scan
    problem: str = ""  # the error message, if it is part of a scan but unusable


def read_dataset(file: StoredFile, with_pixels: bool = False) -> Dataset:
    with file.open() as stream:
        # pydicom often seeks backward, which without a buffer decompresses a zip member again.
        source: Any = stream  # the stubs of pydicom and io disagree on the protocol of a binary file
        if file.member and with_pixels:
            source = io.BytesIO(stream.read(2 * MAX_VOXELS))
        elif file.member:
            source = io.BufferedReader(source, HEADER_BUFFER_BYTES)
        dataset = pydicom.dcmread(source, stop_before_pixels=not with_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit_vr = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
        )
    return dataset


def _get_tag_value(dataset: Dataset, index: int, group: str, *keywords: str) -> Any:
    """Return the first of `keywords` in frame `index`'s functional groups, the shared groups or the top level."""
    items = [*dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1]]
    items += dataset.get("SharedFunctionalGroupsSequence", [])
    containers: list[Dataset] = []
    for item in items:
        containers += item.get(group, []) if group else []
        containers.append(item)  # some writers omit the group's sequence around a tag
    for container in [*containers, dataset]:
        for keyword in keywords:
            if (value := container.get(keyword)) not in (None, ""):
                return value
    return None


def _get_geometry_tag(file: StoredFile, dataset: Dataset, index: int, keyword: str) -> np.ndarray:
    group, length = GEOMETRY_TAGS[keyword]
    values = np.array(_get_tag_value(dataset, index, group, keyword) or [], float, ndmin=1)
    is_degenerate = keyword != "ImagePositionPatient" and not values.any()
    if len(values) != length or not np.isfinite(values).all() or is_degenerate:
        raise InputError(f"{file} has no valid {keyword}, so its geometry is unknown. Export it with that tag.")
    return values


def _parse_frame(file: StoredFile, dataset: Dataset, index: int, frame_count: int) -> Frame:
    origin = _get_geometry_tag(file, dataset, index, "ImagePositionPatient")
    directions = _get_geometry_tag(file, dataset, index, "ImageOrientationPatient").reshape(2, 3).T
    spacing = _get_geometry_tag(file, dataset, index, "PixelSpacing")
    if spacing.min() <= 0 or not np.allclose(directions.T @ directions, np.eye(2), atol=0.01):
        raise InputError(f"{file} has an invalid PixelSpacing or ImageOrientationPatient. Export it again.")
    number = dataset.get("InstanceNumber")
    if frame_count > 1:
        number = _get_tag_value(dataset, index, "FrameContentSequence", "InStackPositionNumber") or index + 1
    split_values = {name: str(_get_tag_value(dataset, index, *tags)) for name, tags in SPLIT_TAGS.items()}
    steps = directions / np.linalg.norm(directions, axis=0) * spacing[::-1]
    shape = int(dataset.Columns), int(dataset.Rows)
    return Frame(file, index, None if number in (None, "") else int(number), shape, origin, steps, split_values)


def add_geometry_groups(dataset: Dataset, reference_index: int) -> None:
    """Put each geometry tag of a multi-frame `dataset` into its standard functional group, wherever it was stored.

    The shared orientation and pixel spacing are those of the frame at `reference_index`.
    """
    frame_items = dataset.PerFrameFunctionalGroupsSequence
    shared_item = (dataset.get("SharedFunctionalGroupsSequence") or [Dataset()])[0]
    dataset.SharedFunctionalGroupsSequence = [shared_item]
    for keyword, (group, _) in GEOMETRY_TAGS.items():
        targets = enumerate(frame_items) if keyword == "ImagePositionPatient" else [(reference_index, shared_item)]
        for index, item in targets:
            value = _get_tag_value(dataset, index, group, keyword)
            group_item = (item.get(group) or frame_items[index].get(group) or [Dataset()])[0]
            setattr(group_item, keyword, value)
            setattr(item, group, [group_item])


def _is_truncated(dataset: Dataset, sop_class: uid.UID) -> bool:
    if "BitsAllocated" in dataset or sop_class == uid.MediaStorageDirectoryStorage:
        return False
    return "Image Storage" in sop_class.name or (sop_class.type != "SOP Class" and "SeriesInstanceUID" not in dataset)


def _get_skip_reason(dataset: Dataset, sop_class: uid.UID, modality: str) -> str:
    """Return why `dataset` is not part of a scan, or an empty string if it is."""
    if sop_class == uid.MediaStorageDirectoryStorage:
        return "an index file"
    if modality not in SCAN_MODALITIES:
        return f"of the modality {modality}"
    if "Rows" not in dataset:
        return f"not an image ({sop_class.name})"
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return "a color image"
    image_types = {str(value).upper() for value in np.array(dataset.get("ImageType") or [], ndmin=1)}
    for reason, excluded_types in NON_SLICE_IMAGE_TYPES.items():
        if image_types & excluded_types:
            return reason
    has_position = _get_tag_value(dataset, 0, "PlanePositionSequence", "ImagePositionPatient") is not None
    return "a screenshot or dose report" if "Secondary Capture" in sop_class.name and not has_position else ""


def read_header(file: StoredFile) -> Header:
    """Parse `file` without its pixels. An error is returned in `Header.problem`, not raised."""
    header = Header(file)
    try:
        with warnings.catch_warnings(action="ignore"):  # pydicom warns of many harmless violations of the standard
            dataset = read_dataset(file)
            header.patient = str(dataset.get("PatientID", ""))
            header.modality = str(dataset.get("Modality") or "")
            sop_class = uid.UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID)
            if _is_truncated(dataset, sop_class):
                raise EOFError("it ends before its pixel data")
            header.skip_reason = _get_skip_reason(dataset, sop_class, header.modality)
            header.series = str(dataset.get("SeriesInstanceUID") or "")
            header.series_number = str(_get_tag_value(dataset, 0, "", "SeriesNumber") or "")
            frame_count = int(dataset.get("NumberOfFrames") or 1)
            if not header.skip_reason:
                if frame_count > max(1, len(dataset.get("PerFrameFunctionalGroupsSequence", []))):
                    raise InputError(f"{file} has no ImagePositionPatient for each frame. Export it as single slices.")
                header.frames = [_parse_frame(file, dataset, index, frame_count) for index in range(frame_count)]
    except InputError as error:
        header.problem = str(error)
    except Exception as error:  # pydicom can raise any exception for a corrupt file
        header.problem = f"{file} is truncated or corrupt ({error}). Copy it again, or move it out of the directory."
    return header


def read_pixels(file: StoredFile, indices: list[int]) -> list[np.ndarray]:
    """Return the frames at `indices` as float32 (columns, rows), each with its rescale slope and intercept applied."""
    try:
        dataset = read_dataset(file, with_pixels=True)
        planes = []
        for index, pixels in zip(indices, iter_pixels(dataset, indices=indices), strict=True):
            slope = _get_tag_value(dataset, index, "PixelValueTransformationSequence", "RescaleSlope")
            intercept = _get_tag_value(dataset, index, "PixelValueTransformationSequence", "RescaleIntercept")
            if "ModalityLUTSequence" in dataset:
                pixels = apply_modality_lut(pixels, dataset)
            planes.append(pixels.T.astype(np.float32) * np.float32(slope or 1) + np.float32(intercept or 0))
        return planes
    except MemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{file} is truncated or corrupt ({cause}). Copy it again.") from error
