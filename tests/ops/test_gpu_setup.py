"""Machines that cannot run the kernels, and corrupt caches."""

import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from wmcg_nnunet import release_memory
from wmcg_nnunet.diagnostics.doctor import run_doctor
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.ops import gpu, host_memory, triton_startup


@pytest.fixture
def install_fake_gpu(tmp_path, monkeypatch):
    """Return a function that puts a fake nvidia-smi on PATH. PyTorch is patched to look like a CUDA 13 build."""

    def install(name, driver, capability):
        script = tmp_path / "nvidia-smi"
        script.write_text(
            f'#!/bin/sh\ncase "$1" in *compute_cap) echo {capability};; *) echo "{name}, {driver}";; esac'
        )
        script.chmod(0o755)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: int(driver.partition(".")[0]) >= 580)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: tuple(map(int, capability.split("."))))

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_120"])
    gpu.get_first_gpu.cache_clear()
    yield install
    gpu.get_first_gpu.cache_clear()


@pytest.mark.parametrize(
    ("gpu_fields", "expected_fix"),
    [
        (("A100", "535.104.05", "8.0"), "whl/cu126"),
        (("V100", "580.65.06", "7.0"), "no code for compute capability 7.0.*whl/cu126"),
        (("A100", "470.57.02", "8.0"), "driver to 525"),
        (("B200", "570.86.10", "10.0"), "driver to 580"),
    ],
)
def test_unusable_gpu_raises_with_a_fix(install_fake_gpu, capsys, gpu_fields, expected_fix):
    install_fake_gpu(*gpu_fields)
    for attempt in (gpu.choose_device, lambda: gpu.choose_device("cuda"), run_doctor):
        with pytest.raises(InputError, match=expected_fix):
            attempt()
    output = capsys.readouterr().out
    assert "13.0" in output
    assert gpu_fields[1] in output
    assert gpu.choose_device("cpu").type == "cpu"


def test_auto_selects_usable_gpu_and_ignores_hidden_gpu(install_fake_gpu, monkeypatch):
    install_fake_gpu("A100", "580.65.06", "8.0")
    assert gpu.choose_device().type == "cuda"
    install_fake_gpu("A100", "535.104.05", "8.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu.choose_device().type == "cpu"


@pytest.mark.parametrize(("variable", "expected_fix"), [("CC", "C compiler"), ("TRITON_CACHE_DIR", "not writable")])
def test_invalid_triton_environment_raises_with_a_fix(tmp_path, monkeypatch, variable, expected_fix):
    def fail_to_launch(device):
        raise RuntimeError("Failed to build")

    (tmp_path / "file").touch()
    monkeypatch.setenv(variable, str(tmp_path / "file/below"))
    monkeypatch.setattr(triton_startup, "_launch_test_kernel", fail_to_launch)
    with pytest.raises(InputError, match=f"{expected_fix}.*WMCG_KERNELS=stock"):
        triton_startup.require_triton.__wrapped__(torch.device("cuda"))


def test_corrupt_or_unwritable_numba_cache_causes_recompilation(tmp_path):
    (tmp_path / "sums.py").write_text(
        "import pathlib\n"
        "from wmcg_nnunet.ops.numba_support.threads import jit_kernel\n"
        "def add(a): return a + 1\n"
        "def count_cache_hits():\n"
        "    compiled = jit_kernel()(add)\n"
        "    assert compiled(1) == 2\n"
        "    return sum(compiled.stats.cache_hits.values())\n"
        "assert (count_cache_hits(), count_cache_hits()) == (0, 1)\n"
        "for suffix in ('nbi', 'nbc'):\n"
        "    next(pathlib.Path('cache').rglob('*.' + suffix)).write_bytes(b'')\n"
        "    assert (count_cache_hits(), count_cache_hits()) == (0, 1)\n"
        "index = next(pathlib.Path('cache').rglob('*.nbi'))\n"
        "index.unlink(), index.mkdir()\n"
        "assert count_cache_hits() == 0\n"
    )
    subprocess.run([sys.executable, "sums.py"], cwd=tmp_path, env=os.environ | {"NUMBA_CACHE_DIR": "cache"}, check=True)


def test_idle_memory_can_be_released():
    block = weakref.ref(host_memory.allocate_buffer(12345).base)
    assert isinstance(block(), np.ndarray)
    release_memory()
    assert block() is None
