"""Times complete commands on phantoms, with MedNeXt-S k5: the start, an epoch, and prediction from file to file."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import torch

from wmcg_nnunet.datasets.phantoms import LABELS, make_phantom, write_phantom_dataset
from wmcg_nnunet.diagnostics.benchmark.baselines import nnUNetTrainerMonaiBaseline, pad_for_monai
from wmcg_nnunet.diagnostics.benchmark.measure import measure_seconds
from wmcg_nnunet.diagnostics.benchmark.records import PACKAGE, Measurement, Workload, create_measurement, format_shape
from wmcg_nnunet.diagnostics.processes import run_command, stream_command_output
from wmcg_nnunet.files import read_json, write_json
from wmcg_nnunet.images.files import read_image
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.launch.configure import write_configuration
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.locations import ROOTS, get_model_directory

PART = "Commands"
DATASET = "Dataset001_Phantoms"
TRAINER = "nnUNetTrainerWMCG_S"
BASELINE_TRAINER = nnUNetTrainerMonaiBaseline.__name__
TRAINING_SPACING = (0.76, 0.76, 3.0)
SCAN_SPACING = (0.7, 0.7, 3.0)
CORE_COUNT = 4
CASE_COUNT = 5


def compute_foreground_agreement(first_path: Path, second_path: Path) -> float | None:
    """Return the percentage of equal labels among the voxels that either mask labels, or None if there are none."""
    first = get_array(read_image(first_path))
    second = get_array(read_image(second_path))
    foreground = (first > 0) | (second > 0)
    return 100 * float(np.mean((first == second)[foreground])) if foreground.any() else None


class Workspace:
    """nnU-Net's three directories and empty compiler caches, all inside `directory`."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        self.directory = directory
        self.device_type = device.type
        self.environment = {name: str(directory / name) for name in (*ROOTS, "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR")}
        self.environment["nnUNet_extTrainer"] = str(Path(__file__).with_name("baseline_trainer"))
        self.environment["nnUNet_def_n_proc"] = str(min(CORE_COUNT, os.cpu_count() or 1))
        self.environment["nnUNet_n_proc_DA"] = str(CORE_COUNT)

    def time_command(self, *command: object) -> float:
        return measure_seconds(lambda: run_command(*command, environment=self.environment))

    def get_training_command(self, trainer: str, configuration: str) -> list[object]:
        return ["nnUNetv2_train", 1, configuration, 0, "-tr", trainer, "-device", self.device_type]

    def get_prediction_command(self, scans: Path, output_name: str, use_mirroring: bool) -> list[object]:
        options = "-o", self.directory / output_name, "--device", self.device_type
        mirror_option = "--mirror" if use_mirroring else "--no-mirror"
        return ["wmcg", "predict", self.get_model_directory(TRAINER), scans, *options, mirror_option]

    def get_upstream_prediction_command(
        self, program: str, trainer: str, scans: Path, output_name: str, use_mirroring: bool
    ) -> list[object]:
        command = [program, "-i", scans, "-o", self.directory / output_name, "-npp", 1, "-nps", 1]
        command += ["-d", 1, "-c", "timed", "-f", 0, "-tr", trainer, "-device", self.device_type]
        return command if use_mirroring else [*command, "--disable_tta"]

    def get_model_directory(self, trainer: str) -> Path:
        return get_model_directory(self.directory / "nnUNet_results" / DATASET, trainer, "nnUNetPlans", "timed")

    def prepare_dataset(self, workload: Workload, step_count: int, scan_shape: tuple[int, ...]) -> None:
        raw_directory = self.directory / "nnUNet_raw" / DATASET
        write_phantom_dataset(raw_directory, CASE_COUNT, 0, scan_shape[::-1], TRAINING_SPACING)
        dataset_json = read_json(raw_directory / "dataset.json")
        dataset_json["labels"] |= {f"unused {label}": label for label in range(len(LABELS), workload.class_count)}
        write_json(raw_directory / "dataset.json", dataset_json)
        worker_count = min(CASE_COUNT, os.cpu_count() or 1)
        options = "-d", 1, "-c", "3d_fullres", "-np", worker_count, "-npfp", worker_count
        run_command("nnUNetv2_plan_and_preprocess", *options, environment=self.environment)
        settings = {
            "patch_size": list(pad_for_monai(workload.patch)),
            "batch_size": workload.batch_size,
            "num_epochs": 2,
            "num_iterations_per_epoch": step_count,
            "num_val_iterations_per_epoch": max(1, step_count // 5),
        }
        plans_path = self.directory / "nnUNet_preprocessed" / DATASET / "nnUNetPlans.json"
        write_configuration(plans_path, "timed", "3d_fullres", settings)
        write_configuration(plans_path, "started", "timed", {"num_iterations_per_epoch": 1, "num_epochs": 1000})

    def time_first_loss(self) -> float:
        """Return the seconds until the log's first loss, which include one training and one validation step."""
        command = [*self.get_training_command(TRAINER, "started"), "--disable_checkpointing"]
        start = time.perf_counter()
        with closing(stream_command_output(*command, environment=self.environment)) as lines:
            if not any("train_loss" in line for line in lines):
                raise RuntimeError("nnUNetv2_train ended before its first step.")
            return time.perf_counter() - start


def _measure_epoch(workspace: Workspace, trainer: str, candidate: str, step_count: int) -> Iterator[Measurement]:
    """Time the second epoch, with its validation steps, on at most `CORE_COUNT` cores."""
    command = workspace.get_training_command(trainer, "timed")
    log = run_command(*command, environment=workspace.environment, core_count=CORE_COUNT)
    checkpoint_path = Fold(workspace.get_model_directory(trainer), "0").find_checkpoint()
    history = checkpoints.read_checkpoint(checkpoint_path)["logging"]
    seconds = history["epoch_end_timestamps"][-1] - history["epoch_start_timestamps"][-1]
    yield create_measurement(PART, f"epoch of {step_count} steps", "s", candidate, seconds)
    if percentages := re.findall(r"Waited for data (\d+(?:\.\d+)?)%", log):
        yield create_measurement(PART, "waiting for data", "%", candidate, float(percentages[-1]))


def _measure_prediction(
    workspace: Workspace, scan_shape: tuple[int, ...], use_mirroring: bool, has_baselines: bool
) -> Iterator[Measurement]:
    input_directory = workspace.directory / "scans"
    input_directory.mkdir()
    nib.save(make_phantom(99, scan_shape[::-1], SCAN_SPACING)[0], input_directory / "scan_0000.nii.gz")
    case = f"predict {format_shape(scan_shape)}, {'8 mirrors' if use_mirroring else 'no mirrors'}"
    command = workspace.get_prediction_command(input_directory, PACKAGE, use_mirroring)
    yield create_measurement(PART, case, "s", PACKAGE, workspace.time_command(*command))

    upstream_candidate = f"{PACKAGE}, nnUNetv2_predict"
    candidates = {upstream_candidate: ("nnUNetv2_predict", TRAINER)}
    if find_spec("nnunetv2.inference.predict_streaming"):
        candidates[f"{PACKAGE}, nnUNetv2_predict_streaming"] = ("nnUNetv2_predict_streaming", TRAINER)
    if has_baselines:
        candidates["MONAI"] = ("nnUNetv2_predict", BASELINE_TRAINER)
    for candidate, (program, trainer) in candidates.items():
        command = workspace.get_upstream_prediction_command(program, trainer, input_directory, candidate, use_mirroring)
        yield create_measurement(PART, case, "s", candidate, workspace.time_command(*command))

    masks = [workspace.directory / candidate / "scan.nii.gz" for candidate in (PACKAGE, upstream_candidate)]
    if (agreement := compute_foreground_agreement(*masks)) is not None:
        yield create_measurement(PART, "foreground equal to nnUNetv2_predict's", "%", PACKAGE, agreement)


def measure_commands(
    workload: Workload,
    device: torch.device,
    step_count: int,
    scan_shape: tuple[int, ...],
    use_mirroring: bool,
    has_baselines: bool,
) -> Iterator[Measurement]:
    """Train on phantoms of `scan_shape`, and predict another."""
    with TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory), device)
        workspace.prepare_dataset(workload, step_count, scan_shape)
        for cache_state in ("cold", "warm"):
            seconds = workspace.time_first_loss()
            yield create_measurement(PART, f"start to first loss, {cache_state}", "s", PACKAGE, seconds)
        yield from _measure_epoch(workspace, TRAINER, PACKAGE, step_count)
        if has_baselines:
            yield from _measure_epoch(workspace, BASELINE_TRAINER, "MONAI", step_count)
        yield from _measure_prediction(workspace, scan_shape, use_mirroring, has_baselines)
