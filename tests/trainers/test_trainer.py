import json

import numpy as np
import pytest
import torch
from numerics import KERNEL_DEVICE
from workspace import IS_NNUNET_2_9

from wmcg_nnunet import to_plain
from wmcg_nnunet.config.catalog import VARIANTS
from wmcg_nnunet.config.networks import make_network
from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.registry import BUILDERS, NetworkRequest
from wmcg_nnunet.trainers.trainer import find_trainer


def test_defaults_are_the_papers_recipe(workspace):
    trainer = workspace.trainer("3d_fullres")
    trainer.initialize()
    group = trainer.optimizer.param_groups[0]
    assert type(trainer.optimizer) is torch.optim.AdamW
    assert (group["lr"], group["weight_decay"]) == (1e-3, 0.01)
    assert (trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.enable_deep_supervision) == (1000, 250, True)
    assert sum(p.numel() for p in trainer.network.parameters()) == 5_564_806 - 10 * (992 + 5)  # 4 classes, not 14
    trainer.lr_scheduler.step(500)
    assert group["lr"] == pytest.approx(1e-3 * 0.5**0.9)


def test_the_plans_voxel_size_is_stored_with_the_model(workspace):
    workspace.configure("mm", voxel_size="plans")
    trainer = workspace.trainer("mm")
    assert trainer.settings.basis_options.voxel_size == (13, 4, 4)
    assert trainer.configuration_manager.configuration["wmcg"]["voxel_size"] == [13, 4, 4]


# nnU-Net's own networks follow the plans, and test_baselines.py covers them.
@pytest.mark.parametrize("name", [name for name, variant in VARIANTS.items() if variant.network in BUILDERS])
def test_every_trainers_network_gets_all_gradients_and_loads_for_prediction(name):
    variant = find_trainer(name).variant
    patch = [18, 20, 33]
    settings = Settings(base_channels=8 if "UXNet_" in name else 4, blocks=1, num_bases=4, retrain_num_bases=9)
    network = make_network(variant, settings, {"patch_size": patch}, 2, 3, True)
    x = torch.randn(2, 2, *patch)
    outputs = network(x)
    assert [out.shape for out in outputs] == [
        (2, 3, *(-(-n // s) for n, s in zip(patch, head, strict=True))) for head in network.head_strides
    ]
    sum(out.square().mean() for out in outputs).backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in network.parameters())
    predictor = make_network(
        variant, settings.model_copy(update={"seed": 1}), {"patch_size": patch}, 2, 3, False
    ).eval()
    predictor.load_state_dict(network.state_dict())
    with torch.inference_mode():
        assert torch.equal(predictor(x[:1]), network.eval()(x[:1])[0])


def test_the_fused_network_and_native_pytorch_give_the_same_loss_curve(workspace):
    """The reference uses torch.nn layers, with nnU-Net's loss and training step."""
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    workspace.configure("curve", base_channels=4, adam_eps=1e-4)
    fused = workspace.trainer("curve", trainer="nnUNetTrainerMedNeXt_S_k5", device=KERNEL_DEVICE)
    reference = workspace.trainer("curve", trainer="nnUNetTrainerMedNeXt_S_k5", device="cpu")
    for trainer in (fused, reference):
        trainer.initialize()
    reference.network = to_plain(reference.network)
    reference.optimizer = torch.optim.AdamW(reference.network.parameters(), 1e-3, eps=1e-4, weight_decay=0.01)
    reference.loss = nnUNetTrainer._build_loss(reference)
    loader = reference.get_dataloaders()[0]
    curves = []
    for _ in range(20):
        batch = next(loader)
        actual = float(fused.train_step(batch)["loss"])
        expected = float(nnUNetTrainer.train_step(reference, batch)["loss"])
        curves.append([actual, expected])
    np.testing.assert_allclose(*np.transpose(curves), atol=1e-3 if KERNEL_DEVICE == "cpu" else 3e-2)
    assert curves[-1][0] < curves[0][0] - 0.05


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"wmcg": {"num_epoch": 2}}, "Did you mean 'num_epochs'"),
        ({"wmcg": {"num_epochs": 0}}, "greater than or equal to 1"),
        ({"wmcg": {"num_epochs": "2"}}, "valid integer"),
        ({"wmcg": {"num_epochs": True}}, "valid integer"),
        ({"wmcg": {"initial_lr": float("nan")}}, "initial_lr"),
        ({"wmcg": {"num_bases": 126}}, "125 taps"),
        ({"wmcg": {"mirror_axes": [3]}}, "mirror_axes"),
        ({"wmcg": {"min_scale": 3}}, "above max_scale"),
        ({"wmcg": [1]}, "must be an object"),
        ({"WMCG": {}}, "no effect"),
        ({"wmgc": {}}, "no effect"),
        ({"num_epochs": 2}, "no effect"),
    ],
)
def test_bad_settings_are_refused_before_any_work(workspace, entries, message):
    workspace.edit(workspace.plans_path, lambda plans: plans["configurations"]["3d_fullres"].update(entries))
    with pytest.raises(InputError, match=message):
        workspace.trainer("3d_fullres")
    assert not workspace.results.exists()


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (("2d", 0), {}, "Use 3d_fullres"),
        (("3d_fulres", 0), {}, "Did you mean '3d_fullres'"),
        (("tiny", 7), {}, "There is no fold 7"),
        pytest.param(
            ("tiny", 0),
            {"TORCHELASTIC_RUN_ID": "1"},
            "-m wmcg_nnunet train",
            marks=pytest.mark.skipif(IS_NNUNET_2_9, reason="nnU-Net 2.9 joins torchrun's process group"),
        ),
    ],
)
def test_bad_commands_are_refused_before_any_work(workspace, arguments, environment, message):
    assert message in workspace.train(*arguments, environment=environment, status=1)
    assert not workspace.results.exists()


def test_the_split_is_nnunets_and_subsets_nest(workspace):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    full_split = workspace.trainer().do_split()
    path = workspace.preprocessed / "splits_final.json"
    written_split = json.loads(path.read_text())
    path.unlink()
    nnUNetTrainer.do_split(workspace.trainer())
    assert json.loads(path.read_text()) == written_split
    subsets = []
    for count in (2, 5):
        workspace.configure("few", num_training_cases=count)
        training, validation = workspace.trainer("few").do_split()
        subsets.append(set(training))
        assert len(training) == count
        assert validation == full_split[1]
    assert subsets[0] < subsets[1] < set(full_split[0])


def test_builders_refuse_unknown_arguments():
    with pytest.raises(TypeError, match="kernel_sise"):
        NetworkRequest(1, 2, [16, 16, 16], False, kernel_sise=3)
