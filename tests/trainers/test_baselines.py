import json

import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from numerics import assert_close


def flatten_parameters(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.network.parameters()])


def test_the_unet_trainer_matches_the_upstream_trainer_step_by_step(workspace):
    plans = json.loads(workspace.plans_path.read_text())
    dataset_json = json.loads((workspace.preprocessed / "dataset.json").read_text())
    upstream = nnUNetTrainer(plans | {"continue_training": False}, "3d_fullres", 0, dataset_json, torch.device("cpu"))
    workspace.configure("same", base_channels=32, blocks=None, batch_size=upstream.configuration_manager.batch_size)
    trainer = workspace.trainer("same", trainer="nnUNetTrainerUNet")
    trainer.initialize()
    upstream.initialize()
    upstream.network.load_state_dict(trainer.network.state_dict())
    assert trainer._get_deep_supervision_scales() == [list(scale) for scale in upstream._get_deep_supervision_scales()]
    loader = upstream.get_dataloaders()[0]
    initial = flatten_parameters(upstream)
    for _ in range(4):
        batch = next(loader)
        np.testing.assert_allclose(trainer.train_step(batch)["loss"], upstream.train_step(batch)["loss"], atol=1e-4)
    assert_close(flatten_parameters(trainer) - initial, flatten_parameters(upstream) - initial, 2e-2)


@pytest.mark.parametrize("trainer", ["nnUNetTrainerUNet", "nnUNetTrainerResEnc"])
def test_baselines_keep_the_budget_in_cv_and_predict(workspace, tmp_path, trainer):
    workspace.run("wmcg", "cv", 1, "tiny", "-tr", trainer, "--folds", 0, "--device", "cpu")
    checkpoint = workspace.checkpoint(trainer=trainer)
    assert (checkpoint["current_epoch"], checkpoint["inference_allowed_mirroring_axes"]) == (2, None)
    assert workspace.checkpoint("best", trainer=trainer)["optimizer_state"]["param_groups"][0]["nesterov"]
    workspace.predict(tmp_path / "masks", trainer=trainer)
    assert len(list(tmp_path.glob("masks/*.nii.gz"))) == 2
