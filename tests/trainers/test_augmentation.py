import numpy as np
import pytest
import torch
from numerics import KERNEL_DEVICE
from scipy.stats import ks_2samp
from workspace import TRAINER

from wmcg_nnunet.diagnostics.processes import run_command


def create_loaders(workspace, **values):
    """Yield nnU-Net's training loader and the device loader, for the same configuration."""
    for augment_on in ("workers", "device"):
        workspace.configure(augment_on, augment_on=augment_on, mirror_axes=[0, 1, 2], cuda_graphs=False, **values)
        trainer = workspace.trainer(augment_on, device=KERNEL_DEVICE)
        trainer.initialize()
        yield trainer.get_dataloaders()[0]


def seed_generators(seed):
    np.random.seed(seed)
    torch.manual_seed(seed)


# The second patch is so flat that nnU-Net rotates it only in plane.
@pytest.mark.skipif(KERNEL_DEVICE == "cuda", reason="a GPU draws other random numbers")
@pytest.mark.parametrize("patch", [[12, 20, 17], [6, 20, 24]])
@pytest.mark.parametrize("regions", [False, True])
def test_the_same_seed_gives_nnunets_sample(workspace, patch, regions):
    if regions:
        labels = {"labels": {"background": 0, "any": [1, 2, 3], "kidney": 3}, "regions_class_order": [1, 3]}
        workspace.edit(workspace.preprocessed / "dataset.json", lambda content: content.update(labels))
    workspace.edit(
        workspace.plans_path, lambda plans: plans["configurations"]["3d_fullres"].update(use_mask_for_norm=[regions])
    )
    upstream_loader, device_loader = create_loaders(workspace, patch_size=patch, batch_size=1)
    mismatch_ratios = []
    for seed in range(60):
        seed_generators(seed)
        expected = next(upstream_loader)
        seed_generators(seed)
        actual = next(device_loader)
        mismatch_ratios.append((expected["data"] - actual["data"]).abs().gt(2e-3).float().mean().item())
        assert [target.shape for target in expected["target"]] == [target.shape for target in actual["target"]]
        # nnU-Net rounds the interpolated label weights to fp16, so near ties may resolve differently.
        assert (expected["target"][0] != actual["target"][0]).float().mean() < 2e-3
    assert max(mismatch_ratios) < 2e-3


def test_batches_follow_nnunets_distribution(workspace):
    statistics = []
    for seed, loader in enumerate(create_loaders(workspace, patch_size=[12, 20, 20], batch_size=3)):
        seed_generators(seed)
        batches = [next(loader) for _ in range(100)]
        data = torch.cat([batch["data"] for batch in batches]).flatten(1).cpu()
        foreground = torch.cat([batch["target"][0] > 0 for batch in batches]).flatten(1).float().cpu()
        statistics.append([data.mean(1), data.std(1), data.diff().abs().mean(1), foreground.mean(1)])
    for expected, actual in zip(*statistics, strict=True):
        assert ks_2samp(expected, actual).pvalue > 1e-3


@pytest.mark.end_to_end
def test_trains_with_workers_that_only_read(workspace):
    """This runs in a real process, whose workers are not forked and therefore receive pickled loaders."""
    workspace.configure("device", augment_on="device", rotation_degrees=75.0)
    arguments = ("-tr", TRAINER, "-device", KERNEL_DEVICE)
    environment = workspace.environment | {"nnUNet_n_proc_DA": "1"}
    assert "Waited for data" in run_command("nnUNetv2_train", 1, "device", 0, *arguments, environment=environment)
