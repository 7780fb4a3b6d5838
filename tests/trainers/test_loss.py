import pytest
import torch
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from numerics import BACKENDS, TOLERANCE, assert_close, get_backend_device, use_checked_backend
from workspace import IS_NNUNET_2_9

from wmcg_nnunet.trainers.loss import DiceCrossEntropy, HeadTargets, compute_head_weights


def create_upstream_loss(weights, batch_dice, regions, ignore_label):
    dice = {"batch_dice": batch_dice, "do_bg": regions, "smooth": 1e-5, "ddp": False}
    if regions:
        # With an ignore label, nnU-Net 2.8 multiplies the cross-entropy by the region count, which equals `ignore`.
        options = (
            {"use_ignore_label": True, "weight_ce": 1 if IS_NNUNET_2_9 else 1 / ignore_label} if ignore_label else {}
        )
        return DeepSupervisionWrapper(DC_and_BCE_loss({}, dice, **options), weights)
    return DeepSupervisionWrapper(
        DC_and_CE_loss(dice, {}, ignore_label=ignore_label, dice_class=MemoryEfficientSoftDiceLoss), weights
    )


def assert_matches_upstream(classes, batch, batch_dice, regions, ignored_ratio, backend, dtype):
    """`ignored_ratio` is the fraction of voxels with the ignore label, or None if there is no such label."""
    ignore_label = None if ignored_ratio is None else classes
    weights = [0.7, 0.3]
    logits = []
    targets = []
    for size in [(5, 7, 9), (3, 4, 5)]:
        logits.append((3 * torch.randn(batch, classes, *size)).to(dtype))
        is_ignored = torch.rand(batch, 1, *size) < (ignored_ratio or 0)
        if regions:
            targets.append(
                torch.cat([torch.rand(batch, classes, *size) < 0.3, *[is_ignored] * (ignore_label is not None)], 1)
            )
        else:
            targets.append(torch.randint(classes, is_ignored.shape).masked_fill(is_ignored, classes).short())
    reference_logits = [x.detach().float().requires_grad_() for x in logits]
    expected = create_upstream_loss(weights, batch_dice, regions, ignore_label)(reference_logits, targets)
    device = get_backend_device(backend)
    device_logits = [x.detach().to(device).requires_grad_() for x in logits]
    with use_checked_backend(backend):
        loss = DiceCrossEntropy(weights, batch_dice, regions, ignore_label).to(device)
        actual = loss(device_logits, [target.to(device) for target in targets])
        grads = torch.autograd.grad(1000 * actual, device_logits)
    assert actual.item() == pytest.approx(expected.item(), abs=2e-5)
    for grad, expected_grad in zip(grads, torch.autograd.grad(1000 * expected, reference_logits), strict=True):
        assert_close(grad, expected_grad, TOLERANCE[dtype])


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize(
    ("regions", "ignored_ratio"), [(False, None), (False, 0.3), (True, None), (True, 0.3), (False, 1.0)]
)
def test_the_loss_equals_the_upstream_loss(regions, ignored_ratio, backend, dtype):
    assert_matches_upstream(14, 2, True, regions, ignored_ratio, backend, dtype)


def test_an_ignore_label_that_marks_no_voxel_leaves_the_region_loss_unchanged():
    logits = torch.randn(2, 3, 4, 5, 6)
    target = torch.rand(logits.shape) < 0.3
    with_ignore_channel = torch.cat([target, torch.zeros_like(target[:, :1])], 1)
    expected = DiceCrossEntropy([1], True, True, None)(logits, target)
    assert DiceCrossEntropy([1], True, True, 4)(logits, with_ignore_channel) == pytest.approx(expected)


def test_kernels_take_100_classes(monkeypatch):
    monkeypatch.setattr("wmcg_nnunet.ops.overlap.triton.PROGRAMS", 3)
    assert_matches_upstream(100, 1, False, False, None, "triton", torch.float16)


@given(st.integers(2, 100), st.integers(1, 3), st.booleans(), st.booleans(), st.sampled_from([None, 0.0, 0.5, 1.0]))
def test_the_loss_equals_the_upstream_loss_over_many_chunks(classes, batch, batch_dice, regions, ignored_ratio):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wmcg_nnunet.ops.chunks.CPU_VALUES", 1)
        patch.setattr("wmcg_nnunet.ops.chunks.MIN_VOXELS", 100)
        assert_matches_upstream(classes, batch, batch_dice, regions, ignored_ratio, "cpu", torch.float32)


def test_head_weights():
    assert compute_head_weights(5) == pytest.approx([8 / 15, 4 / 15, 2 / 15, 1 / 15, 0])
    assert compute_head_weights(1) == [1]


@given(st.tuples(*[st.integers(1, 40)] * 3))
def test_targets_fit_the_heads_and_are_nnunets_where_the_strides_divide(size):
    scales = [[0.5**level] * 3 for level in range(5)]
    labels = torch.randint(9, (1, *size), dtype=torch.int16)
    for level, target in enumerate(HeadTargets(scales)(segmentation=labels)["segmentation"]):
        assert target.shape[1:] == tuple(-(-n // 2**level) for n in size)
        divisible = labels[:, *(slice(n - n % 2**level) for n in size)]
        if divisible.numel():
            (expected,) = DownsampleSegForDSTransform([scales[level]])(segmentation=divisible)["segmentation"]
            assert torch.equal(target[:, *map(slice, expected.shape[1:])], expected)
