from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numerics import assert_close
from scipy.spatial.transform import Rotation
from scipy.special import sph_harm_y

from wmcg_nnunet import BispectralConv3d, BispectralUNet, to_plain
from wmcg_nnunet.bases.bispectra import BISPECTRA, compute_bispectrum_coefficients
from wmcg_nnunet.bases.harmonics import compute_real_harmonics
from wmcg_nnunet.bases.steerable import compute_wigner_matrix
from wmcg_nnunet.diagnostics.benchmark.bispectral_reference import compute_complex_bispectrum, run_complex_forward
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.inference.export import export_network
from wmcg_nnunet.ops.invariants import compute_log_bispectra

# The 24 rotations of a cube, and their mirror images.
SYMMETRIES = [
    (order, [axis for axis, flip in zip((2, 3, 4), flips, strict=True) if flip])
    for order in permutations((2, 3, 4))
    for flips in product((False, True), repeat=3)
]


def apply_symmetry(x, symmetry):
    return x.permute(0, 1, *symmetry[0]).flip(symmetry[1])


def create_random_layer(*sizes):
    layer = BispectralConv3d(*sizes)
    torch.nn.init.normal_(layer.bias)
    return layer


@given(st.integers(1, 5), st.integers(1, 18), st.sampled_from([3, 5]), st.tuples(*[st.integers(1, 6)] * 4))
def test_output_and_gradients_match_complex_implementation(in_channels, out_channels, size, shape):
    layer = create_random_layer(in_channels, out_channels, size)
    x = torch.randn(shape[0], in_channels, *shape[1:])
    grad = torch.randn(shape[0], out_channels, *shape[1:])

    def compute_output_and_gradients(forward, x):
        y = forward(x.requires_grad_())
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], grad.to(y))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wmcg_nnunet.layers.bispectral.CPU_GROUP_VALUES", 1)
        actual_results = compute_output_and_gradients(layer, x.clone())
    layer.double()
    for actual, expected in zip(
        actual_results, compute_output_and_gradients(lambda x: run_complex_forward(layer, x), x.double()), strict=True
    ):
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("size", [3, 5])
def test_layer_is_equivariant_under_cube_symmetries(size):
    layer = create_random_layer(2, 3, size).double()
    x = torch.randn(1, 2, 4, 5, 7).double()
    for symmetry in SYMMETRIES:
        assert_close(layer(apply_symmetry(x, symmetry)), apply_symmetry(layer(x), symmetry), 1e-12)


@torch.no_grad()
def test_network_is_equivariant_at_every_head():
    network = BispectralUNet(2, 3, base_channels=2, deep_supervision=True)
    x = torch.randn(1, 2, 8, 16, 24)
    # Without the norms' statistics the output is almost constant.
    for norm in network.eval().modules():
        if isinstance(norm, torch.nn.BatchNorm3d):
            norm.train().momentum = 1
    network(x)
    identity_outputs = network.eval()(x)
    assert len(identity_outputs) == 3
    assert all(head.std((2, 3, 4)).min() > 1e-2 for head in identity_outputs)
    for symmetry in SYMMETRIES:
        for head, expected in zip(network(apply_symmetry(x, symmetry)), identity_outputs, strict=True):
            assert_close(head, apply_symmetry(expected, symmetry), 1e-4)


@given(st.sampled_from(BISPECTRA), st.integers(0, 2**32 - 1))
def test_bispectrum_is_invariant_under_joint_rotation(triple, seed):
    rng = np.random.default_rng(seed)
    vectors = [rng.normal(size=2 * n + 1) for n in triple]
    rotation = Rotation.random(rng=rng).as_matrix()
    rotated = [vector @ compute_wigner_matrix(n, rotation) for vector, n in zip(vectors, triple, strict=True)]
    before, after = (np.einsum("abc,a,b,c", compute_bispectrum_coefficients(*triple), *v) for v in (vectors, rotated))
    assert after == pytest.approx(before, abs=1e-10)


@pytest.mark.parametrize("triple", BISPECTRA)
def test_real_coefficients_match_sympy_contraction(triple):
    """The three functions on the sphere are weighted sums of points."""
    rng = np.random.default_rng(0)
    real = []
    complex_ = []
    for n in triple:
        points = rng.normal(size=(9, 3))
        weights = rng.normal(size=9)
        angles = np.arccos(points[:, 2] / np.linalg.norm(points, axis=1)), np.arctan2(points[:, 1], points[:, 0])
        real.append(compute_real_harmonics(n, points) @ weights)
        complex_.append(torch.tensor(np.array([sph_harm_y(n, m, *angles) @ weights for m in range(-n, n + 1)])))
    actual = np.einsum("abc,a,b,c", compute_bispectrum_coefficients(*triple), *real)
    assert complex(compute_complex_bispectrum(*complex_)) == pytest.approx(actual)
    assert abs(actual) > 1e-3


def test_dropout_removes_entire_channels():
    network = BispectralUNet(1, 2, base_channels=8, stages=2)
    outputs = []
    network.stages[0].register_forward_hook(lambda _, inputs, output: outputs.append(output))
    network(torch.randn(4, 1, 4, 4, 4))
    assert set((outputs[0] == 0).flatten(2).float().mean(2).flatten().tolist()) == {0, 1}


def test_large_values_do_not_overflow_half_precision():
    components = [100 * torch.randn(1, 2, 2, 2, 2).half() for _ in range(16)]
    assert_close(
        compute_log_bispectra(components), compute_log_bispectra([component.double() for component in components]), 1e-3
    )


def test_trains_under_autocast_and_compiles_as_one_graph():
    layer = create_random_layer(3, 4)
    x = torch.randn(2, 3, 4, 5, 6)
    expected = torch.autograd.grad(layer(x).square().sum(), layer.weight)[0]
    with torch.autocast("cpu", torch.bfloat16):
        bf16_output = layer(x)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert bf16_output.dtype == torch.bfloat16
    for output, tolerance in [(bf16_output, 5e-2), (compiled, 1e-5)]:
        assert_close(torch.autograd.grad(output.float().square().sum(), layer.weight)[0], expected, tolerance)


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_exports_with_native_operations_only(tmp_path, suffix):
    network = torch.nn.Sequential(create_random_layer(1, 2))
    assert export_network(network, (1, 4, 4, 4), tmp_path / f"network.{suffix}") < 1e-5
    assert "wmcg" not in torch.export.export(to_plain(network), (torch.randn(1, 1, 4, 4, 4),)).graph_module.code


def test_invalid_arguments_raise():
    with pytest.raises(InputError, match="3, 5 or 7"):
        BispectralConv3d(1, 1, 4)
    with pytest.raises(RuntimeError, match="batch, 2, D"):
        BispectralConv3d(2, 1)(torch.zeros(1, 3, 4, 4, 4))
