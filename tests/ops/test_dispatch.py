import logging
import shutil
import sysconfig

import pytest
import torch
import torch.nn.functional as F
from numerics import KERNEL_DEVICE, assert_close

from wmcg_nnunet import create_mednext
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.ops import dispatch, triton_startup, validation
from wmcg_nnunet.ops.block import reference as block_reference
from wmcg_nnunet.ops.comparison import TOLERANCE, compute_max_error
from wmcg_nnunet.ops.depthwise import depthwise_conv3d
from wmcg_nnunet.ops.depthwise import reference as depthwise_reference
from wmcg_nnunet.ops.depthwise import triton as depthwise_triton
from wmcg_nnunet.ops.overlap import compute_overlap_sums
from wmcg_nnunet.ops.overlap import reference as overlap_reference


@pytest.fixture
def fake_triton_backend(monkeypatch, caplog):
    """Select the Triton backend, and return the mutable fake timings: the reference's, then the kernel's."""
    timings = [2, 1]

    def measure_fake_milliseconds(function):
        timings.append(timings.pop(0))
        return timings[-1]

    monkeypatch.setattr(dispatch, "_select_fastest_backend", lambda *_: ("triton", ""))
    monkeypatch.setattr(validation, "measure_gpu_milliseconds", measure_fake_milliseconds)
    monkeypatch.setattr(dispatch, "_validation_results", {})
    dispatch.report_fallback.cache_clear()
    caplog.set_level(logging.INFO, dispatch.logger.name)
    return timings


def create_small_operands():
    x = torch.randn(1, 1, 2, 2, 4, device=KERNEL_DEVICE).half()
    return x, torch.randn(1, 1, 3, 3, 3, device=KERNEL_DEVICE)


@pytest.mark.parametrize(
    ("fault", "message"), [(None, ""), ("slow", "faster at this shape"), ("wrong", "differs"), ("broken", "too little")]
)
def test_kernel_is_used_only_if_it_launches_and_is_correct_and_faster(
    fault, message, fake_triton_backend, monkeypatch, caplog
):
    real_conv = depthwise_triton.conv
    calls = []

    def kernel(*arguments):
        calls.append(1)
        if fault == "broken":
            raise RuntimeError("too little shared memory")
        return real_conv(*arguments) * (1.01 if fault == "wrong" else 1)

    monkeypatch.setattr(depthwise_triton, "conv", kernel)
    if fault == "slow":
        fake_triton_backend.reverse()
    x, weight = create_small_operands()
    initial_calls = dispatch.call_counts.copy()
    for _ in range(3):
        assert_close(depthwise_conv3d(x, weight), F.conv3d(x.float(), weight, padding=1), 3e-3)
    assert len(calls) == (1 if fault else 4)
    assert dispatch.call_counts - initial_calls == {"reference" if fault else "triton": 3}
    assert len(caplog.messages) == bool(fault)
    assert message in caplog.text
    assert ("WARNING" in caplog.text) == (fault in ("wrong", "broken"))


@pytest.mark.parametrize("value", [0, torch.inf])
@pytest.mark.parametrize("factor", [0, 1])
def test_validation_does_not_depend_on_operand_values(fake_triton_backend, monkeypatch, value, factor):
    real_conv = depthwise_triton.conv
    x, weight = create_small_operands()
    monkeypatch.setattr(depthwise_triton, "conv", lambda *arguments: factor * real_conv(*arguments))
    depthwise_conv3d(x.fill_(value), weight)
    assert list(dispatch._validation_results.values()) == [bool(factor)]


def test_every_kernel_of_a_network_passes_validation(fake_triton_backend, caplog):
    network = create_mednext(base_channels=2, blocks=1, kernel_size=3).to(KERNEL_DEVICE)
    x = torch.randn(1, 2, 4, 4, 8, device=KERNEL_DEVICE, requires_grad=True)
    with torch.autocast(KERNEL_DEVICE, torch.float16):
        y = network.decoder.ups[0](network.downs[0](network.stages[0][0](x)), x)
    compute_overlap_sums(y, torch.randint(2, y[:, :1].shape, device=KERNEL_DEVICE)).sum().backward()
    assert len(dispatch._validation_results) >= 16
    assert all(dispatch._validation_results.values())
    assert not caplog.messages


