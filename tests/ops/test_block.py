import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from numerics import BACKENDS, assert_close, assert_same_function, get_backend_device, use_checked_backend, use_threads

from wmcg_nnunet.ops.block import norm_mlp
from wmcg_nnunet.ops.block.spatial import apply_spatial_conv
from wmcg_nnunet.ops.moments import moments


def create_operands(batch, channels, hidden, out_channels, size, up):
    shapes = [(hidden, channels), (hidden,), (out_channels, hidden), (out_channels,)]
    weights = [
        1 + torch.randn(channels) / 3,
        torch.randn(channels) / 3,
        *(torch.randn(s) / s[-1] ** 0.5 for s in shapes),
    ]
    coarse = [torch.randn(batch, out_channels, *(n // 2 for n in size))] if up else []
    return [torch.randn(batch, channels, *size) * 2 + 1, *weights, torch.randn(batch, out_channels, *size), *coarse]


def run_fused(y, gamma, beta, w1, b1, w2, b2, residual, coarse=None):
    statistics = moments(y.detach(), coarse is not None)
    coarse = None if coarse is None else coarse.to(y.dtype)
    return norm_mlp(y, statistics, 1e-5, gamma, beta, w1, b1, w2, b2, residual.to(y.dtype), coarse)


def run_reference(y, gamma, beta, w1, b1, w2, b2, residual, coarse=None):
    z = F.instance_norm(y if coarse is None else y[:, :, 1:, 1:, 1:], weight=gamma, bias=beta)
    out = F.conv3d(F.gelu(F.conv3d(z, w1[..., None, None, None], b1)), w2[..., None, None, None], b2)
    if coarse is not None:
        upsampled = F.conv_transpose3d(coarse, coarse.new_ones(len(w2), 1, 1, 1, 1), stride=2, groups=len(w2))
        out = F.pad(out + upsampled, (1, 0) * 3)
    return out + residual


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize(
    "case",
    [
        (2, 32, 96, 32, (3, 7, 9), False),
        (1, 5, 15, 10, (1, 1, 7), False),
        (2, 64, 128, 32, (4, 6, 6), True),
        (1, 128, 72, 128, (2, 3, 4), False),
        (1, 256, 64, 512, (2, 2, 3), False),
        (2, 136, 150, 70, (4, 6, 6), True),
        (3, 10, 40, 130, (3, 5, 11), False),
    ],
)
def test_matches_float64(case, backend, dtype):
    assert_same_function(run_fused, run_reference, create_operands(*case), backend, dtype)


@given(st.integers(1, 3), *[st.integers(1, 40)] * 3, st.tuples(*[st.integers(2, 6)] * 3), st.booleans())
@pytest.mark.parametrize("kernel_weights", [0, 2**17])
def test_any_width_over_many_chunks(kernel_weights, batch, channels, hidden, out_channels, half_size, up):
    inputs = create_operands(batch, channels, hidden, out_channels, [2 * n for n in half_size], up)
    with pytest.MonkeyPatch.context() as patch, use_threads(2):
        patch.setattr("wmcg_nnunet.ops.block.cpu.MAX_KERNEL_WEIGHTS", kernel_weights)
        patch.setattr("wmcg_nnunet.ops.chunks.CPU_VALUES", 1)
        patch.setattr("wmcg_nnunet.ops.chunks.MIN_VOXELS", 50)
        assert_same_function(run_fused, run_reference, inputs, "cpu", torch.float32, 1e-4)


def test_kernels_sum_over_several_tiles(monkeypatch):
    monkeypatch.setattr("wmcg_nnunet.ops.block.triton_narrow.WEIGHT_GRAD_WARPS", 6)
    assert_same_function(
        run_fused, run_reference, create_operands(1, 2, 4, 2, (18, 16, 16), True), "triton", torch.float16
    )


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_statistics_are_accurate_with_a_large_mean(backend):
    y = 1000 + 0.1 * torch.randn(1, 2, 20, 20, 20, device=get_backend_device(backend))
    with use_checked_backend(backend):
        mean, square = moments(y, False)
    rstd = (square - mean**2 + 1e-5).rsqrt()
    variance, exact_mean = torch.var_mean(y.double(), (2, 3, 4), correction=0)
    assert_close(mean, exact_mean, 1e-6)
    assert_close(rstd, (variance + 1e-5).rsqrt(), 1e-3)


@pytest.mark.parametrize("up", [False, True])
def test_opcheck(up):
    inputs = [x.requires_grad_() for x in create_operands(2, 3, 6, 4, (2, 4, 4), up)]
    arguments = inputs[0], moments(inputs[0].detach(), up), 1e-5, *inputs[1:], *([] if up else [None])
    assert set(torch.library.opcheck(norm_mlp, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("channels", [8, 130])
def test_kernels_lose_no_precision_to_a_large_mean(channels):
    """The kernels fold the norm into rounded weights."""
    y, *rest = create_operands(2, channels, 16, 8, (4, 6, 6), False)
    assert_same_function(run_fused, run_reference, [y + 100, *rest], "triton", torch.float16)


def test_triton_gelu_matches_exact_gelu():
    y = torch.cat([torch.linspace(-9, 9, 1021), torch.tensor([-6e4, -100, 100])]).view(1, 1, 8, 8, 16)
    y = y.to(get_backend_device("triton"), torch.float16).requires_grad_()
    one = torch.ones(1, device=y.device)
    zero = torch.zeros(1, device=y.device)
    unit_moments = torch.stack([zero, one]).double().view(2, 1, 1)
    with use_checked_backend("triton"):
        out = norm_mlp(y, unit_moments, 0.0, one, zero, one[None], zero, one[None], zero, torch.zeros_like(y), None)
    expected = F.gelu(y.detach().double())
    assert ((out - expected).abs() <= 5e-5 + 1e-3 * expected.abs() + 2.5e-4 * y.abs().clamp(max=9) * y.is_cuda).all()


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize("form", ["same", "down", "up"])
def test_spatial_conv_matches_float64(form, backend, dtype):
    """Covers the statistics, and the residual's gradient, which the convolution's backward pass adds."""
    outputs = []

    def run_spatial_conv(x, kernel):
        y, statistics, shortcut = apply_spatial_conv(x, kernel, None, form)
        outputs.extend([y.detach(), statistics])
        return torch.cat([y.flatten(), shortcut.flatten()])

    def run_native_conv(x, kernel):
        if form == "up":
            y = F.conv_transpose3d(x, kernel, None, 2, 1, groups=2)[..., :-1, :-1, :-1]
            return torch.cat([y.flatten(), x.flatten()])
        step = 2 if form == "down" else 1
        return torch.cat(
            [F.conv3d(x, kernel, None, step, 2, groups=2).flatten(), x[..., ::step, ::step, ::step].flatten()]
        )

    assert_same_function(
        run_spatial_conv,
        run_native_conv,
        [torch.randn(2, 2, 3, 9, 27) + 1, torch.randn(2, 1, 5, 5, 5) / 5],
        backend,
        dtype,
    )
    valid_voxels = (outputs[0][..., 1:, 1:, 1:] if form == "up" else outputs[0]).double().flatten(2)
    assert_close(outputs[1], torch.stack([valid_voxels.mean(2), valid_voxels.square().mean(2)]), 1e-6)
