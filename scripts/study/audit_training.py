"""Cross-validates on two disjoint halves of Hippocampus whose training labels have planted faults."""

import os
import shutil
from contextlib import redirect_stdout
from dataclasses import dataclass

import nibabel as nib
import numpy as np
import torch
from audit_faults import plant_faults
from design import DATASET_NAME, FAST, PLANS_NAME
from training import BUDGET, get_plans_path

from wmcg_nnunet.diagnostics.processes import run_command
from wmcg_nnunet.files import read_json, write_json
from wmcg_nnunet.launch.configure import write_configuration
from wmcg_nnunet.launch.fold import train_fold
from wmcg_nnunet.results.locations import Experiment, get_root
from wmcg_nnunet.results.splits import SPLITS, ensure_split

TRAINER = "nnUNetTrainerWMCG_S_Fast"
SETTINGS = BUDGET | {"initial_lr": FAST.learning_rate, "num_epochs": 2, "num_iterations_per_epoch": 40, "seed": 0}
LABELS = [1, 2]


@dataclass(frozen=True)
class Half:
    """One half of the cases. `index` selects them, and is the seed of the faults that are trained on."""

    title: str
    dataset_name: str
    index: int

    @property
    def experiment(self) -> Experiment:
        return Experiment(get_plans_path(self.dataset_name), "study", TRAINER)

    def read_original_labels(self) -> dict[str, nib.Nifti1Image]:
        paths = sorted((get_root("nnUNet_raw") / DATASET_NAME).glob("labelsTr/*.nii.gz"))
        indices = np.random.default_rng(0).permutation(len(paths))[self.index :: 2]
        return {paths[index].name.removesuffix(".nii.gz"): nib.load(paths[index]) for index in sorted(indices)}


HALVES = [Half("Choice cases", "Dataset008_AuditChoice", 0), Half("Report cases", "Dataset009_AuditReport", 1)]


def prepare_half(half: Half) -> None:
    """Write and preprocess the dataset of `half`. The splits file is written last, and so marks completion."""
    plans_path = get_plans_path(half.dataset_name)
    if plans_path.with_name(SPLITS).is_file():
        return
    source = get_root("nnUNet_raw") / DATASET_NAME
    target = source.with_name(half.dataset_name)
    for subdirectory in ("imagesTr", "labelsTr"):
        (target / subdirectory).mkdir(parents=True, exist_ok=True)
    images = half.read_original_labels()
    label_maps = {case: np.asarray(image.dataobj, np.uint8) for case, image in images.items()}
    faulty_maps = {fault.case: voxels for fault, voxels in plant_faults(label_maps, LABELS, half.index)}
    for case, voxels in (label_maps | faulty_maps).items():
        shutil.copy(source / f"imagesTr/{case}_0000.nii.gz", target / "imagesTr")
        nib.save(nib.Nifti1Image(voxels, images[case].affine), target / f"labelsTr/{case}.nii.gz")
    write_json(target / "dataset.json", read_json(source / "dataset.json") | {"numTraining": len(images)})
    dataset_id = half.dataset_name.removeprefix("Dataset").partition("_")[0]
    planning = "nnUNetv2_plan_and_preprocess", "-d", dataset_id, "-pl", "WMCGPlanner", "-npfp", 1, "--no_pp"
    # nnU-Net's planner uses this variable as a thread count.
    run_command(*planning, environment={"nnUNet_n_proc_DA": "1"})
    write_configuration(plans_path, "study", "3d_fullres", SETTINGS, replace=True)
    run_command("nnUNetv2_preprocess", "-d", dataset_id, "-plans_name", PLANS_NAME, "-c", "study", "-np", 1)
    ensure_split(plans_path.parent, list(images))


def train_half(half: Half, fold: int, device: torch.device) -> None:
    torch.set_num_threads(1)
    with open(os.devnull, "w") as devnull, redirect_stdout(devnull):
        train_fold(half.experiment, fold, device)
    print(f"{half.title}: fold {fold} is validated.", flush=True)
