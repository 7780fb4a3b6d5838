"""The cases that a search for scans returns."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import nibabel as nib

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.memory import VolumeHeader

if TYPE_CHECKING:
    from wmcg_nnunet.images.dicom.series import Series


@dataclass
class VolumeReader:
    """Reads one channel in two steps, so that it can be refused before its voxels are loaded."""

    read_header: Callable[[], VolumeHeader]
    read_image: Callable[[], nib.Nifti1Image]


@dataclass
class Case:
    """The scan of one patient, with all its channels. No voxel is loaded until it is read."""

    name: str  # the stem of its output files
    source: str  # its location, for messages
    files: list[Path] = field(default_factory=list)
    readers: list[VolumeReader] = field(default_factory=list)  # one per channel
    series: "Series | None" = None
    problem: str = ""  # the message of the InputError that reading it raises
    location: Path = Path()  # the virtual path of its first file, or its series' location

    def get_readers(self) -> list[VolumeReader]:
        if self.problem:
            raise InputError(self.problem)
        return self.readers

    def read(self) -> list[nib.Nifti1Image]:
        return [reader.read_image() for reader in self.get_readers()]


@dataclass
class ScanSearchResult:
    cases: list[Case] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # each with the reason


def get_case_name(path: Path, root: Path) -> str:
    """Join the components of `path` below `root` with underscores. Bytes that are not UTF-8 are percent-encoded."""
    parts = path.relative_to(root).parts or [root.resolve().name]
    name = "_".join(re.sub(r"(?i)\.zip$", "", part) for part in parts)
    return re.sub("[\udc80-\udcff]", lambda byte: quote(os.fsencode(byte[0])), name)
