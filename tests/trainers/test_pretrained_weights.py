"""-pretrained_weights from this package's models, from an upstream trainer, and from other MedNeXt implementations."""

import shutil
import signal
from functools import partial
from pathlib import Path

import faults
import numpy as np
import pytest
import torch
from commands import run_entry_point
from monai.networks.nets import mednext as monai
from numerics import assert_close
from workspace import TRAINER

from wmcg_nnunet import create_mednext
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.mednext_weights import convert_state_dict
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.importing import import_checkpoint

GOLDEN = np.load(Path(__file__).parents[1] / "golden/mednext_tiny.npz")


def create_pretrained_trainer(workspace, path, configuration, trainer_name=TRAINER, fold=0):
    trainer = workspace.trainer(configuration, fold, trainer_name)
    trainer.initialize()
    trainer.load_pretrained(path)
    return trainer


@pytest.mark.parametrize(
    ("trainer", "settings", "expected_num_bases"),
    [
        (TRAINER, {}, 27),
        (TRAINER, {"seed": 3}, 125),
        (f"{TRAINER}_Fast", {}, 125),
        (TRAINER, {"basis": "windowed", "shift": False, "num_bases": 125}, 125),
    ],
)
def test_the_sources_output_is_kept_on_the_configured_bases(workspace, trained, trainer, settings, expected_num_bases):
    source = trained.find_checkpoint("final", "learned")
    workspace.configure("other", base_channels=4, **settings)
    pretrained = create_pretrained_trainer(workspace, source, "other", trainer)
    workspace.configure("fresh", base_channels=4, **settings | {"num_bases": expected_num_bases})
    fresh = workspace.trainer("fresh", trainer=trainer)
    fresh.initialize()
    for key, value in fresh.network.state_dict().items():
        assert ".basis." not in key or torch.equal(pretrained.network.state_dict()[key], value)
    original = create_mednext("S", 1, 4, base_channels=4, blocks=1)
    original.load_state_dict(checkpoints.read_checkpoint(source)["network_weights"])
    x = torch.randn(1, 1, 16, 16, 32)
    assert_close(pretrained.network(x)[0], original(x), 1e-3)
    optimized_ids = {id(parameter) for group in pretrained.optimizer.param_groups for parameter in group["params"]}
    assert optimized_ids == set(map(id, pretrained.network.parameters()))


def test_too_few_bases_are_refused_where_the_user_or_another_fold_has_fixed_them(workspace, trained):
    source = trained.find_checkpoint("final", "learned")
    workspace.configure("explicit", base_channels=4, seed=3, num_bases=27)
    workspace.configure("begun", base_channels=4, seed=3)
    workspace.train("begun", 1)
    for configuration in ("explicit", "begun"):
        with pytest.raises(InputError, match="num_bases=125"):
            create_pretrained_trainer(workspace, source, configuration)
    workspace.configure("more", base_channels=4, seed=3, retrain_from=str(source.parent), retrain_num_bases=64)
    with pytest.raises(InputError, match="retrain_num_bases=125"):
        workspace.trainer("more", 0, f"{TRAINER}_BasesExt").initialize()


def test_a_model_with_raised_bases_resumes_and_predicts(workspace, trained, tmp_path):
    source = trained.find_checkpoint("final", "learned")
    options = {"trainer": f"{TRAINER}_Fast"}
    workspace.configure("tuned", base_channels=4)
    interrupt = partial(faults.send_signal_at_step, signal.SIGTERM, 1)
    workspace.train("tuned", 0, "-pretrained_weights", source, prepare=interrupt, status=143, **options)
    assert "Resuming" in workspace.train("tuned", 0, "--c", **options)
    workspace.train("tuned", 1, **options)
    workspace.predict(tmp_path / "masks", "tuned", folds=(0, 1), **options)
    assert len(list(tmp_path.glob("masks/*.nii.gz"))) == 2


def test_a_source_that_saw_the_validation_cases_is_refused_unless_of_another_dataset(workspace, trained, tmp_path):
    source = trained.find_checkpoint("final", "learned", fold=1)
    workspace.configure("tuned", base_channels=4)
    assert "validation cases" in workspace.train("tuned", 0, "-pretrained_weights", source, status=1)
    checkpoint = checkpoints.read_checkpoint(source)
    checkpoint["init_args"]["plans"]["dataset_name"] = "Dataset002_Other"
    torch.save(checkpoint, tmp_path / "other.pth")
    workspace.train("tuned", 0, "-pretrained_weights", tmp_path / "other.pth")
    record = workspace.checkpoint("final", "tuned")["wmcg"]
    assert record["seen_elsewhere"]["Dataset002_Other"] == checkpoint["wmcg"]["seen_cases"] != record["seen_cases"]


def test_an_upstream_trainers_fold_is_checked_by_its_split(workspace):
    workspace.train(trainer="nnUNetTrainer", prepare=faults.shorten_upstream_training)
    source = workspace.model(trainer="nnUNetTrainer") / "fold_0/checkpoint_final.pth"
    workspace.configure("wide", base_channels=32, blocks=None)
    create_pretrained_trainer(workspace, source, "wide", "nnUNetTrainerUNet")
    with pytest.raises(InputError, match="validation cases"):
        create_pretrained_trainer(workspace, source, "wide", "nnUNetTrainerUNet", fold=1)


