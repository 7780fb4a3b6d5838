"""Times the work around the network, on a scan of BTCV's size and on one core."""

from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import cast

import nibabel as nib
import numpy as np
import torch

from wmcg_nnunet.datasets.btcv import LABEL_NAMES
from wmcg_nnunet.datasets.phantoms import DEFAULT_SHAPE, DEFAULT_SPACING, make_phantom
from wmcg_nnunet.diagnostics.benchmark.commands import compute_foreground_agreement
from wmcg_nnunet.diagnostics.benchmark.measure import measure_seconds
from wmcg_nnunet.diagnostics.benchmark.records import (
    PACKAGE,
    Measurement,
    Sample,
    create_measurement,
    create_measurements,
)
from wmcg_nnunet.diagnostics.benchmark.scheduling import run_candidate
from wmcg_nnunet.diagnostics.demo import run_demo
from wmcg_nnunet.diagnostics.processes import run_command
from wmcg_nnunet.evaluation.metrics import compute_label_dice
from wmcg_nnunet.evaluation.report.entries import MaskPair, ReportSource
from wmcg_nnunet.evaluation.report.labeling import Labeling
from wmcg_nnunet.evaluation.report.scoring import score_entry
from wmcg_nnunet.images.finding import Case
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.inference.outputs import PredictionWriter
from wmcg_nnunet.inference.resampling import iterate_sample_chunks
from wmcg_nnunet.inference.segmenter import Segmenter
from wmcg_nnunet.inference.sliding_window import SlidingWindow
from wmcg_nnunet.ops.stitching import get_kernels
from wmcg_nnunet.results.locations import ROOTS
from wmcg_nnunet.results.models import TrainedModel, get_names_by_label

PART = "Around the network"
CPU = torch.device("cpu")
SCAN_SHAPE = (512, 512, 150)
PATCH = (48, 192, 192)
NETWORK_SCALE = 0.92  # a scan's 0.7 mm over the 0.76 mm of BTCV's plans
LABELS = {name: [label] for label, name in enumerate(LABEL_NAMES, 1)}
STAGES = ("window sums, resampling and argmax", "writing mask, volumes and overlay", "report", "robustness Dice")


