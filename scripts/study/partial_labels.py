"""The study of partly labeled cases: each training case keeps one of Hippocampus's two structures."""

import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
from design import DATASET_NAME, FAST, PLANS_NAME, TEST_SEEDS, split_cases
from training import BUDGET, get_plans_path

from wmcg_nnunet.datasets.partial_labels import write_undrawn_labels
from wmcg_nnunet.diagnostics.processes import run_command
from wmcg_nnunet.files import read_json, write_json
from wmcg_nnunet.launch.configure import write_configuration
from wmcg_nnunet.results.locations import get_root
from wmcg_nnunet.results.splits import SPLITS

FULL = replace(FAST, title="Full labels", dataset_name="Dataset005_Full")
MARGINAL = replace(FAST, title="One structure per case, marginal loss", dataset_name="Dataset006_Marginal")
PLAIN = replace(FAST, title="One structure per case, plain loss", dataset_name="Dataset007_Plain")
ARMS = [FULL, MARGINAL, PLAIN]
MONITORED_CASE_COUNT = 2  # for nnU-Net's pseudo Dice, which the study does not use


def prepare_partial_dataset(name: str) -> None:
    """Write and preprocess an arm's dataset. Every seed trains on all cases that are not held out."""
    splits_path = get_plans_path(name).with_name(SPLITS)
    if splits_path.is_file():
        return
    source = get_root("nnUNet_raw") / DATASET_NAME
    target = source.with_name(name)
    split = split_cases([path.name.removesuffix(".nii.gz") for path in source.glob("labelsTr/*.nii.gz")])
    fold = {
        "train": [case for cases in split.training_by_seed for case in cases],
        "val": split.validation[:MONITORED_CASE_COUNT],
    }
    cases = fold["train"] + fold["val"]
    dataset_json = read_json(source / "dataset.json") | {"numTraining": len(cases)}
    label_names = {label: label_name for label_name, label in dataset_json["labels"].items()}
    for subdirectory in ("imagesTr", "labelsTr"):
        (target / subdirectory).mkdir(parents=True, exist_ok=True)
    undrawn = {}
    for index, case in enumerate(cases):
        shutil.copy(source / f"imagesTr/{case}_0000.nii.gz", target / "imagesTr")
        mask = nib.load(source / f"labelsTr/{case}.nii.gz")
        voxels = np.asarray(mask.dataobj, np.uint8)
        if name != FULL.dataset_name:
            label = 1 + index % 2
            voxels = np.where(voxels == label, 0, voxels)
            undrawn[case] = [label_names[label]]
        nib.save(nib.Nifti1Image(voxels, mask.affine), target / f"labelsTr/{case}.nii.gz")
    if name == MARGINAL.dataset_name:
        dataset_json = write_undrawn_labels(target, dataset_json, undrawn)
    write_json(target / "dataset.json", dataset_json)
    dataset_id = name.removeprefix("Dataset").partition("_")[0]
    planning = "nnUNetv2_plan_and_preprocess", "-d", dataset_id, "-pl", "WMCGPlanner", "-npfp", 1, "--no_pp"
    # nnU-Net's planner uses this variable as a thread count.
    run_command(*planning, environment={"nnUNet_n_proc_DA": "1"})
    write_configuration(get_plans_path(name), "study", "3d_fullres", BUDGET, replace=True)
    run_command("nnUNetv2_preprocess", "-d", dataset_id, "-plans_name", PLANS_NAME, "-c", "study", "-np", 1)
    write_json(splits_path, [fold] * (max(TEST_SEEDS) + 1))
