from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from numerics import assert_close, assert_same_function
from scipy.linalg import block_diag
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from wmcg_nnunet import DeformableConv3d, RepConv3d, SE3Conv3d
from wmcg_nnunet.bases.harmonics import compute_real_harmonics
from wmcg_nnunet.bases.steerable import compute_coupling, compute_steerable_kernels, compute_wigner_matrix
from wmcg_nnunet.layers.optimized import OptimizedConv3d
from wmcg_nnunet.network_architectures.equivariance import transform_volume

torch.serialization.add_safe_globals([slice])  # e3nn loads its constants with torch.load
from e3nn import o3  # noqa: E402

CUBE_ROTATIONS = Rotation.create_group("O").as_matrix().round()


@given(st.sampled_from([(3, 2), (7, 3), (9, 1), (21, 1), (9, 2)]), st.tuples(*[st.integers(1, 13)] * 3))
def test_dilated_and_large_depthwise_layers_match_float64(geometry, size):
    kernel_size, dilation = geometry
    padding = kernel_size // 2 * dilation
    layer = OptimizedConv3d(2, 2, kernel_size, 1, padding, dilation, groups=2, bias=False)
    assert_same_function(
        lambda x, w: torch.func.functional_call(layer, {"weight": w}, x),
        lambda x, w: F.conv3d(x, w, None, 1, padding, dilation, 2),
        [torch.randn(2, 2, *size), layer.weight],
        "cpu",
        torch.float32,
    )


def test_rep_conv_scales_tap_gradients_and_preserves_weight():
    layer = RepConv3d(2, 2, 5, padding=2, groups=2)
    x = torch.randn(1, 2, 6, 6, 6)
    before = layer.weight.detach().clone()
    kernel = layer.kernel().detach().requires_grad_()
    for _ in range(5):
        y = layer(x)
    assert torch.equal(layer.weight, before)
    y.square().sum().backward()
    F.conv3d(x, kernel, layer.bias, padding=2, groups=2).square().sum().backward()
    ratio = layer.weight.grad / kernel.grad
    assert [ratio[0, 0, *tap].item() for tap in [(2, 2, 2), (2, 2, 3), (0, 0, 1)]] == pytest.approx(
        [1, 1 / 2, 1 / 4], rel=1e-3
    )


@pytest.mark.parametrize("max_samples", [0, 2**25])
def test_deformable_conv_starts_as_plain_conv_and_samples_at_offsets(max_samples, monkeypatch):
    monkeypatch.setattr("wmcg_nnunet.layers.deformable.MAX_SAVED_SAMPLES", max_samples)
    layer = DeformableConv3d(2).double()
    x = torch.randn(2, 2, 3, 4, 5, dtype=torch.float64)
    assert_close(layer(x), layer.conv(x), 1e-10)
    torch.nn.init.normal_(layer.offsets.weight, std=0.2)
    displacements = layer.offsets(x).detach().numpy()
    expected = np.zeros(x.shape) + layer.conv.bias.detach().numpy()[:, None, None, None]
    for sample, channel, (index, tap) in product(range(2), range(2), enumerate(np.ndindex(3, 3, 3))):
        points = (
            np.indices(x.shape[2:])
            + np.reshape(tap, (3, 1, 1, 1))
            - 1
            + displacements[sample, 3 * index : 3 * index + 3]
        )
        values = map_coordinates(x[sample, channel].numpy(), points, order=1, mode="grid-constant")
        expected[sample] += np.multiply.outer(layer.conv.weight[:, channel, *tap].detach().numpy(), values)
    assert_close(layer(x), torch.tensor(expected), 1e-10)
    assert torch.autograd.gradcheck(layer, x[:1, :, :2, :2, :3].requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [([2, 1, 1], [1, 2, 0, 1], 1), ([4], [4], 4), ([4], [6], 2)])
@pytest.mark.parametrize("size", [3, 5, 7])
def test_se3_is_equivariant_under_cube_rotations(inputs, outputs, groups, size):
    layer = SE3Conv3d(inputs, outputs, size, padding=size // 2, groups=groups, dtype=torch.float64)

    def rotate(volume, fields, rotation):
        action = block_diag(
            *(compute_wigner_matrix(order, rotation) for order, n in enumerate(fields) for _ in range(n))
        )
        return torch.einsum("ij,bj...->bi...", torch.tensor(action), transform_volume(volume, rotation))

    x = torch.randn(1, layer.in_channels, 5, 5, 5, dtype=torch.float64)
    y = layer(x)
    assert y.std() > 0.1
    for rotation in CUBE_ROTATIONS:
        assert_close(layer(rotate(x, inputs, rotation)), rotate(y, outputs, rotation), 1e-9)


def compute_e3nn_change_of_basis(degree):
    """Return the orthogonal matrix that maps `compute_real_harmonics` to e3nn's harmonics."""
    points = np.random.default_rng(1).normal(size=(50, 3))
    e3nn_harmonics = o3.spherical_harmonics(degree, torch.tensor(points), normalize=True).numpy().T
    matrix = e3nn_harmonics @ np.linalg.pinv(compute_real_harmonics(degree, points))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(len(matrix)), atol=1e-6)
    return matrix


@pytest.mark.parametrize("degrees", [(0, 0, 0), (1, 0, 1), (1, 1, 1), (2, 1, 2), (2, 2, 4), (3, 2, 2)])
def test_couplings_match_e3nn(degrees):
    coupling = np.einsum("ai,bj,ck,ijk->abc", *map(compute_e3nn_change_of_basis, degrees), compute_coupling(*degrees))
    assert abs((coupling * o3.wigner_3j(*degrees, dtype=torch.float64).numpy()).sum()) == pytest.approx(1, abs=1e-6)


def test_se3_weight_counts_and_scale():
    assert [len(compute_steerable_kernels(0, 0, size)) for size in (5, 7)] == [3, 4]
    assert [sum(len(compute_steerable_kernels(order, 0, size)) for order in range(4)) for size in (5, 7)] == [9, 13]
    assert SE3Conv3d(64, 64, 5).kernel().square().sum((1, 2, 3, 4)).mean().item() == pytest.approx(1, rel=0.1)