def make_large_phantom(shape: Sequence[int]) -> tuple[nib.Nifti1Image, nib.Nifti1Image]:
    """Return a scan and a mask with the demo's field of view in `shape` voxels, and its 3 labels split into 13."""
    small_shape = [min(length, 128) for length in shape]
    image, labels = map(get_array, make_phantom(99, tuple(small_shape)))
    depth = small_shape[2]
    labels = np.where(labels > 0, 1 + (4 * labels + np.arange(depth) * 12 // depth) % len(LABEL_NAMES), 0)
    indices = np.ix_(*(np.arange(new) * old // new for new, old in zip(shape[::-1], small_shape[::-1], strict=True)))
    affine = np.diag([*np.multiply(DEFAULT_SHAPE, DEFAULT_SPACING) / shape, 1])
    image = image.T[indices]
    image += np.random.default_rng(0).integers(-20, 21, image.shape, np.int16)  # repeated values would compress
    return nib.Nifti1Image(image.T, affine), nib.Nifti1Image(labels.astype(np.uint8).T[indices].T, affine)


def _get_network_grid(shape: Sequence[int]) -> list[int]:
    return [shape[2], *(round(length * NETWORK_SCALE) for length in shape[:2])]


def _stitch_windows(shape: Sequence[int]) -> None:
    """Run the sliding window and the resampling, with one patch of smooth logits in place of the network."""
    coarse = torch.randn(1, len(LABEL_NAMES) + 1, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    logits = torch.nn.functional.interpolate(coarse, PATCH, mode="trilinear")
    logits = logits.contiguous(memory_format=torch.channels_last_3d)
    grid = _get_network_grid(shape)
    positions = [torch.linspace(0, old - 1, new) for old, new in zip(grid, shape[::-1], strict=True)]
    slabs = SlidingWindow(lambda _: logits, logits.shape[1], PATCH, [], CPU).iterate_logits(torch.zeros(1, *grid))
    for chunk, chunk_positions in iterate_sample_chunks(slabs, positions):
        get_kernels(chunk).interpolate_argmax(chunk, chunk_positions)


def _time_stages(shape: tuple[int, ...]) -> Iterator[Sample]:
    torch.set_num_threads(1)
    scan, mask = make_large_phantom(shape)
    reference = nib.Nifti1Image(np.roll(get_array(mask), (5, 3, 1), (0, 1, 2)), mask.affine)
    model = cast(TrainedModel, SimpleNamespace(label_groups=LABELS, label_names=get_names_by_label(LABELS)))
    _stitch_windows(PATCH[::-1])  # compiles the kernels
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        nib.save(reference, directory / "reference.nii.gz")
        entry = ReportSource(
            "", directory, [MaskPair("scan", None, directory / "scan.nii.gz", directory / "reference.nii.gz")]
        )
        writer = PredictionWriter(directory, model, ["nifti"], probabilities=False)
        writer.write(Case("warm-up", ""), *make_phantom(0), None)
        stages = (
            lambda: _stitch_windows(shape),
            lambda: writer.write(Case("scan", ""), scan, mask, None),
            lambda: score_entry(entry, Labeling(LABELS), 1.0),
            lambda: [compute_label_dice(get_array(mask), get_array(reference), LABELS) for _ in range(3)],
        )
        sample = {name: measure_seconds(stage) for name, stage in zip(STAGES, stages, strict=True)}
    yield sample


def _measure_fast_option(model_directory: Path) -> Iterator[Measurement]:
    """Use the demo's network as five folds with mirroring, on a phantom padded with air to BTCV's window count."""
    model = TrainedModel(model_directory)
    model.networks = model.networks * 5
    model.mirror_axes = (0, 1, 2)
    phantom = make_phantom(99)[0]
    patch_counts = np.divide(_get_network_grid(SCAN_SHAPE), PATCH)[::-1]
    margins = np.round((patch_counts - 1) * DEFAULT_SHAPE / 2).astype(int)
    padded = np.pad(get_array(phantom), [(margin, margin) for margin in margins], "minimum")
    scan = nib.Nifti1Image(padded, phantom.affine)

    def segment_scan(is_fast: bool) -> None:
        Segmenter(model, CPU, fast=is_fast)(scan)

    Segmenter(model, CPU, fast=True)(phantom)  # compiles the kernels
    for candidate, is_fast in {PACKAGE: True, "without --fast": False}.items():
        seconds = measure_seconds(partial(segment_scan, is_fast))
        yield create_measurement(PART, "--fast, five folds", "s", candidate, seconds)


def _measure_prediction_commands(directory: Path, model_directory: Path) -> Iterator[Measurement]:
    environment = {name: str(directory / name) for name in ROOTS} | {"OMP_NUM_THREADS": "1"}
    upstream = "nnUNetv2_predict"
    upstream_options = "-m", model_directory, "-f", 0, "-device", "cpu", "-npp", 1, "-nps", 1
    for case, scan in {"start-up": make_phantom(99)[0], "file to file": make_large_phantom(SCAN_SHAPE)[0]}.items():
        input_directory = directory / case
        input_directory.mkdir()
        nib.save(scan, input_directory / "scan_0000.nii.gz")
        commands = {
            PACKAGE: ("wmcg", "predict", model_directory, input_directory, "--device", "cpu"),
            upstream: ("nnUNetv2_predict_from_modelfolder", *upstream_options, "-i", input_directory),
        }
        # This run fills the kernel caches.
        run_command(*commands[PACKAGE], "-o", directory / "warm-up" / case, environment=environment)
        for candidate, command in commands.items():
            output = "-o", directory / candidate / case
            seconds = measure_seconds(partial(run_command, *command, *output, environment=environment, core_count=1))
            yield create_measurement(PART, case, "s", candidate, seconds)
    masks = [directory / candidate / "file to file/scan.nii.gz" for candidate in (PACKAGE, upstream)]
    yield create_measurement(PART, "foreground equal", "%", PACKAGE, compute_foreground_agreement(*masks) or 0)


def measure_scans() -> Iterator[Measurement]:
    shapes = {PACKAGE: SCAN_SHAPE, "ten times the voxels": (*SCAN_SHAPE[:2], 10 * SCAN_SHAPE[2])}
    for candidate, shape in shapes.items():
        result = run_candidate(partial(_time_stages, shape), 1)
        yield from create_measurements(result, dict.fromkeys(STAGES, "s"), PART, candidate)
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "demo")
        with redirect_stdout(StringIO()):
            run_demo(directory, "cpu", None)
        (model_directory,) = (directory / "nnUNet_results").glob("*/*")
        yield from _measure_prediction_commands(directory, model_directory)
        yield from _measure_fast_option(model_directory)
