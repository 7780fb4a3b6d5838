import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.networks.nets.mednext import create_mednext as monai_mednext
from numerics import assert_close

from wmcg_nnunet import MedNeXt, create_mednext, extend_bases, to_plain, to_wmcg
from wmcg_nnunet.errors import InputError

GOLDEN = np.load(Path(__file__).parents[1] / "golden/mednext_tiny.npz")
ORIGINAL_STATE_DICT = {
    key.removeprefix("weights/"): torch.tensor(GOLDEN[key]) for key in GOLDEN if key.startswith("weights/")
}
PARAMETER_COUNTS = {
    "S": (5_564_806, 5_994_438),
    "B": (10_540_198, 10_969_830),
    "M": (17_562_854, 18_274_726),
    "L": (61_793_158, 63_006_790),
}


def create_tiny_network(**options):
    return create_mednext("S", 1, 3, **{"base_channels": 2, "blocks": 1, "deep_supervision": True} | options)


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def compute_gradients(network, x):
    return torch.autograd.grad(sum(out.square().mean() for out in network(x)), list(network.parameters()))


@pytest.mark.parametrize("size", PARAMETER_COUNTS)
def test_parameter_counts(size, skip_sampling):
    with torch.device("meta"):
        assert (
            tuple(count_parameters(create_mednext(size, kernel_size=k, num_bases=None)) for k in (3, 5))
            == PARAMETER_COUNTS[size]
        )
    assert tuple(count_parameters(create_mednext(size, num_bases=n)) for n in (27, 125)) == PARAMETER_COUNTS[size]


def test_size_s_parameter_count_matches_monai():
    assert count_parameters(monai_mednext("S", 3, 1, 14, 5, True)) == PARAMETER_COUNTS["S"][1]


@pytest.mark.parametrize("convert", [lambda net: net, to_plain, lambda net: to_wmcg(to_plain(net), 125)])
def test_reproduces_the_original(convert):
    network = MedNeXt(
        1, 3, (2, 3, 4, 2, 3, 4, 2, 3, 4), (1, 2, 1, 1, 1, 1, 1, 2, 1), base_channels=2, deep_supervision=True
    )
    network.load_state_dict({key: value for key, value in ORIGINAL_STATE_DICT.items() if not key.startswith("out_3")})
    network = copy.deepcopy(network)  # a copy must also convert the original's keys
    network.load_state_dict(ORIGINAL_STATE_DICT)
    for level, output in enumerate(convert(network)(torch.tensor(GOLDEN["input"]).float())):
        np.testing.assert_allclose(output.detach(), GOLDEN[f"output_{level}"], atol=5e-5)


@pytest.mark.parametrize(("kernel_size", "backend"), [(3, "cpu"), (5, "cpu"), (7, "cpu"), (5, "reference")])
def test_fused_gradients_match_native_layers(kernel_size, backend, monkeypatch):
    monkeypatch.setattr("wmcg_nnunet.ops.dispatch._forced_backend", backend)
    if backend == "reference":  # use the memory format of the fallback on a GPU
        monkeypatch.setattr("wmcg_nnunet.ops.volumes.get_memory_format", lambda _: torch.contiguous_format)
    network = create_tiny_network(num_bases=None, kernel_size=kernel_size)
    x = torch.randn(2, 1, 16, 20, 32)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for actual, expected in zip(
        compute_gradients(network, x), compute_gradients(to_plain(network).double(), x.double()), strict=True
    ):
        assert_close(actual, expected, 2e-3)


@settings(max_examples=15)
@given(st.tuples(*[st.integers(1, 35)] * 3))
def test_any_patch_size(size):
    outputs = create_tiny_network()(torch.randn(1, 1, *size))
    assert [out.shape[2:] for out in outputs] == [tuple(-(-n // 2**level) for n in size) for level in range(5)]
    assert all(out.isfinite().all() for out in outputs)


@pytest.mark.parametrize("num_bases", [None, 27])
def test_no_two_parameters_share_a_gradient_tensor(num_bases):
    """A CUDA graph passes these tensors to the optimizer without copying them."""
    grads = compute_gradients(create_tiny_network(num_bases=num_bases), torch.randn(1, 1, 16, 16, 32))
    assert len({grad.data_ptr() for grad in grads}) == len(grads)


def test_checkpointing_changes_no_gradient_and_saves_memory():
    network = create_tiny_network()
    x = torch.randn(1, 1, 16, 16, 32)
    saved = []
    results = []
    for network.activation_checkpointing in (False, True):
        saved.append({})
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved[-1].update({t.data_ptr(): t.nbytes}) or t, lambda t: t
        ):
            results.append(compute_gradients(network, x))
    assert sum(saved[1].values()) < 0.6 * sum(saved[0].values())
    assert all(map(torch.equal, *results))


def test_both_supervision_modes_have_the_same_keys_and_no_unused_parameter():
    network = create_tiny_network(deep_supervision=False)
    x = torch.randn(1, 1, 16, 16, 32)
    supervised_network = create_tiny_network(seed=3)
    network.load_state_dict(supervised_network.state_dict())
    assert torch.equal(network(x), supervised_network(x)[0])
    network(x).sum().backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in network.parameters())


def test_conversions_keep_the_function():
    network = create_tiny_network(deep_supervision=False)
    x = torch.randn(1, 1, 16, 16, 32)
    plain = to_plain(network)
    assert all(type(leaf).__module__.startswith("torch.nn") for leaf in plain.modules() if not list(leaf.children()))
    assert "wmcg." not in str(torch.export.export(plain, (x,)).graph)
    for converted in (plain, extend_bases(network, 125), to_wmcg(plain, 27)):
        assert_close(converted(x), network(x), 1e-4)


def test_compiles_as_one_graph_and_runs_under_autocast():
    network = create_tiny_network()
    x = torch.randn(1, 1, 16, 16, 32)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    assert_close(*(torch.cat([g.flatten() for g in compute_gradients(net, x)]) for net in (compiled, network)), 1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        bf16_outputs = network(x)
    assert_close(bf16_outputs[0], network(x)[0], 0.1)
    sum(out.float().mean() for out in bf16_outputs).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize(
    "options", [{"size": "XL"}, {"kernel_size": 4}, {"num_bases": 126}, {"blocks": [1, 2]}, {"base_channels": 10**6}]
)
def test_invalid_arguments_raise(options):
    with pytest.raises(InputError):
        create_mednext(**options)


def test_package_imports_dependencies_lazily():
    code = (
        "import sys, wmcg_nnunet; assert not {'torch', 'numpy'} & set(sys.modules); "
        "wmcg_nnunet.create_mednext; assert 'torch' in sys.modules and 'nnunetv2' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
