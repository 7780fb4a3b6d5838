"""Surface metrics against MONAI's, whose `use_subvoxels` is the Decathlon's area-weighted definition."""

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import compute_hausdorff_distance, compute_surface_dice
from scipy.ndimage import gaussian_filter

from wmcg_nnunet.evaluation.metrics import score_case

SPACINGS = st.tuples(*[st.sampled_from([0.7, 1.3, 3.1])] * 3)


def make_masks(seed, smoothing):
    """Without smoothing, the masks contain every marching cubes configuration."""
    noise = np.random.default_rng(seed).normal(size=(2, 10, 14, 12))
    fields = gaussian_filter(noise, (0, *[smoothing] * 3))
    return fields > np.quantile(fields, 0.8 if smoothing else 0.5, (1, 2, 3), keepdims=True)


def score_masks(masks, spacing, tolerance):
    return score_case(*masks.astype(np.int16), {"label": [1]}, spacing, tolerance)["label"]


def assert_matches_monai(masks, spacing, tolerance):
    score = score_masks(masks, spacing, tolerance)
    tensors = torch.tensor(masks)[:, None, None]
    expected_hd95 = compute_hausdorff_distance(*tensors, True, percentile=95, spacing=spacing)
    expected_surface_dice = compute_surface_dice(*tensors, [tolerance], True, spacing=spacing, use_subvoxels=True)
    assert score.hd95 == pytest.approx(expected_hd95.item(), abs=1e-4)
    assert score.surface_dice == pytest.approx(expected_surface_dice.item(), abs=1e-5)


@given(st.integers(0, 999), st.sampled_from([0, 1.5]), SPACINGS, st.sampled_from([0.0, 1.0, 2.0, 7.5]))
def test_surface_metrics_match_monai(seed, smoothing, spacing, tolerance):
    assert_matches_monai(make_masks(seed, smoothing), spacing, tolerance)


def test_large_tolerance_matches_monai():
    masks = np.zeros((2, 40, 30, 30), bool)
    masks[0, 2:12, 2:20, 2:20] = True
    masks[1, 8:38, 5:28, 5:28] = True
    assert 0.2 < score_masks(masks, (0.7, 0.7, 0.7), 5.0).surface_dice < 0.8
    assert_matches_monai(masks, (0.7, 0.7, 0.7), 5.0)


@given(st.integers(0, 999), SPACINGS, st.permutations(range(3)), st.integers(1, 3))
def test_surface_dice_is_independent_of_storage_order(seed, spacing, axes, flipped_axis):
    masks = make_masks(seed, 0)
    reoriented = np.flip(masks, flipped_axis).transpose(0, *(axis + 1 for axis in axes))
    actual = score_masks(reoriented, [spacing[axis] for axis in axes], 1.0)
    assert actual.surface_dice == pytest.approx(score_masks(masks, spacing, 1.0).surface_dice)


def test_real_liver_matches_monai(real_data):
    image = nib.load(real_data / "abdomen_ct/labels/example_seg.nii.gz")
    liver = np.asarray(image.dataobj) == 5
    assert_matches_monai(np.stack([liver, np.roll(liver, (2, 1), (0, 2))]), (0.8, 0.8, 3.0), 1.0)
