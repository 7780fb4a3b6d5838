import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_fornnunet

from wmcg_nnunet.config.plans import DEFAULT_EXPORT, TORCH_EXPORT
from wmcg_nnunet.trainers.planner import PAPER_PATCH_VOXELS, fit_patch


@pytest.mark.parametrize("thinnest", [2.5, 3.0])
def test_a_btcv_like_fingerprint_gives_the_papers_patch(workspace, thinnest):
    slices = [thinnest] * 5 + [3.0] * 19 + [5.0] * 6
    pixels = np.linspace(0.59, 0.93, 30)
    fingerprint = {
        "spacings": [[z, xy, xy] for z, xy in zip(slices, pixels, strict=True)],
        "shapes_after_crop": [[round(444 / z), 512, 512] for z in slices],
    }
    workspace.edit(workspace.preprocessed / "dataset_fingerprint.json", lambda content: content.update(fingerprint))
    workspace.edit(workspace.raw / "dataset.json", lambda content: content.update(numTraining=30))
    workspace.run("nnUNetv2_plan_experiment", "-d", 1, "-pl", "WMCGPlanner")
    configurations = json.loads((workspace.preprocessed / "WMCGPlans.json").read_text())["configurations"]
    assert configurations["3d_fullres"]["patch_size"] == [48, 192, 192]
    assert configurations["3d_fullres"]["batch_size"] == 2
    assert configurations.keys() == {"3d_fullres", "3d_lowres", "3d_cascade_fullres"}


def test_an_upstream_trainer_takes_the_plans(workspace):
    workspace.plan("-pl", "WMCGPlanner")
    from nnunetv2.run.run_training import get_trainer_from_args
    from torch import device

    trainer = get_trainer_from_args("1", "3d_fullres", 0, "nnUNetTrainer", "WMCGPlans", device=device("cpu"))
    trainer.initialize()
    assert np.isfinite(trainer.train_step(next(trainer.get_dataloaders()[0]))["loss"])


@given(st.tuples(*[st.integers(2, 900)] * 3), st.tuples(*[st.floats(0.2, 8)] * 3))
def test_patches_fit_the_budget_and_the_image(shape, spacing):
    patch = np.array(fit_patch(shape, spacing, PAPER_PATCH_VOXELS))
    padded_shape = np.ceil(np.divide(shape, 16)) * 16
    assert not (patch % 16).any()
    assert (patch >= 16).all()
    assert (patch <= padded_shape).all()
    assert patch.prod() <= PAPER_PATCH_VOXELS
    assert (patch == padded_shape).all() or patch.prod() > PAPER_PATCH_VOXELS / 2


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 0.7, 0.7), (0.7, 4, 0.7)])
def test_the_fast_export_is_the_upstream_interpolation(spacing):
    arguments = np.random.default_rng(0).normal(size=(3, 9, 11, 13)).astype(np.float32), (13, 7, 20), spacing, spacing
    actual = resample_torch_fornnunet(*arguments, **TORCH_EXPORT[1])
    expected = resample_data_or_seg_to_shape(*arguments, **DEFAULT_EXPORT[1])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