def test_fine_tuning_an_extended_model_on_other_labels_by_every_command(workspace, tmp_path):
    workspace.train()
    workspace.train(trainer=f"{TRAINER}_BasesExt")
    source = shutil.move(workspace.model(trainer=f"{TRAINER}_BasesExt"), tmp_path / "source")
    weights = checkpoints.read_checkpoint(source / "fold_0/checkpoint_final.pth")["network_weights"]
    workspace.edit(workspace.preprocessed / "dataset.json", lambda content: content["labels"].update(extra=4))
    for name in ("upstream", "train", "cv"):
        workspace.configure(name, initial_lr=1e-9, num_epochs=1, **({} if name == "cv" else {"num_bases": 125}))
    workspace.train("upstream", 0, "-pretrained_weights", source / "fold_0/checkpoint_final.pth")
    workspace.run("wmcg", "train", 1, "train", 0, "--device", "cpu", "--pretrained-weights", source)
    workspace.run("wmcg", "cv", 1, "cv", "--folds", 0, "--device", "cpu", "--pretrained-weights", source)
    for name in ("upstream", "train", "cv"):
        fine_tuned = workspace.checkpoint("final", name)["network_weights"]
        assert len(fine_tuned["decoder.seg_layers.0.bias"]) == 5
        for key in ("stem.weight", "downs.0.conv1.weight"):
            assert_close(fine_tuned[key], weights[key], 1e-3)


def create_monai_network(kernel_size, **options):
    sizes = {"init_filters": 2, "blocks_down": (1,) * 4, "blocks_bottleneck": 1, "blocks_up": (1,) * 4}
    network = monai.MedNeXt(
        **sizes | {"out_channels": 4, "kernel_size": kernel_size, "use_residual_connection": True} | options
    )
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize(("kernel_size", "deep_supervision"), [(3, False), (5, True)])
def test_imported_weights_give_monais_output_in_plain_and_wmcg_trainers(
    workspace, tmp_path, kernel_size, deep_supervision
):
    source = create_monai_network(kernel_size, deep_supervision=deep_supervision)
    x = torch.randn(1, 1, 16, 16, 32)
    torch.save({"model": {f"module.{key}": value for key, value in source.state_dict().items()}}, tmp_path / "monai.pt")
    output = run_entry_point("wmcg", "import", tmp_path / "monai.pt", "-o", tmp_path / "imported.pth")
    assert f"nnUNetTrainerMedNeXt_S_k{kernel_size}" in output
    assert "base_channels=2" in output
    weights = checkpoints.read_checkpoint(tmp_path / "imported.pth")["network_weights"]
    network = create_mednext("S", 1, 4, kernel_size, None, True, base_channels=2, blocks=1)
    network.load_state_dict(weights)
    expected = source(x) if deep_supervision else [source(x)]
    for expected_logits, actual_logits in zip(expected, network(x), strict=False):
        assert_close(actual_logits, expected_logits, 1e-4)
    workspace.configure("full_basis", num_bases=125)
    for trainer in (f"nnUNetTrainerMedNeXt_S_k{kernel_size}", TRAINER):
        pretrained = create_pretrained_trainer(workspace, tmp_path / "imported.pth", "full_basis", trainer)
        assert_close(network.decoder.seg_layers[0](pretrained.network.compute_features(x)[0]), expected[0], 1e-3)


def test_the_originals_checkpoint_is_imported_and_trains(workspace, tmp_path):
    """The file has nnU-Net v1's layout, with NumPy scalars. The golden network provides the original key names."""
    expected_state = create_mednext("S", 1, 3, 5, None, True, base_channels=2, blocks=1).state_dict()
    golden = {key.removeprefix("weights/"): torch.tensor(GOLDEN[key]) for key in GOLDEN if key.startswith("weights/")}
    names = dict(zip(convert_state_dict(golden), (key for key in golden if key != "dummy_tensor"), strict=True))
    state = {
        names[key]: value.transpose(0, 1) if names[key].endswith("conv_out.weight") else value
        for key, value in expected_state.items()
    }
    stored = {"state_dict": state | {"dummy_tensor": torch.ones(1)}, "plot_stuff": ([np.float32(0.5)],), "epoch": 9}
    torch.save(stored, tmp_path / "model_final_checkpoint.model")
    output = workspace.train("tiny", 0, "-pretrained_weights", tmp_path / "model_final_checkpoint.model", status=1)
    assert "wmcg import" in output
    import_checkpoint(tmp_path / "model_final_checkpoint.model", tmp_path / "imported.pth")
    imported = checkpoints.read_checkpoint(tmp_path / "imported.pth")["network_weights"]
    assert all(torch.equal(imported[key], value) for key, value in expected_state.items())
    assert "Starting from" in workspace.train("tiny", 0, "-pretrained_weights", tmp_path / "imported.pth")


@pytest.mark.parametrize(
    "options",
    [
        {"global_resp_norm": True},
        {"use_residual_connection": False},
        {"norm_type": "layer"},
        {"spatial_dims": 2},
        {
            "encoder_expansion_ratio": (2, 3, 4, 4),
            "decoder_expansion_ratio": (4, 4, 3, 2),
            "bottleneck_expansion_ratio": 4,
        },
    ],
)
def test_another_architecture_is_refused(tmp_path, options):
    torch.save(create_monai_network(3, **options).state_dict(), tmp_path / "monai.pt")
    with pytest.raises(InputError, match="not the MedNeXt of the paper"):
        import_checkpoint(tmp_path / "monai.pt", tmp_path / "imported.pth")
    assert not (tmp_path / "imported.pth").exists()
