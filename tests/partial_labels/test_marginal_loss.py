"""The marginal loss against its formula, computed sample by sample in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from commands import SERVER
from hypothesis import given
from hypothesis import strategies as st
from numerics import BACKENDS, TOLERANCE, assert_close, get_backend_device, use_checked_backend
from partial_dataset import compute_rank_gradients

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.trainers.loss import DiceCrossEntropy, MarginalLoss

WEIGHTS = [0.7, 0.3]


def compute_head_loss(logits, target, drawn, batch_dice, regions, has_ignore_label):
    class_count = logits.shape[1]
    entropy = voxel_count = 0
    groups = {}  # the probabilities and truths that each Dice pools, by sample (or batch) and class
    for sample, (scores, labels) in enumerate(zip(logits.flatten(2), target.flatten(2), strict=True)):
        classes = drawn[sample].nonzero()[:, 0].tolist()
        if regions:
            is_labeled = ~labels[-1] if has_ignore_label else torch.ones_like(labels[0])
            p = scores[classes][:, is_labeled].sigmoid()
            truth = labels[classes][:, is_labeled].double()
            entropy += F.binary_cross_entropy(p, truth, reduction="sum") / len(classes)
        else:
            is_labeled = labels[0] != class_count
            all_p = scores[:, is_labeled].softmax(0)
            p = all_p[classes]
            truth = torch.stack([labels[0, is_labeled] == label for label in classes]).double()
            background_p = all_p[~drawn[sample]].sum(0)
            entropy -= ((p * truth).sum(0) + background_p * (labels[0, is_labeled] == 0)).log().sum()
        voxel_count += int(is_labeled.sum())
        for label, *pair in zip(classes, p, truth, strict=True):
            groups.setdefault(0 if batch_dice else sample, {}).setdefault(label, []).append(torch.stack(pair))
    dice = 0
    for pairs_by_label in groups.values():
        for pairs in pairs_by_label.values():
            p, truth = torch.cat(pairs, 1)
            dice += (2 * (p * truth).sum() + 1e-5) / (p.sum() + truth.sum() + 1e-5) / len(pairs_by_label) / len(groups)
    return entropy / max(voxel_count, 1) - dice


def create_batch(drawn, regions, ignored_ratio, scale=3):
    """Return the logits and targets of two heads. `ignored_ratio` is None if there is no ignore label."""
    batch_size, class_count = drawn.shape
    logits = []
    targets = []
    for size in [(5, 7, 9), (3, 4, 5)]:
        logits.append(scale * torch.randn(batch_size, class_count, *size))
        is_ignored = torch.rand(batch_size, 1, *size) < (ignored_ratio or 0)
        if regions:
            truth = torch.rand(logits[-1].shape) < 0.3
            targets.append(truth if ignored_ratio is None else torch.cat([truth, is_ignored], 1))
        else:
            labels = torch.randint(class_count, is_ignored.shape)
            labels *= drawn.gather(1, labels.flatten(1)).view_as(labels)
            targets.append(labels.masked_fill(is_ignored, class_count).short())
    return logits, targets


def sample_drawn_classes(batch_size, class_count, regions):
    drawn = torch.rand(batch_size, class_count) < 0.4
    drawn.scatter_(1, torch.randint(1, class_count, (batch_size, 1)), True)
    drawn[:, 0] &= regions
    return drawn


def compute_expected(logits, targets, drawn, *options):
    """Return the loss and its gradients."""
    logits = [x.detach().double().requires_grad_() for x in logits]
    heads = zip(WEIGHTS, logits, targets, strict=True)
    loss = sum(weight * compute_head_loss(x, target, drawn, *options) for weight, x, target in heads)
    return loss.item(), torch.autograd.grad(loss, logits)


def assert_matches_formula(class_count, batch_size, batch_dice, regions, ignored_ratio, backend, dtype, scale=3):
    drawn = sample_drawn_classes(batch_size, class_count, regions)
    logits, targets = create_batch(drawn, regions, ignored_ratio, scale)
    device = get_backend_device(backend)
    inputs = [x.to(device, dtype).requires_grad_() for x in logits]
    options = batch_dice, regions, ignored_ratio is not None
    expected, expected_grads = compute_expected([x.cpu() for x in inputs], targets, drawn, *options)
    loss = MarginalLoss(WEIGHTS, batch_dice, regions, None if ignored_ratio is None else class_count).to(device)
    with use_checked_backend(backend):
        actual = loss(inputs, [target.to(device) for target in targets], drawn.to(device))
        grads = torch.autograd.grad(1000 * actual, inputs)
    assert actual.item() == pytest.approx(expected, rel=1e-5, abs=2e-5)
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert_close(grad, 1000 * expected_grad, TOLERANCE[dtype])


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize(("regions", "ignored_ratio"), [(False, None), (False, 0.3), (True, 0.3)])
def test_the_loss_equals_the_formula(regions, ignored_ratio, backend, dtype):
    assert_matches_formula(6, 2, True, regions, ignored_ratio, backend, dtype)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
def test_a_merged_probability_below_the_range_of_float32_gives_a_finite_loss(backend, dtype):
    assert_matches_formula(4, 2, False, False, None, backend, dtype, scale=60)


@given(st.integers(2, 20), st.integers(1, 3), st.booleans(), st.booleans(), st.sampled_from([None, 0.0, 0.5, 1.0]))
def test_the_loss_equals_the_formula_over_many_chunks(class_count, batch_size, batch_dice, regions, ignored_ratio):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wmcg_nnunet.ops.chunks.CPU_VALUES", 1)
        patch.setattr("wmcg_nnunet.ops.chunks.MIN_VOXELS", 100)
        assert_matches_formula(class_count, batch_size, batch_dice, regions, ignored_ratio, "cpu", torch.float32)


@pytest.mark.parametrize("batch_dice", [False, True])
@pytest.mark.parametrize("regions", [False, True])
def test_with_every_label_drawn_it_is_the_usual_loss(batch_dice, regions):
    drawn = torch.ones(3, 5, dtype=torch.bool)
    drawn[:, 0] = regions
    batch = create_batch(drawn, regions, 0.2)
    arguments = WEIGHTS, batch_dice, regions, 5
    assert_close(MarginalLoss(*arguments)(*batch, drawn), DiceCrossEntropy(*arguments)(*batch), 2e-6)


def test_unlike_the_usual_loss_it_learns_labels_that_most_samples_lack():
    """A voxel's class determines its logits. Each of the three samples has one of the three labels drawn."""
    truth = torch.arange(4).expand(3, 1, 1, 1, 4)
    drawn = F.one_hot(torch.arange(1, 4)).bool()
    target = truth * drawn.view_as(truth)
    arguments = [1], True, False, None
    predictions = []
    for loss in (partial(MarginalLoss(*arguments), drawn=drawn), DiceCrossEntropy(*arguments)):
        logits = torch.zeros(4, 1, 1, 4, requires_grad=True)
        optimizer = torch.optim.SGD([logits], lr=3)
        for _ in range(60):
            optimizer.zero_grad()
            loss(logits.repeat(3, 1, 1, 1, 1), target).backward()
            optimizer.step()
        predictions.append(logits.detach().softmax(0).flatten(1).diagonal())
    assert predictions[0].min() > 0.9
    assert predictions[1][1:].max() < 0.7


