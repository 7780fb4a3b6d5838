"""The Python interface for segmenting scans, on which `wmcg predict` is built."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, overload

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from wmcg_nnunet.archives import extract_files, list_members
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.channel_names import check_argument_order
from wmcg_nnunet.images.files import get_image_header, validate_image
from wmcg_nnunet.images.finding import VolumeReader, find_scans
from wmcg_nnunet.images.geometry import check_size, copy_geometry, get_array, get_spacing_in_mm
from wmcg_nnunet.images.itk import convert_from_simpleitk, convert_to_simpleitk, get_simpleitk_header
from wmcg_nnunet.images.memory import VolumeHeader, require_memory
from wmcg_nnunet.images.segments import describe_labels
from wmcg_nnunet.inference.compatibility import (
    check_channel_contents,
    check_ensemble,
    get_channel_file_names,
    get_channel_modality,
)
from wmcg_nnunet.inference.postprocessing import POSTPROCESSING_FILE_NAMES, Postprocessing
from wmcg_nnunet.inference.preprocessing import CASCADE_ERROR_MESSAGE, PreprocessedCase
from wmcg_nnunet.inference.provenance import identify_models
from wmcg_nnunet.inference.review.agreement import Agreement
from wmcg_nnunet.inference.review.evidence import Evidence
from wmcg_nnunet.inference.review.features import create_lattice
from wmcg_nnunet.inference.review.schema import Review
from wmcg_nnunet.inference.review.scoring import Reviewer
from wmcg_nnunet.inference.segmenter import Segmenter
from wmcg_nnunet.inference.sliding_window import ProgressCallback
from wmcg_nnunet.integration.compatibility import CHECKPOINT_SUFFIXES
from wmcg_nnunet.ops.gpu import choose_device
from wmcg_nnunet.results.models import TrainedModel

PathLike = str | os.PathLike[str]
type Scan = PathLike | nib.spatialimages.SpatialImage | sitk.Image
type OutputImage = nib.Nifti1Image | sitk.Image


@contextmanager
def _open_model_directory(model: Path, checkpoint: str) -> Iterator[Path]:
    """Yield the directory of `model`. An archive from nnUNetv2_export_model_to_zip is extracted temporarily."""
    if not model.is_file() or model.suffix.lower() != ".zip":
        yield model
        return
    files = list_members(model)
    directories = sorted(
        {file.member_path.parents[1] for file in files if file.member_path.match("fold_*/checkpoint_*")}
    )
    if len(directories) != 1:
        model_names = "".join(f", {directory.name}" for directory in directories)
        raise InputError(
            f"{model} holds {len(directories)} models{model_names}. Pass an archive with one model, or extract it and "
            "pass a model directory."
        )
    checkpoint_names = [f"checkpoint_{checkpoint}{suffix}" for suffix in CHECKPOINT_SUFFIXES]
    required_names = ("plans.json", "dataset.json", *POSTPROCESSING_FILE_NAMES, *checkpoint_names)
    required_files = [file for file in files if file.member_path.name in required_names]
    with TemporaryDirectory() as temporary_directory:
        extract_files(required_files, Path(temporary_directory), lambda file: file.member_path)
        yield Path(temporary_directory, directories[0])


def _get_path(scan: Scan) -> Path | None:
    """Return the path that `scan` is, or was loaded from."""
    path = scan.get_filename() if isinstance(scan, nib.spatialimages.SpatialImage) else scan
    return Path(path) if isinstance(path, str | os.PathLike) else None


@dataclass
class PredictionJob:
    """A preprocessed scan, ready for `Predictor.predict_preprocessed`."""

    scan: nib.Nifti1Image  # the first channel, whose grid the outputs have
    cases: list[PreprocessedCase]  # for each model
    with_probabilities: bool
    with_review: bool = False
    review: Review | None = None  # `predict_preprocessed` sets it if `with_review`


class Predictor:
    """Loads a trained nnU-Net model or an ensemble once, and segments scans with it.

    Calling the predictor preprocesses a scan, runs sliding-window inference, and returns a mask on the scan's grid.
    The logits of a model's folds are averaged, and so are the probabilities of an ensemble's models.

    Args:
        model: A model directory (`<trainer>__<plans>__<configuration>`), one of its `fold_N` directories, or an
            archive from `nnUNetv2_export_model_to_zip`. A sequence of them forms an ensemble.
        device: A PyTorch device, such as `"cpu"` or `"cuda:1"`. `"auto"` selects the GPU if there is one.
        folds: The folds to use, such as `[0, 1]` or `["all"]`. The default is every numbered fold that has the
            `checkpoint`, or the fold `all` if there is none.
        checkpoint: The checkpoint to load: `"final"`, `"best"` or `"latest"`.
        mirror: Whether to average over flips along the mirror axes of the training (test-time augmentation).
        fast: Whether to trade some accuracy for speed. It disables mirroring, raises the window step from 0.5 to 0.8
            of a patch, and runs only the first fold on windows that this fold predicts as background.
        postprocess: Whether to apply the post-processing that `nnUNetv2_find_best_configuration` chose, if any.
        check_units: Whether to reject a scan whose spacing or Hounsfield units are implausible for the training data,
            or that has two identical channels.

    Raises:
        InputError: If `model` is not a trained model, a fold lacks the `checkpoint`, the GPU is unusable, or the
            models of an ensemble differ in labels or channels. The second stage of a cascade and plans with a custom
            output resampling are rejected too; they require `nnUNetv2_predict`.

    Examples:
        ```python
        predictor = Predictor("model.zip", device="cuda")
        mask = predictor("scan.nii.gz")
        mask, probabilities = predictor("scan.nii.gz", probabilities=True)
        ```
    """

    def __init__(
        self,
        model: PathLike | Sequence[PathLike],
        device: str | torch.device = "auto",
        *,
        folds: Sequence[int | str] | None = None,
        checkpoint: str = "final",
        mirror: bool = True,
        fast: bool = False,
        postprocess: bool = True,
        check_units: bool = True,
    ) -> None:
        self.device = choose_device(str(device))
        paths = [Path(model)] if isinstance(model, str | os.PathLike) else list(map(Path, model))
        with ExitStack() as stack:
            directories = [stack.enter_context(_open_model_directory(path, checkpoint)) for path in paths]
            models = [TrainedModel(directory, folds, checkpoint) for directory in directories]
            check_ensemble(models)
            self.postprocessing = (
                Postprocessing.load([model.directory for model in models], models[0].folds)
                if postprocess
                else Postprocessing([])
            )
            options = {"checkpoint": checkpoint, "mirror": mirror, "fast": fast}
            self.identity = identify_models(paths, models, options | {"postprocess": self.postprocessing.steps})
        if any(member.configuration.previous_stage_name for member in models):
            raise InputError(CASCADE_ERROR_MESSAGE)
        self.model = models[0]
        self.check_units = check_units
        self.segmenters = [Segmenter(member, self.device, mirror, fast, check_units) for member in models]
        self.reviewer = Reviewer(models, self.postprocessing)

    @property
    def labels(self) -> dict[int, str]:
        """The name of each nonzero mask value. With nested regions, a name can be like "kidney without tumor"."""
        return describe_labels(self.model.label_groups)

    @property
    def regions(self) -> dict[str, list[int]]:
        """The mask values that make up each named label or region."""
        return self.model.label_groups

    def describe(self) -> list[str]:
        """Return lines of text that list each model's folds, mirror axes and device, and the post-processing."""
        lines = []
        for segmenter in self.segmenters:
            model = segmenter.model
            lines.append(
                f"{model.directory.name}: folds {', '.join(model.folds)}, mirror axes {segmenter.mirror_axes}, on "
                f"{self.device}"
            )
            if model.orientation is None:
                lines.append("The model does not record its training orientation, so scans are not reoriented.")
        if self.reviewer.statistics is None:
            lines.append("The model has no statistics of its training data, so the review cannot tell what is unusual.")
        if self.postprocessing.steps:
            lines.append(self.postprocessing.describe(self.model.label_names))
        return lines

    @overload
    def __call__(
        self, *channels: Scan, probabilities: Literal[False] = False, review: Literal[False] = False
    ) -> OutputImage: ...
    @overload
    def __call__(
        self, *channels: Scan, probabilities: Literal[True], review: Literal[False] = False
    ) -> tuple[OutputImage, OutputImage]: ...
    @overload
    def __call__(
        self, *channels: Scan, probabilities: Literal[False] = False, review: Literal[True]
    ) -> tuple[OutputImage, Review]: ...
    @overload
    def __call__(
        self, *channels: Scan, probabilities: Literal[True], review: Literal[True]
    ) -> tuple[OutputImage, OutputImage, Review]: ...
    def __call__(self, *channels: Scan, probabilities: bool = False, review: bool = False) -> OutputImage | tuple:
        """Segment one scan.

        Args:
            *channels: One 3D volume per input channel, in the model's channel order and on one grid. Each is a nibabel
                image, a SimpleITK image, or the path of a NIfTI, NRRD or MetaImage file or of a DICOM series. A single
                directory or zip archive with the files `CASE_0000`, `CASE_0001` and so on provides all channels.
                So does a case's directory, such as one with `T1.nii.gz` and `T2.nii.gz`, if the model was trained from
                that layout.
            probabilities: Whether to also return the probabilities.
            review: Whether to also return a `Review`: the scores and reasons that `wmcg predict` writes to review.csv.

        Returns:
            The mask, or a tuple of it, the probabilities and the review, as far as they are requested.
            The mask and the probabilities have the geometry of the first channel. Both are SimpleITK images if
            that channel is one, and otherwise `nibabel.Nifti1Image`. The mask has the shape `(X, Y, Z)` and the type
            uint8 (int16 with labels above 255). The probabilities are float32 and not post-processed, with the shape
            `(X, Y, Z, classes)`, or as a vector image in SimpleITK. The classes include the background, except in a
            region-based model, which has one per region.

        Raises:
            InputError: If a channel is unreadable, constant, not finite or without orientation, the channels do not
                match the model or each other, the unit check fails, the estimated memory exceeds the available
                memory, or the network's output is not finite.
        """
        paths = [path for path in map(_get_path, channels) if path]
        if len(paths) == len(channels) > 1:
            check_argument_order(paths, get_channel_file_names(self.model))
        # A single argument can be a directory with all channels.
        channel_count = self.model.channel_count if len(channels) == 1 else None
        readers = [
            reader for index, scan in enumerate(channels) for reader in self._create_readers(scan, index, channel_count)
        ]
        images = self.load_channels(readers, probabilities)
        job = self.preprocess(images, probabilities, review)
        mask, probability_image = self.predict_preprocessed(job)
        if isinstance(channels[0], sitk.Image):
            mask = convert_to_simpleitk(mask, channels[0])
            probability_image = (
                None if probability_image is None else convert_to_simpleitk(probability_image, channels[0])
            )
        extras = [extra for extra in (probability_image, job.review) if extra is not None]
        return (mask, *extras) if extras else mask

    def _create_readers(self, scan: Scan, index: int, channel_count: int | None) -> list[VolumeReader]:
        name = "The image"
        if isinstance(scan, str | os.PathLike):
            modality = get_channel_modality(self.model, index)
            file_names = get_channel_file_names(self.model) if channel_count else []
            cases = find_scans(Path(scan), channel_count, modality, channel_file_names=file_names).cases
            if len(cases) > 1:
                raise InputError(f"{scan} holds {len(cases)} scans. Pass a file of one scan, or use `wmcg predict`.")
            return cases[0].get_readers()
        if isinstance(scan, sitk.Image):
            read_header = partial(get_simpleitk_header, scan, name)
            return [VolumeReader(read_header, lambda: validate_image(convert_from_simpleitk(scan, name), name))]
        if not isinstance(scan, nib.spatialimages.SpatialImage):
            raise InputError(f"A {type(scan).__name__} has no geometry. Pass a path, or a nibabel or SimpleITK image.")
        return [VolumeReader(partial(get_image_header, scan, name), partial(validate_image, scan, name))]

    def _check_memory(self, headers: Sequence[VolumeHeader], with_probabilities: bool) -> None:
        for header in headers:
            check_size(header.shape, "The scan")
        grid = headers[0].create_placeholder()
        byte_count = sum(header.byte_count for header in headers)
        for segmenter in self.segmenters:
            segmenter.preprocessor.check_grid(grid)
            byte_count += segmenter.estimate_host_bytes(grid)
        if with_probabilities or len(self.segmenters) > 1:
            probability_bytes = 4 * headers[0].voxel_count * self.model.labels.num_segmentation_heads
            # An ensemble holds the running sum and one model's probabilities.
            byte_count += probability_bytes * min(len(self.segmenters), 2)
        require_memory(byte_count, "The scan")

    def load_channels(self, readers: Sequence[VolumeReader], with_probabilities: bool) -> list[nib.Nifti1Image]:
        """Read a case's channels, unless their headers show that its prediction cannot fit in memory."""
        self.segmenters[0].preprocessor.check_channel_count(len(readers))
        self._check_memory([reader.read_header() for reader in readers], with_probabilities)
        return [reader.read_image() for reader in readers]

    def preprocess(
        self, channels: Sequence[nib.Nifti1Image], with_probabilities: bool = False, with_review: bool = False
    ) -> PredictionJob:
        """Validate and preprocess `channels`. This can run while `predict_preprocessed` works on another scan."""
        for segmenter in self.segmenters:
            segmenter.preprocessor.check_channels(channels)
        check_channel_contents(self.model, channels, self.check_units)
        cases = [segmenter.preprocessor(channels) for segmenter in self.segmenters]
        return PredictionJob(channels[0], cases, with_probabilities, with_review)

    def _average_probabilities(
        self, job: PredictionJob, logits: Sequence[Iterator[Tensor]], agreement: Agreement | None
    ) -> np.ndarray:
        total: np.ndarray | None = None
        sampled_masks = []
        for segmenter, case, slabs in zip(self.segmenters, job.cases, logits, strict=True):
            probabilities = get_array(segmenter.restore_probabilities(case, slabs))
            if agreement:
                samples = probabilities[create_lattice(job.scan.shape, get_spacing_in_mm(job.scan).tolist())]
                sampled_masks.append(torch.from_numpy(segmenter.resampler.convert_to_mask(samples.T)))
            total = probabilities if total is None else np.add(total, probabilities, out=total)
        if agreement:
            agreement.add(sampled_masks)
        assert total is not None  # check_ensemble requires at least one model
        total /= len(self.segmenters)
        return total

    def predict_preprocessed(
        self, job: PredictionJob, progress: ProgressCallback | None = None
    ) -> tuple[nib.Nifti1Image, nib.Nifti1Image | None]:
        """Return the mask, and the probabilities if `job` asks for them. Post-processing changes only the mask."""
        evidence: list[Evidence] = []
        logits = []
        for segmenter, case in zip(self.segmenters, job.cases, strict=True):
            if job.with_review:
                evidence.append(segmenter.create_evidence(case))
            logits.append(segmenter.predict_logits(case.voxels, progress, evidence[-1] if evidence else None))
        agreement = Agreement(len(evidence), self.model.labels) if len(evidence) > 1 else None
        probabilities = None
        if len(self.segmenters) == 1 and not job.with_probabilities:
            mask = get_array(self.segmenters[0].restore_mask(job.cases[0], logits[0]))
        else:
            probabilities = self._average_probabilities(job, logits, agreement)
            mask = self.segmenters[0].resampler.convert_to_mask(probabilities.T).T
        self.postprocessing.apply(mask)
        mask_image = copy_geometry(job.scan, mask)
        if job.with_review:
            job.review = self.reviewer.review(mask_image, evidence, agreement)
        if probabilities is None or not job.with_probabilities:
            return mask_image, None
        return mask_image, copy_geometry(job.scan, probabilities)
