import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import assert_close
from torch import nn

from wmcg_nnunet import BasisOptions, WMCGConv3d, WMCGConvTranspose3d, extend_bases, to_plain, to_wmcg
from wmcg_nnunet.bases.sampling import sample_bases
from wmcg_nnunet.errors import InputError


def create_depthwise(**options):
    return WMCGConv3d(4, 4, 5, padding=2, groups=4, **options)


@settings(max_examples=80)
@given(
    st.booleans(), st.sampled_from([1, 3, 5]), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, (1, 2, 1)]), st.data()
)
def test_matches_native_layer_with_same_kernel(transposed, size, groups, stride, data):
    arguments = {
        "stride": stride,
        "groups": groups,
        "padding": data.draw(st.sampled_from([size // 2, size // 2, 0] + ["same"] * (stride == 1 and not transposed))),
        "dilation": data.draw(st.sampled_from([1, 1, 2])),
        "bias": data.draw(st.booleans()),
    }
    if transposed:
        arguments["output_padding"] = data.draw(st.sampled_from([0, 1, (1, 0, 1)])) if stride == 2 else 0
    else:
        arguments["padding_mode"] = data.draw(st.sampled_from(["zeros", "zeros", "reflect", "circular"]))
    wmcg_class = WMCGConvTranspose3d if transposed else WMCGConv3d
    native_class = nn.ConvTranspose3d if transposed else nn.Conv3d
    layer = wmcg_class(4, 4, size, **arguments, num_bases=data.draw(st.integers(1, size**3)))
    native_layer = native_class(4, 4, size, **arguments)
    native_layer.weight.data = layer.kernel().detach()
    native_layer.bias = layer.bias
    x = torch.randn(*data.draw(st.sampled_from([(), (2,)])), 4, 9, 10, 11)
    assert_close(layer(x), native_layer(x), 1e-5)
    assert_close(to_plain(layer)(x), native_layer(x), 1e-5)


def test_output_size_argument():
    layer = WMCGConvTranspose3d(2, 2, 3, 2, 1, groups=2)
    assert layer(torch.randn(1, 2, 3, 3, 3), output_size=[6, 6, 6]).shape == (1, 2, 6, 6, 6)


@pytest.mark.parametrize("output_size", [[5, 10, 3], [6, 12, 3], [1, 2, 6, 11, 3], [7, 10, 3], [5, 9, 3], [5, 10]])
def test_output_size_matches_native_layer(output_size):
    layer = WMCGConvTranspose3d(2, 2, 3, stride=(2, 3, 1), padding=(1, 2, 1), dilation=(1, 2, 1))
    x = torch.randn(1, 2, 3, 4, 3)
    try:
        expected = to_plain(layer)(x, output_size)
    except ValueError:
        with pytest.raises(ValueError, match="output_size must"):
            layer(x, output_size)
    else:
        assert_close(layer(x, output_size), expected, 1e-6)


def test_kernel_is_the_weighted_sum_of_shifted_bases():
    layer = WMCGConv3d(2, 3, 5, num_bases=9, seed=4)
    bases = sample_bases(layer.basis.matrices.numpy(), 5, 9)
    for pair, (row, column) in enumerate(np.ndindex(3, 2)):
        expected = np.tensordot(layer.weight[row, column].detach().numpy(), bases[pair], 1)
        expected = np.roll(expected, layer.basis.shifts[pair].tolist(), (0, 1, 2))
        np.testing.assert_allclose(layer.kernel()[row, column].detach(), expected, atol=1e-6)


def test_initial_variance_matches_native_layer():
    assert WMCGConv3d(16, 16, 5).kernel().var().item() == pytest.approx(
        nn.Conv3d(16, 16, 5).weight.var().item(), rel=0.05
    )


def test_bases_depend_on_the_seed_alone():
    np.random.seed(0)
    python_state = random.getstate()
    first = create_depthwise(seed=1)
    assert np.random.rand() == np.random.RandomState(0).rand()
    assert random.getstate() == python_state
    assert torch.equal(first.basis.filters, create_depthwise(seed=1).basis.filters)
    assert not torch.equal(first.basis.filters, create_depthwise(seed=2).basis.filters)


def test_never_uses_a_stale_kernel():
    layer = create_depthwise(bias=False).eval()
    other = create_depthwise(bias=False, seed=9)
    x = torch.randn(1, 4, 6, 6, 6)
    with torch.inference_mode():
        before = layer(x)
    layer.weight.data *= 2
    with torch.inference_mode():
        assert_close(layer(x), 2 * before, 1e-6)
        layer.load_state_dict(other.state_dict())
        assert torch.equal(layer(x), other(x))


def test_deepcopy_pickle_and_autocast():
    layer = create_depthwise()
    x = torch.randn(1, 4, 6, 6, 6)
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(clone(x), layer(x))
        assert clone.weight is not layer.weight
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert layer.weight.grad.dtype == torch.float32
    assert_close(y, layer(x), 2e-2)


def test_compiles_as_one_graph():
    model = nn.Sequential(create_depthwise(), WMCGConvTranspose3d(4, 4, 3, 2, 1, groups=4), WMCGConv3d(4, 2, 3))
    x = torch.randn(2, 4, 4, 5, 6)
    results = [run(x) for run in (torch.compile(model, fullgraph=True), model)]
    assert_close(*results, 1e-5)
    assert_close(*(torch.autograd.grad(y.square().sum(), model[0].weight)[0] for y in results), 1e-4)


@pytest.mark.parametrize(("size", "dilation"), [(9, 1), (3, 2)])
def test_large_and_dilated_kernels_compile_as_one_graph_at_changing_sizes(size, dilation):
    layer = WMCGConv3d(2, 2, size, padding="same", dilation=dilation, groups=2, num_bases=4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for depth in (6, 9):
        x = torch.randn(1, 2, depth, 7, 8)
        assert_close(compiled(x), to_plain(layer)(x), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((4, 4, 4), {}, "odd"),
        ((4, 4, (3, 5, 5)), {}, "same on all axes"),
        ((4, 4, 3), {"num_bases": 28}, "from 1 to 27"),
        ((4, 4, 3), {"num_bases": 0}, "from 1 to 27"),
        ((4096, 4096, 7), {"num_bases": 343}, "7,895.3 GB"),
    ],
)
def test_invalid_arguments_raise(arguments, options, message):
    with pytest.raises(InputError, match=message):
        WMCGConv3d(*arguments, **options)


@pytest.mark.parametrize("basis", ["sfb", "sph"])
def test_extension_keeps_the_output_and_equals_a_fresh_basis(basis):
    options = BasisOptions(basis=basis)
    x = torch.randn(1, 4, 6, 6, 6)
    layer = create_depthwise(options=options)
    layer.load_state_dict(create_depthwise(seed=7, options=options).state_dict())
    extended = extend_bases(layer, 125)
    assert (layer.num_bases, extended.num_bases) == (27, 125)
    assert_close(extended(x), layer(x), 1e-6)
    assert_close(extended.basis.filters, create_depthwise(seed=7, num_bases=125, options=options).basis.filters, 1e-6)
    assert extend_bases(layer.bfloat16(), 30).kernel().dtype == torch.bfloat16


def test_invalid_extensions_raise():
    mismatched = create_depthwise()
    mismatched.load_state_dict(create_depthwise(options=BasisOptions(basis="sph")).state_dict())
    cases = [
        (create_depthwise(), 9, "Cannot extend"),
        (create_depthwise(), 126, "at most 125"),
        (nn.ReLU(), 9, "no WMCG"),
        (mismatched, 30, "do not match basis 'sfb'"),
    ]
    for model, count, message in cases:
        with pytest.raises(InputError, match=message):
            extend_bases(model, count)


def test_to_wmcg_projects_any_model():
    shared = nn.Conv3d(3, 3, 3, padding=1).requires_grad_(False)
    model = nn.Sequential(
        nn.Conv3d(2, 3, 5), shared, nn.ReLU(), shared, nn.ConvTranspose3d(3, 2, 3, 2), nn.Conv3d(2, 2, 1)
    ).eval()
    x = torch.randn(1, 2, 7, 7, 7)
    converted = to_wmcg(model, num_bases=125)
    assert [type(converted[i]) for i in (0, 1, 4, 5)] == [WMCGConv3d, WMCGConv3d, WMCGConvTranspose3d, nn.Conv3d]
    assert converted[1] is converted[3]
    assert not converted[1].weight.requires_grad
    assert not converted[0].training
    assert_close(converted(x), model(x), 1e-5)
    narrow = to_wmcg(model[0], num_bases=10)
    residual = (model[0].weight - narrow.kernel()).view(6, -1, 1)
    assert residual.norm() > 0.1
    assert (narrow.basis.filters.flatten(2) @ residual).abs().max() < 1e-6


def test_layers_of_one_shape_keep_sharing_their_basis():
    with pytest.warns(UserWarning, match="27 bases"):
        model = to_wmcg(nn.Sequential(*(nn.Conv3d(8, 8, 5, groups=8) for _ in range(6))), num_bases=27)
    for derived in (model, copy.deepcopy(model).double(), extend_bases(model, 40), pickle.loads(pickle.dumps(model))):
        assert len({layer.basis.filters.data_ptr() for layer in derived}) == 1
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    assert file.tell() < 1.5 * model[0].basis.filters.nbytes
    unshared = nn.Sequential(*(WMCGConv3d(8, 8, 5, groups=8, seed=seed) for seed in range(6)))
    with pytest.raises(RuntimeError, match="differs from the basis"):
        model.load_state_dict(unshared.state_dict())
