"""Reads which patient and which scan a DICOM file belongs to."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset

from wmcg_nnunet.archives import StoredFile
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.dicom.frames import read_dataset

LABEL_MODALITIES = ("SEG", "RTSTRUCT")


@dataclass(frozen=True)
class DicomIdentity:
    """The UIDs of a scan's file are its own. Those of a SEG or RTSTRUCT are of the scans that it refers to."""

    modality: str
    description: str
    patient_id: str
    patient_name: str
    series_uids: frozenset[str]
    frame_uids: frozenset[str]  # frames of reference


@contextmanager
def open_dataset(path: Path, with_pixels: bool = False) -> Iterator[Dataset]:
    """Yield the dataset at `path`. pydicom parses lazily, so errors within the block become InputError too."""
    try:
        with warnings.catch_warnings(action="ignore"):  # pydicom warns of many harmless violations of the standard
            yield read_dataset(StoredFile(path), with_pixels)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # pydicom can raise any exception for a corrupt file
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is truncated or corrupt ({cause}). Copy or export it again.") from error


def _collect_uids(items: list[Dataset], keyword: str) -> frozenset[str]:
    return frozenset(str(item.get(keyword)) for item in items if item.get(keyword))


def read_identity(path: Path) -> DicomIdentity:
    with open_dataset(path) as dataset:
        modality = str(dataset.get("Modality") or "")
        frames = [dataset, *dataset.get("ReferencedFrameOfReferenceSequence", [])]
        studies = [study for frame in frames for study in frame.get("RTReferencedStudySequence", [])]
        series = [item for study in studies for item in study.get("RTReferencedSeriesSequence", [])]
        series += dataset.get("ReferencedSeriesSequence", [])
        return DicomIdentity(
            modality,
            str(dataset.get("SeriesDescription") or ""),
            str(dataset.get("PatientID") or "").strip(),
            str(dataset.get("PatientName") or "").strip(" ^"),
            _collect_uids(series if modality in LABEL_MODALITIES else [dataset], "SeriesInstanceUID"),
            _collect_uids(frames, "FrameOfReferenceUID"),
        )
