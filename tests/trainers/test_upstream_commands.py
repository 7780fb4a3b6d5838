"""Tests of the plugin through nnU-Net's commands."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from scans import load_voxels, save_scan
from workspace import TRAINER, Workspace

from wmcg_nnunet import trainers
from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.diagnostics.processes import run_command
from wmcg_nnunet.results.checkpoints import write_checkpoint

pytestmark = pytest.mark.end_to_end


def read_array(path):
    return np.asarray(nib.load(path).dataobj)


def test_learns_on_anisotropic_shallow_upstream_plans(trained):
    configuration = json.loads(trained.plans_path.read_text())["configurations"]["3d_fullres"]
    strides = configuration["architecture"]["arch_kwargs"]["strides"]
    assert len(strides) < 5
    assert [1, 2, 2] in strides
    assert any(n % 16 for n in configuration["patch_size"])
    summary = json.loads((trained.model("learned") / "fold_0/validation/summary.json").read_text())
    assert summary["mean"]["1"]["Dice"] > 0.6
    stored = json.loads((trained.model("learned") / "plans.json").read_text())["configurations"]["learned"]["wmcg"]
    assert stored.keys() == Settings.model_fields.keys()


def test_ensembles_folds_and_survives_a_zip(trained, tmp_path):
    for name, folds in {"0": (0,), "1": (1,), "both": (0, 1)}.items():
        trained.predict(tmp_path / name, "learned", "--save_probabilities", folds=folds)
    first, second, both = (
        torch.tensor(np.load(tmp_path / name / "phantom_010.npz")["probabilities"]) for name in ("0", "1", "both")
    )
    assert (first - second).abs().max() > 0.1
    assert torch.allclose(both, ((first.log() + second.log()) / 2).softmax(0), atol=0.02)

    model = "-d", 1, "-c", "learned", "-tr", TRAINER, "-p", "nnUNetPlans", "-f", 0, 1
    trained.run("nnUNetv2_export_model_to_zip", *model, "-o", tmp_path / "model.zip")
    elsewhere = Workspace(tmp_path / "elsewhere")
    elsewhere.run("nnUNetv2_install_pretrained_model_from_zip", tmp_path / "model.zip")
    elsewhere.predict(tmp_path / "again", "learned", scans=trained.raw / "imagesTs", folds=(0, 1))
    assert np.array_equal(*(read_array(tmp_path / name / "phantom_010.nii.gz") for name in ("both", "again")))


def test_validates_again_and_finds_the_best_configuration(trained, tmp_path):
    workspace = trained.copy(tmp_path / "copy")
    summary = workspace.model("learned") / "fold_0/validation/summary.json"
    before = summary.read_text().replace(str(trained.directory), str(workspace.directory))
    shutil.rmtree(summary.parent)
    assert "Epoch" not in workspace.train("learned", 0, "--val", "--npz")
    assert summary.read_text() == before
    assert len(list(summary.parent.glob("*.npz"))) == 2
    workspace.run(
        "nnUNetv2_find_best_configuration",
        1,
        "-c",
        "learned",
        "-tr",
        TRAINER,
        "-p",
        "nnUNetPlans",
        "-f",
        0,
        1,
        "-np",
        1,
    )
    best = json.loads((workspace.results / "inference_information.json").read_text())["best_model_or_ensemble"]
    assert best["selected_model_or_models"][0]["trainer"] == TRAINER


def test_pretrained_weights_with_another_class_count(workspace, trained):
    workspace.edit(workspace.preprocessed / "dataset.json", lambda content: content["labels"].update(extra=4))
    workspace.configure("tuned", base_channels=4, initial_lr=1e-9)
    workspace.train("tuned", 0, "-pretrained_weights", trained.find_checkpoint("final", "learned"))
    source = trained.checkpoint("final", "learned")["network_weights"]
    result = workspace.checkpoint("final", "tuned")["network_weights"]
    assert len(result["decoder.seg_layers.0.bias"]) == 5
    assert all(torch.allclose(result[key], source[key], atol=1e-6) for key in source if ".seg_layers." not in key)


@pytest.mark.parametrize("regions", [False, True])
def test_two_channels_with_the_ignore_label(workspace, tmp_path, regions):
    for path in list(workspace.raw.glob("images*/*_0000.nii.gz")):
        second_channel = nib.Nifti1Image(read_array(path) // 2, nib.load(path).affine)
        nib.save(second_channel, str(path).replace("_0000", "_0001"))
    for path in (workspace.raw / "labelsTr").iterdir():
        labels = read_array(path)
        labels[:, :, :3] = 4
        nib.save(nib.Nifti1Image(labels, nib.load(path).affine), path)

    def update_dataset_json(content):
        content["channel_names"]["1"] = "noNorm"
        if regions:
            content |= {"labels": {"background": 0, "any": [1, 2, 3], "kidney": 3}, "regions_class_order": [1, 3]}
        content["labels"]["ignore"] = 4

    workspace.edit(workspace.raw / "dataset.json", update_dataset_json)
    workspace.plan()
    workspace.train()
    weights = workspace.checkpoint()["network_weights"]
    assert weights["stem.weight"].shape[1] == 2
    assert len(weights["decoder.seg_layers.0.bias"]) == (2 if regions else 4)
    workspace.predict(tmp_path / "upstream")
    workspace.run(
        "wmcg", "predict", workspace.model(), workspace.raw / "imagesTs", "-o", tmp_path / "wmcg", "--device", "cpu"
    )
    expected, actual = (read_array(tmp_path / name / "phantom_010.nii.gz") for name in ("upstream", "wmcg"))
    assert expected.max() < 4
    assert np.mean(expected == actual) > 0.99
    assert "kidney" in workspace.run("wmcg", "report", 1, "-o", tmp_path / "report")


def test_cascade(workspace, tmp_path):
    def add_stages(plans):
        low = {"inherits_from": "tiny", "data_identifier": "low", "spacing": [13.0, 6.0, 6.0], "next_stage": "cascade"}
        plans["configurations"] |= {"low": low, "cascade": {"inherits_from": "tiny", "previous_stage": "low"}}

    workspace.edit(workspace.plans_path, add_stages)
    workspace.run("nnUNetv2_preprocess", "-d", 1, "-c", "low", "-np", 1)
    workspace.train("low", "all")
    workspace.train("cascade")
    assert workspace.checkpoint("final", "cascade")["network_weights"]["stem.weight"].shape[1] == 4
    workspace.predict(tmp_path / "low", "low", folds=("all",))
    workspace.predict(tmp_path / "full", "cascade", "-prev_stage_predictions", tmp_path / "low")
    assert read_array(tmp_path / "full/phantom_011.nii.gz").shape == (28, 24, 12)
    output = workspace.run(
        "wmcg", "predict", workspace.model("cascade"), workspace.raw / "imagesTs", "-o", tmp_path, status=1
    )
    assert "-prev_stage_predictions" in output


def test_a_users_subclass_without_deep_supervision(workspace, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/my_trainers.py").write_text(
        "from wmcg_nnunet.trainers import nnUNetTrainerWMCG_S\n"
        "class nnUNetTrainerMine(nnUNetTrainerWMCG_S):\n"
        "    wmcg_defaults = {'num_bases': 9, 'optimizer': 'sgd', 'deep_supervision': False, 'num_epochs': 99}\n"
    )
    options = {"trainer": "nnUNetTrainerMine", "environment": {"nnUNet_extTrainer": str(tmp_path / "mine")}}
    workspace.train(**options)
    workspace.predict(tmp_path / "out", **options)
    checkpoint = workspace.checkpoint(trainer="nnUNetTrainerMine")
    assert checkpoint["network_weights"]["downs.0.conv1.weight"].shape[-1] == 9
    assert checkpoint["current_epoch"] == 2
    best = workspace.checkpoint("best", trainer="nnUNetTrainerMine")
    assert best["optimizer_state"]["param_groups"][0]["momentum"] == 0.9


def test_a_new_interpreter_finds_plugin_and_upstream_classes():
    """First through the import hook, then as in an install that ignores .pth files."""
    code = (
        "import os, sys\n"
        "from nnunetv2.utilities import find_class_by_name as search, find_objects\n"
        "find = find_objects.recursive_find_trainer_class_by_name\n"
        "assert find('nnUNetTrainer').__module__.startswith('nnunetv2') and 'wmcg_nnunet.trainers.trainer' not in "
        "sys.modules\n"
        "hooked = find('nnUNetTrainerWMCG_L')\n"
        "assert search.recursive_find_python_class.__wrapped__(sys.argv[1], 'nnUNetTrainerWMCG_L', None) is hooked\n"
    )
    subprocess.run(
        [sys.executable, "-c", code, Path(trainers.__file__).with_name("external")], check=True, env=os.environ
    )
    assert pickle.loads(pickle.dumps(trainers.nnUNetTrainerWMCG_S)) is trainers.nnUNetTrainerWMCG_S


def test_the_fast_trainer_with_spawned_workers_and_any_orientation(workspace, tmp_path):
    """Nothing is patched here. The model does not mirror, and its reader would not reorient."""
    for path in workspace.raw.glob("*Tr/*.nii.gz"):
        save_scan(nib.load(path, mmap=False), path, "LPI", np.int16)
    workspace.edit(
        workspace.raw / "dataset.json", lambda content: content.update(overwrite_image_reader_writer="SimpleITKIO")
    )
    workspace.plan()
    workspace.configure("tiny", num_iterations_per_epoch=30, base_channels=8, rotation_degrees=20.0)
    scan = nib.load(workspace.raw / "imagesTs/phantom_010_0000.nii.gz")
    for codes in ("LPI", "RAS", "SAL"):
        save_scan(scan, tmp_path / f"in/{codes}_0000.nii.gz", codes)
    model = "-tr", f"{TRAINER}_Fast", "-device", "cpu"
    files = "-i", tmp_path / "in", "-o", tmp_path / "out", "-npp", 1, "-nps", 1
    environment = workspace.environment | {"nnUNet_n_proc_DA": "1"}
    output = run_command("nnUNetv2_train", 1, "tiny", 0, *model, environment=environment)
    assert "Warning" not in output
    assert (workspace.model(trainer=f"{TRAINER}_Fast") / "fold_0/progress.png").read_bytes().startswith(b"\x89PNG")
    run_command("nnUNetv2_predict", "-d", 1, "-c", "tiny", "-f", 0, *model, *files, environment=environment)
    masks = [load_voxels(tmp_path / f"out/{codes}.nii.gz") for codes in ("LPI", "RAS", "SAL")]
    assert masks[0].any()
    assert np.array_equal(masks[0], masks[1])
    assert np.array_equal(masks[0], masks[2])


def test_logits_that_are_not_finite_give_no_mask(trained, tmp_path):
    workspace = trained.copy(tmp_path / "study")
    checkpoint = workspace.checkpoint("final", "learned")
    checkpoint["network_weights"]["decoder.seg_layers.0.bias"][1] = torch.nan
    write_checkpoint(workspace.find_checkpoint("final", "learned"), checkpoint)
    assert "not finite" in workspace.predict(tmp_path / "upstream", "learned", status=1)
    files = workspace.model("learned"), workspace.raw / "imagesTs", "-o", tmp_path / "wmcg"
    assert "not finite" in workspace.run("wmcg", "predict", *files, "--device", "cpu", status=1)
    assert "not finite" in workspace.train("learned", 0, "--val", status=1)
    assert not [*tmp_path.glob("upstream/*.nii.gz"), *tmp_path.glob("wmcg/*.nii.gz")]
