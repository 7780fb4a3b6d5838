"""Identifies the scan and the model of a prediction by their content, so that neither depends on a path."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

from wmcg_nnunet.images.finding import Case
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.results.checksums import read_checksums
from wmcg_nnunet.results.models import TrainedModel


@dataclass(frozen=True)
class Identity:
    """Both fields are empty where the identity is unknown."""

    description: str = ""
    digest: str = ""


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def identify_scan(case: Case, channels: Sequence[nib.Nifti1Image]) -> Identity:
    """The digest covers each channel's voxels and geometry, and the DICOM series to which a SEG would refer."""
    digest = hashlib.sha256()
    if case.series:
        header = case.series.headers[0]
        digest.update(repr((header.patient, header.series)).encode())
    for channel in channels:
        voxels = get_array(channel)
        digest.update(repr((voxels.shape, voxels.dtype.str, channel.affine.round(4).tolist())).encode())
        digest.update(np.ascontiguousarray(voxels.T).data)  # readers return Fortran order, so this is no copy
    return Identity(case.source, digest.hexdigest())


def identify_models(paths: Sequence[Path], models: Sequence[TrainedModel], options: dict[str, object]) -> Identity:
    """The digest covers the checkpoints and the `options` that affect a mask."""
    names = [f"{path.absolute()} (folds {' '.join(model.folds)})" for path, model in zip(paths, models, strict=True)]
    settings = " ".join(f"{name}={value}" for name, value in options.items())
    checksums = [
        (read_checksums(checkpoint) or compute_file_digest(checkpoint))
        for model in models
        for checkpoint in model.checkpoints
    ]
    digest = hashlib.sha256(repr((checksums, settings)).encode())
    return Identity(f"{' + '.join(names)} {settings}", digest.hexdigest())