def test_the_loss_requires_the_drawn_classes():
    with pytest.raises(InputError, match="without `drawn`"):
        MarginalLoss([1], True, False, None)(torch.zeros(1, 2, 1, 1, 1), torch.zeros(1, 1, 1, 1, 1))


@pytest.mark.integration
def test_two_ranks_with_different_drawn_classes_give_the_gradient_of_one_batch(tmp_path):
    # Class 1 is drawn on one rank only, class 2 on both, and class 4 on neither.
    drawn = torch.tensor([[0, 1, 1, 1, 0], [0, 0, 1, 0, 0]]).bool()
    options = [(batch_dice, regions) for batch_dice in (False, True) for regions in (False, True)]
    problems = [(option, *create_batch(drawn, option[1], None)) for option in options]
    torch.save((WEIGHTS, drawn, problems), tmp_path / "problems.pt")
    processes = [SERVER.Process(target=compute_rank_gradients, args=(tmp_path, rank)) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    results = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True)
    for (option, logits, targets), rank_grads in zip(problems, results, strict=True):
        _, expected_grads = compute_expected(logits, targets, drawn, *option, False)
        for expected_grad, *grads in zip(expected_grads, *rank_grads, strict=True):
            assert_close(torch.cat(grads) / 2, expected_grad, 2e-5)  # DDP averages the ranks' gradients
