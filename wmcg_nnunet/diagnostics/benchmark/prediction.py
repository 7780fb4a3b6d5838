"""The benchmark's part `predict`: file to file with full-width networks, whose weights are untrained."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel as nib
import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from wmcg_nnunet.config.plans import DEFAULT_EXPORT
from wmcg_nnunet.diagnostics.benchmark.baselines import (
    BTCV_SPACING,
    nnUNetTrainerMonaiBaseline,
    pad_for_monai,
    plan_upstream_unet,
)
from wmcg_nnunet.diagnostics.benchmark.commands import DATASET, SCAN_SPACING, TRAINER, Workspace
from wmcg_nnunet.diagnostics.benchmark.records import PACKAGE, Measurement, Workload, create_measurement, format_shape
from wmcg_nnunet.diagnostics.benchmark.scans import make_large_phantom
from wmcg_nnunet.files import write_json
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.inference.resampling import DEFAULT_IMAGE_RESAMPLING
from wmcg_nnunet.inference.sliding_window import DEFAULT_STEP
from wmcg_nnunet.integration.compatibility import CHECKPOINT_SUFFIXES
from wmcg_nnunet.results.checkpoints import write_checkpoint
from wmcg_nnunet.trainers.trainer import find_trainer

PART = "Prediction from file to file"
BASELINES = {"MONAI's MedNeXt-S k5": nnUNetTrainerMonaiBaseline, "nnU-Net's U-Net": nnUNetTrainer}
CT_INTENSITIES = {
    "min": -1024.0, "max": 3071.0, "percentile_00_5": -960.0, "percentile_99_5": 330.0, "mean": 80.0, "median": 100.0,
    "std": 140.0,
}  # fmt: skip
WARMUP_SHAPE = (8, 8, 8)


def _get_network_spacing(
    scan_shape: Sequence[int], patch: Sequence[int], window_counts: Sequence[int] | None
) -> list[float]:
    """Return BTCV's spacing, or the one at which the scan has `window_counts` windows along its axes."""
    if window_counts is None:
        return BTCV_SPACING
    grid = np.multiply(patch, 1 + DEFAULT_STEP * (np.array(window_counts) - 1))
    return (np.multiply(scan_shape, SCAN_SPACING[::-1]) / grid).tolist()


def _count_windows(scan_shape: Sequence[int], patch: Sequence[int], spacing: Sequence[float]) -> int:
    grid = np.maximum(compute_new_shape(scan_shape, SCAN_SPACING[::-1], spacing), patch)
    return prod(map(len, compute_steps_for_sliding_window(tuple(grid), tuple(patch), DEFAULT_STEP)))


def _create_plans(architecture: dict[str, Any], patch: Sequence[int], spacing: Sequence[float]) -> dict[str, Any]:
    """Return the entries of nnU-Net's default plans for a CT that prediction reads."""
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch),
        "spacing": list(spacing),
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": architecture,
    }
    label_resampling = DEFAULT_EXPORT[0], DEFAULT_EXPORT[1] | {"is_seg": True}
    resamplings = {"data": DEFAULT_IMAGE_RESAMPLING, "seg": label_resampling, "probabilities": DEFAULT_EXPORT}
    for name, (function_name, arguments) in resamplings.items():
        configuration |= {f"resampling_fn_{name}": function_name, f"resampling_fn_{name}_kwargs": arguments}
    return {
        "dataset_name": DATASET,
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "label_manager": "LabelManager",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {"0": CT_INTENSITIES},
        "configurations": {"timed": configuration},
    }


def _write_model(workspace: Workspace, trainer: type[nnUNetTrainer], plans: dict[str, Any], class_count: int) -> None:
    directory = workspace.get_model_directory(trainer.__name__)
    (directory / "fold_0").mkdir(parents=True)
    labels = {"background": 0} | {f"label {label}": label for label in range(1, class_count)}
    write_json(directory / "dataset.json", {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"})
    write_json(directory / "plans.json", plans)
    manager = PlansManager(plans)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = trainer.build_network_architecture(manager, manager.get_configuration("timed"), 1, class_count, False)
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": trainer.__name__,
        "init_args": {"configuration": "timed"},
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    write_checkpoint(directory / f"fold_0/checkpoint_final{CHECKPOINT_SUFFIXES[0]}", checkpoint)


def _write_scan(directory: Path, shape: Sequence[int]) -> Path:
    directory.mkdir()
    voxels = get_array(make_large_phantom(shape[::-1])[0])
    nib.save(nib.Nifti1Image(voxels, np.diag([*SCAN_SPACING, 1])), directory / "scan_0000.nii.gz")
    return directory


def measure_prediction(
    workload: Workload,
    device: torch.device,
    scan_shape: Sequence[int],
    window_counts: Sequence[int] | None,
    use_mirroring: bool,
    has_baselines: bool,
) -> Iterator[Measurement]:
    """Time one command per network, with the same scan, patch and windows."""
    architecture, patch = plan_upstream_unet(pad_for_monai(workload.patch))
    spacing = _get_network_spacing(scan_shape, patch, window_counts)
    plans = _create_plans(architecture, patch, spacing)
    windows = f"{_count_windows(scan_shape, patch, spacing)} windows of {format_shape(patch)}"
    case = f"{format_shape(scan_shape)}, {windows}, {'8 mirrors' if use_mirroring else 'no mirrors'}"
    program = "nnUNetv2_predict_streaming" if find_spec("nnunetv2.inference.predict_streaming") else "nnUNetv2_predict"
    with TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory), device)
        scans = _write_scan(workspace.directory / "scans", scan_shape)
        _write_model(workspace, find_trainer(TRAINER), plans, workload.class_count)
        # A prediction of one window fills the kernel caches.
        warmup_scans = _write_scan(workspace.directory / "warm-up scans", WARMUP_SHAPE)
        workspace.time_command(*workspace.get_prediction_command(warmup_scans, "warm-up", False), "--no-check-units")
        command = workspace.get_prediction_command(scans, PACKAGE, use_mirroring)
        yield create_measurement(PART, case, "s", PACKAGE, workspace.time_command(*command, "--no-check-units"))
        for name, trainer in BASELINES.items() if has_baselines else ():
            _write_model(workspace, trainer, plans, workload.class_count)
            command = workspace.get_upstream_prediction_command(program, trainer.__name__, scans, name, use_mirroring)
            yield create_measurement(PART, case, "s", f"{name}, {program}", workspace.time_command(*command))