def create_reference_call(name):
    """Return a reference function and large bf16 operands for it."""
    x = torch.randn(2, 14, 16, 48, 48).bfloat16()
    if name == "loss":
        return overlap_reference.forward, (x, torch.randint(14, x[:, :1].shape), False, -1)
    if name == "conv":
        return depthwise_reference.conv, (x, torch.randn(14, 1, 3, 3, 3), 1, 1, x.shape[2:])
    weights = [torch.randn(shape) for shape in [(14,), (14,), (28, 14), (28,), (14, 28)]]
    return block_reference.backward, (x, torch.ones(2, 2, 14).double(), 1e-5, *weights, x, None, x.shape[2:].numel())


FAULTS = {
    "no Dice numerator": ("loss", lambda sums: sums[0].zero_()),
    "one class's numerator is doubled": ("loss", lambda sums: sums[0, :, 5].mul_(2)),
    "64 zeros in each channel": ("conv", lambda y: y[1, :, -1, -2:, :32].zero_()),
    "8 zeros in total": ("conv", lambda y: y[1, 3, -1, -1, :8].zero_()),
    "one channel is 3% too large": ("conv", lambda y: y[:, 7].mul_(1.03)),
    "one NaN": ("conv", lambda y: y[0, 0, 0, 0, :1].fill_(torch.nan)),
    "one unit's bias has no gradient": ("block", lambda grads: grads[4][3:5].zero_()),
    "the input's gradient is biased": ("block", lambda grads: grads[0].add_(0.03 * grads[0].std())),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_validation_rejects_small_faults_and_accepts_rounding_error(fault, fake_triton_backend):
    name, inject_fault = FAULTS[fault]
    reference, arguments = create_reference_call(name)

    def run_correct_kernel(*operands):
        """Compute in float32, so that the rounding differs from that of the bf16 reference."""
        return reference(*(a.float() if getattr(a, "dtype", None) == torch.bfloat16 else a for a in operands))

    def run_faulty_kernel(*operands):
        result = run_correct_kernel(*operands)
        inject_fault(result)
        return result

    assert validation.validate_kernel(run_correct_kernel, reference, arguments) is None
    assert "differs" in validation.validate_kernel(run_faulty_kernel, reference, arguments).reason


def test_rounding_alone_is_far_within_the_tolerance():
    x = torch.randn(2, 8, 16, 32, 32)
    assert compute_max_error(x.bfloat16(), x) == pytest.approx(0.0017, rel=0.1)
    assert TOLERANCE[torch.bfloat16] > 0.0017 * 8


def test_large_kernels_fall_back_with_one_warning(fake_triton_backend, caplog):
    for size in (4, 5):
        depthwise_conv3d(torch.randn(1, 2, size, 4, 4), torch.randn(2, 1, 9, 9, 9))
    assert len(caplog.messages) == 1
    assert "sizes up to 7" in caplog.text


def test_kernels_variable_selects_reference_backend_without_warning(workspace):
    logs = [workspace.train("tiny", fold, environment={"WMCG_KERNELS": k}) for fold, k in enumerate(["", "Stock"])]
    assert "Backend: cpu" in logs[0]
    assert "In a step, 95 of 95 calls use our kernels" in logs[0]
    assert "Backend: reference" in logs[1]
    assert "In a step, 0 of 95 calls use our kernels" in logs[1]
    assert not any(word in log for log in logs for word in ("wmcg:", "Warning"))
    assert "Set it to 'stock'" in workspace.train("tiny", 2, environment={"WMCG_KERNELS": "off"}, status=1)


@pytest.mark.parametrize(
    ("missing", "expected_fix"),
    [("compiler", "install gcc"), ("headers", "python3-dev"), ("cache", "TRITON_CACHE_DIR")],
)
def test_triton_startup_failure_raises_with_a_fix(missing, expected_fix, monkeypatch, tmp_path):
    def fail_to_launch(device):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(triton_startup, "_launch_test_kernel", fail_to_launch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(shutil, "which", lambda name: None if missing == "compiler" else name)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / ("file" if missing == "cache" else "directory") / "cache"))
    device = torch.device("cuda", 99)
    with pytest.raises(InputError, match=f"launch failed.*{expected_fix}.*WMCG_KERNELS=stock"):
        dispatch.select_backend(device, torch.bfloat16)
    monkeypatch.setenv("WMCG_KERNELS", "stock")
    assert dispatch.select_backend(device, torch.bfloat16)[0] == "reference"
