import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import BACKENDS, KERNEL_DEVICE, assert_close, assert_same_function, use_checked_backend, use_threads

from wmcg_nnunet.ops import depthwise

FORMS = ["same", "down", "up", "up_even", "up_aligned", "transposed_same"]


def get_implementations(form, k, channels):
    """Return the custom op and its native PyTorch equivalent."""

    def run_native_transposed(x, w, stride, output_padding=0, padding=k // 2):
        return F.conv_transpose3d(x, w, None, stride, padding, output_padding, channels)

    return {
        "same": (depthwise.depthwise_conv3d, lambda x, w: F.conv3d(x, w, None, 1, k // 2, 1, channels)),
        "down": (
            lambda x, w: depthwise.depthwise_conv3d(x, w, 2),
            lambda x, w: F.conv3d(x, w, None, 2, k // 2, 1, channels),
        ),
        "up": (lambda x, w: depthwise.depthwise_conv_transpose3d(x, w, 2), lambda x, w: run_native_transposed(x, w, 2)),
        "up_even": (
            lambda x, w: depthwise.depthwise_conv_transpose3d(x, w, 2, 1),
            lambda x, w: run_native_transposed(x, w, 2, 1),
        ),
        "up_aligned": (
            lambda x, w: depthwise.conv_transpose(x, w, 2, k // 2 - 1, [2 * n for n in x.shape[2:]]),
            lambda x, w: run_native_transposed(x, w, 2, padding=k // 2 - 1)[..., :-1, :-1, :-1],
        ),
        "transposed_same": (depthwise.depthwise_conv_transpose3d, lambda x, w: run_native_transposed(x, w, 1)),
    }[form]


def assert_matches_float64(form, k, x, backend, dtype):
    weight = torch.randn(x.shape[1], 1, k, k, k) / k
    assert_same_function(*get_implementations(form, k, x.shape[1]), [x, weight], backend, dtype)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize("k", [3, 5, 7])
@pytest.mark.parametrize("form", ["same", "down", "up", "up_aligned"])
def test_every_pass_matches_float64(form, k, backend, dtype):
    assert_matches_float64(form, k, torch.randn(1, 2, 3, 5, 11), backend, dtype)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize("form", ["same", "down", "up_even"])
@pytest.mark.parametrize("shape", [(2, 2, 1, 1, 1), (1, 1, 2, 13, 24), (1, 1, 9, 2, 4)])
def test_tiny_aligned_and_many_tile_shapes(shape, form, backend, dtype):
    assert_matches_float64(form, 5 if shape[0] == 1 else 3, torch.randn(shape), backend, dtype)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
def test_non_contiguous_input(backend, dtype):
    assert_matches_float64(
        "down", 3, torch.randn(1, 9, 2, 5, 6).to(dtype).permute(0, 2, 4, 3, 1)[:, :, ::2], backend, dtype
    )


@settings(max_examples=150)
@given(
    st.sampled_from(FORMS),
    st.sampled_from([3, 5, 7, 9]),
    st.tuples(st.integers(1, 3), st.integers(1, 20), *[st.integers(1, 9)] * 3),
    st.sampled_from(["cpu", "reference"]),
)
def test_any_shape(form, k, shape, backend):
    assert_matches_float64(form, k, torch.randn(shape), backend, torch.float32)


@settings(max_examples=30)
@given(st.sampled_from(FORMS), st.sampled_from([3, 5]), st.tuples(*[st.integers(7, 20)] * 2, st.integers(20, 60)))
def test_several_tiles_on_several_threads(form, k, size):
    with use_threads(2):
        assert_matches_float64(form, k, torch.randn(1, 9, *size), "cpu", torch.float32)


def test_weight_gradient_kernel_sums_over_several_partitions(monkeypatch):
    monkeypatch.setattr("wmcg_nnunet.ops.depthwise.triton.WEIGHT_GRAD_PROGRAMS", 2)
    assert_matches_float64("same", 3, torch.randn(1, 1, 2, 25, 27), "triton", torch.float16)


@pytest.mark.parametrize("form", ["same", "down", "up"])
def test_more_planes_than_a_grid_axis_holds(form):
    x = torch.randn(2, 32_800, 1, 2, 2)
    assert_matches_float64(form, 3, x, "cpu", torch.float32)
    if KERNEL_DEVICE == "cuda":
        assert_matches_float64(form, 3, x, "triton", torch.float16)


def test_kernels_put_the_planes_on_the_unlimited_grid_axis(monkeypatch):
    """The interpreter is too slow for 65,536 planes, so this checks the launch."""
    from wmcg_nnunet.ops.depthwise import triton as depthwise_triton

    grids = []

    class Recorder:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: grids.append(grid)

    for kernel in ("conv_kernel", "weight_grad_kernel"):
        monkeypatch.setattr(depthwise_triton, kernel, Recorder())
    x = torch.zeros(2, 40_000, 1, 1, 1)
    depthwise_triton.conv(x, torch.zeros(40_000, 1, 3, 3, 3), 1, 1, (1, 1, 1))
    depthwise_triton.weight_grad(x, x, 1, 1, 3)
    assert grids == [(80_000,), (80_000,)]


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize("stride", [1, 2])
def test_opcheck(stride, backend, dtype):
    def create_tensor(*shape, dtype=dtype):
        return torch.randn(
            shape, dtype=dtype, device=KERNEL_DEVICE if backend == "triton" else "cpu", requires_grad=True
        )

    fine = create_tensor(1, 2, 2, 3, 4)
    weight = create_tensor(2, 1, 3, 3, 3, dtype=torch.float32)
    coarse = create_tensor(1, 2, *((2, 3, 4) if stride == 1 else (1, 2, 2)))
    with use_checked_backend(backend):
        for op, args in [
            (depthwise.conv, (fine, weight, stride, 1, list(coarse.shape[2:]))),
            (depthwise.conv_transpose, (coarse, weight, stride, 1, list(fine.shape[2:]))),
            (depthwise.weight_grad, (fine, coarse, stride, 1, 3)),
        ]:
            assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_second_derivatives():
    x, w = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(1, 1, 2, 3, 3), (1, 1, 3, 3, 3)])
    assert torch.autograd.gradgradcheck(lambda x, w: depthwise.depthwise_conv3d(x, w, 2), (x, w))


def test_autocast_and_empty_batches():
    x = torch.randn(1, 4, 5, 5, 5)
    w = torch.randn(4, 1, 3, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        y = depthwise.depthwise_conv3d(x, w)
    assert y.dtype == torch.bfloat16
    assert_close(y, F.conv3d(x, w, padding=1, groups=4), 1e-2)
    assert depthwise.depthwise_conv3d(x[:0], w, 2).shape == (0, 4, 3, 3, 3)
