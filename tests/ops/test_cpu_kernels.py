import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from numerics import assert_close, assert_same_function, use_threads

from wmcg_nnunet.ops import depthwise
from wmcg_nnunet.ops.block import cpu as block_cpu
from wmcg_nnunet.ops.block import cpu_gelu, norm_mlp
from wmcg_nnunet.ops.block import reference as block_reference
from wmcg_nnunet.ops.depthwise import reference as depthwise_reference
from wmcg_nnunet.ops.moments.cpu import moments as cpu_moments
from wmcg_nnunet.ops.numba_support import vectors
from wmcg_nnunet.ops.pointwise import pointwise_conv3d
from wmcg_nnunet.ops.stitching import cpu as stitching_cpu
from wmcg_nnunet.ops.stitching import reference as stitching_reference


@pytest.mark.parametrize("count", [1, 2])
def test_gelu_and_its_slope_match_float64(count):
    x = torch.cat([torch.linspace(-9, 9, 100_001), torch.tensor([-1e30, -1e4, 1e4, 1e30, 1e-30])])
    float64_x = x.double().requires_grad_()
    expected = F.gelu(float64_x)
    expected.sum().backward()
    slope = torch.ones_like(x)
    with use_threads(count):
        cpu_gelu.activate(x, slope)
    assert ((x - expected).abs() <= 3e-7 * float64_x.abs()).all()
    assert (slope - float64_x.grad).abs().max() < 4e-7


def test_gelu_propagates_nan():
    x = torch.tensor([torch.nan, -torch.inf, torch.inf] * 11)
    grad = torch.ones(33)
    cpu_gelu.activate(x, grad)
    assert not x.isfinite().any()
    assert grad[::3].isnan().all()


def test_statistics_on_several_threads():
    y = torch.randn(2, 11, 3, 5, 7) + 100
    mask = torch.rand(105).round()
    with use_threads(2):
        sums = cpu_moments(y, mask, 1)
    valid_voxels = y.flatten(2)[..., mask > 0].double()
    torch.testing.assert_close(sums, torch.stack([valid_voxels.sum(2), valid_voxels.square().sum(2)]))


@pytest.mark.parametrize("bias", [[], [torch.randn(4)]])
def test_pointwise_matches_a_convolution(bias):
    def reference(x, matrix, *bias):
        return F.conv3d(x, matrix[..., None, None, None], *bias)

    inputs = [torch.randn(2, 3, 4, 1, 5), torch.randn(4, 3), *bias]
    assert_same_function(pointwise_conv3d, reference, inputs, "cpu", torch.float32)


def test_mismatched_operand_sizes_raise():
    x = torch.zeros(1, 8, 4, 4, 4)
    square = torch.zeros(8, 8)
    bias = torch.zeros(8)
    for call in (
        lambda: depthwise.depthwise_conv3d(x, torch.zeros(4, 1, 3, 3, 3)),
        lambda: depthwise.weight_grad(x, x[:, :4], 1, 1, 3),
        lambda: norm_mlp(x, cpu_moments(x, None, 64), 1e-5, bias, bias, square, bias, square, bias, x[..., :2], None),
    ):
        with pytest.raises(RuntimeError, match="Expected operands"):
            call()


def test_kernels_preserve_thread_count_and_work_in_forked_data_workers():
    program = """
import torch
from wmcg_nnunet import WMCGConv3d
torch.set_num_threads(2)
layer, x = WMCGConv3d(8, 8, 5, padding=2, groups=8).requires_grad_(False), torch.randn(1, 8, 9, 9, 9)
expected = layer(x)
assert torch.get_num_threads() == 2
workers = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
loader = torch.utils.data.DataLoader([x], collate_fn=lambda xs: layer(xs[0]), **workers)
torch.testing.assert_close(next(iter(loader)), expected)
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"NUMBA_NUM_THREADS": "3"})


@pytest.fixture(params=[8, 16])
def lane_count(request, monkeypatch):
    """Select a vector width. LLVM splits vectors that are wider than the CPU's."""
    monkeypatch.setattr(vectors, "MAX_LANE_COUNT", request.param)
    assert len(vectors.select_lanes(64)) == request.param
    assert len(vectors.select_lanes(24)) == 8


