"""Runs the complete workflow on synthetic CTs, through nnU-Net's own commands."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wmcg_nnunet.datasets.phantoms import LABELS, ORGANS, write_phantom_dataset
from wmcg_nnunet.diagnostics.processes import stream_command_output
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.metrics import compute_dice
from wmcg_nnunet.images.files import read_image
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.images.overlay import save_overlay
from wmcg_nnunet.results.locations import ROOTS

DATASET = "Dataset900_Phantoms"
TRAINER = "nnUNetTrainerWMCG_S"
TRAINING_CASE_COUNT = 20
TEST_CASE_COUNT = 4
PROGRESS = re.compile(r"Epoch \d|Pseudo dice|train_loss|Backend:|our kernels|Mean Validation|Resuming|done with")


def _run_and_log(directory: Path, *command: str | Path) -> None:
    """Append the command's output to demo.log, and print its progress lines."""
    print(f"\n$ {shlex.join(map(str, command))}", flush=True)
    environment = {name: str(directory / name) for name in ROOTS} | {"nnUNet_def_n_proc": "1", "nnUNet_n_proc_DA": "0"}
    with (directory / "demo.log").open("a", encoding="utf-8") as log:
        for line in stream_command_output(*command, environment=environment):
            log.write(line)
            if PROGRESS.search(line):
                print("  " + re.sub(r"^[\d :.-]+: |np\.float\d+\(([^)]*)\)", r"\1", line.strip()), flush=True)


def _report_predictions(raw_directory: Path, directory: Path) -> float:
    """Print the Dice of each label, save an overlay of the first test case, and return the mean Dice."""
    reference_paths = sorted((raw_directory / "labelsTs").iterdir())
    pairs = [(read_image(directory / "predictions" / path.name), read_image(path)) for path in reference_paths]
    scores = {
        name: np.mean([compute_dice(*(get_array(mask) == LABELS[name] for mask in pair)) for pair in pairs])
        for name in ORGANS
    }
    mean = float(np.mean(list(scores.values())))
    listing = ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
    print(f"\nDice on {TEST_CASE_COUNT} unseen phantoms: {listing}, mean {mean:.3f}")
    image = read_image(min((raw_directory / "imagesTs").iterdir()))
    names = {label: name for name, label in LABELS.items()}
    prediction, reference = pairs[0]
    overlay_path = directory / "overlay.png"
    save_overlay(overlay_path, image, prediction, names, "Prediction (filled) and truth (outlined)", reference)
    print(f"Overlay: {overlay_path}")
    return mean


def run_demo(directory: Path, device: str, epochs: int | None = None, settings: Sequence[str] = ()) -> float:
    """Plan, train and predict in `directory`, and return the mean Dice on the test phantoms. A second call resumes."""
    directory = directory.absolute()
    raw_directory = directory / "nnUNet_raw" / DATASET
    if directory.exists() and any(directory.iterdir()) and not raw_directory.exists():
        raise InputError(f"{directory} is not empty and holds no earlier demo. Pass a new directory.")
    print(f"Making {TRAINING_CASE_COUNT} training and {TEST_CASE_COUNT} test phantoms in {raw_directory}")
    write_phantom_dataset(raw_directory, TRAINING_CASE_COUNT, TEST_CASE_COUNT)
    if not (directory / "nnUNet_results" / DATASET).exists():
        options = shlex.split("-d 900 -pl WMCGPlanner -c 3d_fullres -np 1 -npfp 1")
        _run_and_log(directory, "nnUNetv2_plan_and_preprocess", *options)
    configuration = "demo"
    if epochs:
        configuration = f"demo_{epochs}"
        settings = [f"num_epochs={epochs}", *settings]
    options = [f"--set={setting}" for setting in settings]
    _run_and_log(directory, "wmcg", "configure", "900", configuration, "--recipe", "demo", *options)
    model = "-tr", TRAINER, "-p", "WMCGPlans", "-device", device
    _run_and_log(directory, "nnUNetv2_train", "900", configuration, "0", *model, "--c")
    paths = "-i", raw_directory / "imagesTs", "-o", directory / "predictions"
    options = shlex.split(f"-d 900 -c {configuration} -f 0 -npp 0 -nps 0")
    _run_and_log(directory, "nnUNetv2_predict", *paths, *options, *model)
    return _report_predictions(raw_directory, directory)
