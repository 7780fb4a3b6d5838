import json

import nibabel as nib
import numpy as np
import pytest
from scans import load_voxels, save_scan
from workspace import Workspace

from wmcg_nnunet.datasets.phantoms import write_phantom_dataset

FAMILIES = [
    "MedNeXt_S_k5_SE3",
    "MedNeXt_S_k5_REP",
    "UXNet",
    "RepUXNet",
    "RepUXNet_WMCG",
    "UNETRpp",
    "DLKA",
    "DLKA_WMCG",
    "UNETR",
]


def train_and_predict(workspace, output_directory, family, **settings):
    trainer = f"nnUNetTrainer{family}"
    workspace.configure("tiny", base_channels=8, num_bases=27, initial_lr=3e-3, **settings)
    workspace.train(trainer=trainer)
    workspace.predict(output_directory, trainer=trainer)
    assert len(list(output_directory.glob("*.nii.gz"))) == 2
    return json.loads((workspace.model(trainer=trainer) / "fold_0/validation/summary.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_learns_phantoms_with_upstream_commands(workspace, tmp_path, family):
    epochs = 10 if family in ("UNETR", "DLKA_WMCG") else 6
    summary = train_and_predict(workspace, tmp_path / "out", family, num_epochs=epochs, num_iterations_per_epoch=40)
    assert summary["foreground_mean"]["Dice"] > 0.7


@pytest.mark.slow
def test_bispectral_unet_learns_phantoms_without_laterality(tmp_path):
    """Liver and spleen differ mainly in laterality, which this network cannot detect, so they share one label."""
    workspace = Workspace(tmp_path)
    write_phantom_dataset(workspace.raw, 10, 2, (24, 24, 24), (8.0, 8.0, 8.0))
    for path in workspace.raw.glob("labelsTr/*"):
        save_scan(nib.Nifti1Image(np.uint8([0, 1, 1, 2])[load_voxels(path)], nib.load(path).affine), path)
    workspace.edit(
        workspace.raw / "dataset.json",
        lambda description: description.update(labels={"background": 0, "large": 1, "kidney": 2}),
    )
    workspace.plan()
    summary = train_and_predict(workspace, tmp_path / "out", "Bispectral", num_epochs=6, num_iterations_per_epoch=40)
    assert summary["foreground_mean"]["Dice"] > 0.7


@pytest.mark.parametrize("family", ["UNETRpp", "Bispectral"])
def test_networks_with_other_head_strides_run_with_upstream_commands(workspace, tmp_path, family):
    assert len(train_and_predict(workspace, tmp_path / "out", family, num_epochs=1)["metric_per_case"]) == 2