@pytest.mark.parametrize("geometry", [(1, 2, False), (2, 2, False), (2, 1, True), (2, 2, True)])
@pytest.mark.parametrize("shape", [(2, 80, 5, 10, 51), (1, 16, 2, 1, 3)])
def test_k5_convolution_and_moments_match_float64(lane_count, shape, geometry):
    stride, padding, transposed = geometry
    x = torch.randn(shape) + 1
    weight = torch.randn(shape[1], 1, 5, 5, 5) / 5
    size = [2 * length if transposed else (length - 1) // stride + 1 for length in shape[2:]]
    with use_threads(1):
        actual = depthwise.conv_with_moments(x, weight, stride, padding, size, transposed)
    expected = depthwise_reference.conv_with_moments(x.double(), weight.double(), stride, padding, size, transposed)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).abs().max() < 5e-6 * expected_tensor.abs().max()


def test_k5_variance_is_accurate_with_a_large_mean():
    x = 1000 + 0.1 * torch.randn(2, 8, 9, 20, 20)
    identity = F.pad(torch.ones(8, 1, 1, 1, 1), (2,) * 6)
    with use_threads(2):
        y, (mean, square) = depthwise.conv_with_moments(x, identity, 1, 2, [9, 20, 20], False)
    torch.testing.assert_close(square - mean**2, y.double().var((2, 3, 4), correction=0), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("channels", "hidden", "out_channels"), [(64, 128, 32), (21, 96, 64)])
def test_block_matches_float64_at_each_vector_width(lane_count, channels, hidden, out_channels):
    y = torch.randn(2, channels, 4, 6, 10)
    shapes = [(channels,), (channels,), (hidden, channels), (hidden,), (out_channels, hidden), (out_channels,)]
    tensors = [*(torch.randn(shape) / 4 for shape in shapes), torch.randn(2, out_channels, 4, 6, 10)]
    mask = torch.rand(240).round()
    statistics = cpu_moments(y, mask, int(mask.sum()))
    with use_threads(1):
        actual = block_cpu.forward(y, statistics, 1e-5, *tensors, mask)
    expected = block_reference.forward(y.double(), statistics, 1e-5, *(tensor.double() for tensor in tensors), mask)
    assert_close(actual, expected, 1e-6)


def test_fused_gelu_matches_float64_and_propagates_nan():
    x = torch.cat([torch.linspace(-9, 9, 100_001), torch.tensor([-1e30, -1e4, 1e4, 1e30, 1e-30])])
    y = torch.cat([x, torch.tensor([torch.nan, -torch.inf, torch.inf])]).view(1, 1, 1, 1, -1)
    one = torch.ones(1)
    zero = torch.zeros(1)
    unit_moments = torch.stack([zero, one]).double().view(2, 1, 1)
    out = norm_mlp(y, unit_moments, 0.0, one, zero, one[None], zero, one[None], zero, torch.zeros_like(y), None)
    finite, non_finite = out.flatten().split([len(x), 3])
    assert ((finite - F.gelu(x.double())).abs() <= 3e-7 * x.double().abs()).all()
    assert not non_finite.isfinite().any()


@pytest.mark.parametrize("class_count", [1, 8, 14, 19])
def test_add_window_matches_native_pytorch(class_count):
    sums = torch.randn(2, 6, 9, class_count).permute(3, 0, 1, 2)
    expected = sums.clone()
    window = torch.randn(class_count, 2, 3, 5), torch.rand(2, 3, 5), 1, 4
    stitching_cpu.add_window(sums, *window)
    stitching_reference.add_window(expected, *window)
    torch.testing.assert_close(sums, expected)
