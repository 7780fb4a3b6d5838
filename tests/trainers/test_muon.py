import signal
from functools import partial

import faults
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numerics import assert_close
from torch import nn

from wmcg_nnunet import create_mednext
from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.trainers.muon import MuonAdamW, list_hidden_matrices, orthogonalize
from wmcg_nnunet.trainers.optimizers import make_optimizer
from wmcg_nnunet.trainers.stepping import backward_and_step

SHAPES = [(24, 8, 1, 1, 1), (8, 24, 1, 1, 1), (24, 8, 1, 1, 1), (6, 4, 3, 3, 3)]


def create_muon(matrices, others):
    return MuonAdamW([*others, *matrices], matrices, lr=0.008, lr_ratio=2.5, weight_decay=0.1, eps=1e-8)


def test_steps_match_torch_muon_and_adamw():
    matrices = [nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    bias = nn.Parameter(torch.randn(5))
    initial = [parameter.detach().clone() for parameter in (*matrices, bias)]
    reference_matrices = [nn.Parameter(matrix.flatten(1).clone()) for matrix in initial[:-1]]
    reference_bias = nn.Parameter(initial[-1].clone())
    optimizers = [
        create_muon(matrices, [bias]),
        torch.optim.Muon(reference_matrices, 0.02, weight_decay=0.1),
        torch.optim.AdamW([reference_bias], 0.008, weight_decay=0.1),
    ]
    for _ in range(6):
        for parameter, reference in zip((*matrices, bias), (*reference_matrices, reference_bias), strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.view_as(reference).clone()
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, before in zip(matrices, reference_matrices, initial, strict=False):
        assert_close(actual - before, expected.view_as(actual) - before, 0.03)  # torch.optim.Muon computes in bf16
    assert_close(bias, reference_bias, 1e-6)


@pytest.mark.parametrize(("in_channels", "out_channels", "size"), [(16, 4, 1), (4, 16, 1), (8, 4, 2)])
def test_a_transposed_convolution_steps_as_the_equivalent_linear_layer(in_channels, out_channels, size):
    layer = nn.ConvTranspose3d(in_channels, out_channels, size, size, bias=False)
    linear_weight = nn.Parameter(layer.weight.detach().flatten(1).T.clone())
    initial = linear_weight.detach().clone()
    network = nn.Sequential(nn.Conv3d(1, in_channels, 1), layer)
    layer.weight.grad = torch.randn_like(layer.weight)
    linear_weight.grad = layer.weight.grad.flatten(1).T.clone()
    make_optimizer(network, 1, Settings(optimizer="muon"), 0.008, 0, torch.float32).step()
    torch.optim.Muon([linear_weight], 0.02, weight_decay=0).step()
    assert_close(layer.weight.flatten(1).T - initial, linear_weight - initial, 0.06)  # both may work in bf16


@given(st.integers(1, 4), st.integers(1, 12), st.integers(1, 12), st.floats(-4, 4))
def test_singular_values_end_near_one_and_the_vectors_stay(count, rows, columns, exponent):
    left, _, right = torch.linalg.svd(torch.randn(count, rows, columns), full_matrices=False)
    values = 10**exponent * (0.1 + torch.rand(count, 1, min(rows, columns)))
    middle = left.mT @ orthogonalize(left * values @ right) @ right.mT
    diagonal = middle.diagonal(dim1=1, dim2=2)
    assert diagonal.min() > 0.6
    assert diagonal.max() < 1.25
    assert (middle - diagonal.diag_embed()).abs().max() < 1e-3


@pytest.mark.parametrize("bad_step", [0, 1])
def test_a_non_finite_step_changes_no_state(bad_step):
    def train(factors):
        torch.manual_seed(0)
        layer = nn.Linear(4, 6)
        optimizer = create_muon([layer.weight], [layer.bias])
        skipped = [bool(backward_and_step(f * layer(torch.eye(4)).square().sum(), optimizer, None)) for f in factors]
        return skipped, layer.weight, layer.bias

    factors = [1.0, 1.0]
    _, *expected = train(factors)
    factors.insert(bad_step, torch.nan)
    skipped, *weights = train(factors)
    assert skipped.index(True) == bad_step
    assert all(map(torch.equal, weights, expected))


def test_the_hidden_matrices_of_mednext_are_its_pointwise_weights():
    network = create_mednext(base_channels=4, blocks=1)
    matrix_ids = set(map(id, list_hidden_matrices(network, 1)))
    for name, parameter in network.named_parameters():
        assert (id(parameter) in matrix_ids) == name.endswith(("conv2.weight", "conv3.weight", "res_conv.weight"))


def test_a_resumed_run_takes_the_same_steps(workspace):
    workspace.configure("tiny", optimizer="muon", warmup_share=1, average_share=0.25, num_iterations_per_epoch=4)
    first = workspace.trainer()
    second = workspace.trainer()
    first.on_train_start()
    batches = [next(first.dataloader_train) for _ in range(4)]
    for batch in batches[:2]:
        first.epoch_losses.append(first.train_step(batch)["loss"])
    first.save_progress()
    first.checkpoint_manager.wait()
    second.on_train_start()
    for trainer in (first, second):
        for batch in batches[2:]:
            trainer.epoch_losses.append(trainer.train_step(batch)["loss"])
    assert all(map(torch.equal, first.network.parameters(), second.network.parameters()))
    assert first.average.values
    assert all(map(torch.equal, first.average.values, second.average.values))


def test_the_learning_rate_warms_up_and_the_final_weights_are_the_average(workspace):
    workspace.configure("tiny", optimizer="muon", warmup_share=0.5, average_share=0.25, num_iterations_per_epoch=4)
    trainer = workspace.trainer()
    learning_rates = []
    history = []
    trainer.initialize()

    def record_step(optimizer, *_):
        learning_rates.append(optimizer.param_groups[1]["lr"])
        history.append(trainer.network.stem.weight.detach().clone())

    trainer.optimizer.register_step_post_hook(record_step)
    trainer.run_training()
    assert learning_rates == pytest.approx([2.5e-4, 5e-4, 7.5e-4, 1e-3, *[1e-3 * 0.5**0.9] * 4])
    expected = history[0] / 2**7 + sum(weight / 2 ** (7 - step) for step, weight in enumerate(history[1:]))
    assert_close(workspace.checkpoint()["network_weights"]["stem.weight"], expected, 1e-6)


def test_the_fast_trainer_resumes_extends_and_predicts_through_the_upstream_commands(workspace, tmp_path):
    fast = "nnUNetTrainerWMCG_S_Fast"
    workspace.train(trainer=fast, prepare=partial(faults.send_signal_at_step, signal.SIGTERM, 3), status=143)
    assert "Resuming" in workspace.train(trainer=fast)
    assert "projected" not in workspace.train(trainer=f"{fast}_BasesExt")
    workspace.predict(tmp_path / "out", trainer=f"{fast}_BasesExt")
    assert len(list(tmp_path.glob("out/*.nii.gz"))) == 2


@pytest.mark.parametrize("size", "SBML")
def test_the_fast_trainers_defaults(workspace, size):
    trainer = workspace.trainer("3d_fullres", trainer=f"nnUNetTrainerWMCG_{size}_Fast")
    settings = trainer.settings
    assert trainer.num_epochs * trainer.num_iterations_per_epoch == 250_000 / 4
    assert (settings.optimizer, settings.basis, settings.mirror_axes) == ("muon", "windowed", [])
