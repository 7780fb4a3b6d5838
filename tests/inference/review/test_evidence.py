"""The folds' agreement and the soft Dice, against direct computations on whole volumes."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from wmcg_nnunet.inference.logits import LogitPredictor
from wmcg_nnunet.inference.review import evidence, features
from wmcg_nnunet.inference.review.agreement import Agreement
from wmcg_nnunet.inference.review.evidence import MIN_PROBABILITY, Evidence

CPU = torch.device("cpu")
LABELS = {"background": 0, "liver": 1, "spleen": 2}
REGIONS = {"background": 0, "organ": [1, 2], "tumor": 2}


def compute_dice(first, second):
    return float(2 * (first * second).sum() / (first.sum() + second.sum()))


def create_label_manager(labels):
    return LabelManager(labels, [1, 2] if labels is REGIONS else None)


@given(
    shape=st.tuples(*[st.integers(8, 19)] * 3),
    mirror_axes=st.sampled_from([[], [0], [1, 2]]),
    labels=st.sampled_from([LABELS, REGIONS]),
    is_2d=st.booleans(),
)
def test_overlapping_mirrored_windows_give_the_pairwise_dice_of_the_folds_masks(shape, mirror_axes, labels, is_2d):
    """A 1×1×1 convolution predicts a voxel alike in every window, so each fold's mask needs no sliding window."""
    torch.manual_seed(0)
    manager = create_label_manager(labels)
    networks = [(torch.nn.Conv2d if is_2d else torch.nn.Conv3d)(4, manager.num_segmentation_heads, 1) for _ in range(3)]
    voxels = 5 * torch.randn(4, *shape)
    mirror_axes = [axis for axis in mirror_axes if axis < 3 - is_2d]
    predictor = LogitPredictor(networks, manager, [8] * (3 - is_2d), mirror_axes, CPU)
    agreement = Agreement(3, manager)
    logits = torch.cat(list(predictor(voxels, agreement=agreement)), 1)
    with torch.no_grad():
        fold_logits = [
            torch.einsum("oi,idhw->odhw", network.weight.flatten(1), voxels) + network.bias[:, None, None, None]
            for network in networks
        ]
    masks = [manager.convert_logits_to_segmentation(item).numpy() for item in fold_logits]
    groups = [[1], [2], [1, 2]]
    expected = [
        np.mean(
            [compute_dice(np.isin(first, values), np.isin(second, values)) for first, second in combinations(masks, 2)]
        )
        for values in groups
    ]
    assert agreement.compute_dice(groups) == pytest.approx(expected, abs=2e-3)
    assert torch.allclose(logits, sum(fold_logits) / 3, atol=1e-3)


@pytest.mark.parametrize("labels", [LABELS, REGIONS])
@given(boundaries=st.lists(st.integers(0, 21), max_size=4).map(sorted), max_points=st.sampled_from([200, 10**4]))
def test_slabs_of_any_depth_give_the_soft_dice_and_mask_of_the_lattice(labels, boundaries, max_points):
    manager = create_label_manager(labels)
    outputs = [(1, 2), (2,)] if labels is REGIONS else [(0,), (1,), (2,)]
    model = SimpleNamespace(labels=manager, dataset_json={"labels": labels}, output_groups=outputs, networks=[None])
    logits = 3 * torch.randn(len(outputs), 21, 10, 12, generator=torch.Generator().manual_seed(0))
    collector = Evidence(model, np.zeros((1, 21, 10, 12)), [1, 2, 2])
    collector.lattice = features.create_lattice(logits.shape[1:], [1, 2, 2], max_points)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evidence, "MAX_CHUNK_VALUES", 500)
        assert torch.equal(torch.cat(list(collector.observe(logits.tensor_split(boundaries, 1))), 1), logits)
    samples = logits[:, *collector.lattice]
    assert samples[0].numel() <= max_points
    mask = manager.convert_logits_to_segmentation(samples).numpy()
    assert np.array_equal(collector.get_sampled_mask(), mask)
    probabilities = manager.apply_inference_nonlin(samples).numpy()
    probabilities[probabilities <= MIN_PROBABILITY] = 0
    expected = [compute_dice(np.isin(mask, values), probabilities[outputs.index(values)]) for values in outputs[-2:]]
    assert collector.compute_soft_dice() == pytest.approx(expected, abs=1e-4)
