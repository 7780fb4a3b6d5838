"""A check that Triton can start on this machine, and the fix to suggest if it cannot."""

import os
import shutil
import sysconfig
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

import torch

from wmcg_nnunet.errors import InputError

# The kernels rely on fused multiply-adds. Without this setting, Triton 3.9 warns and 3.10 will disable them.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


def _launch_test_kernel(device: torch.device) -> None:
    """Build Triton's C modules, compile a small kernel into its cache, and launch it."""
    volume = torch.ones(1, 1, 4, 4, 4, device=device, dtype=torch.float16)
    with torch.cuda.device_of(volume):
        import_module("wmcg_nnunet.ops.moments.triton").moments(volume, None, volume.numel())


def _suggest_fix() -> str:
    if find_spec("triton") is None:
        return "Install Triton. On Linux, PyTorch's CUDA builds include it."
    directory = Path(import_module("triton").knobs.cache.dir)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except OSError:
        return f"Its cache {directory} is not writable: set TRITON_CACHE_DIR to a writable directory."
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "It needs a C compiler: install gcc or load its module, or set CC to a compiler."
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "It needs Python.h: install this Python's headers (python3-dev or python3-devel), or use conda's Python."
    return "Check that the driver's libcuda.so is visible, and that the disk with Triton's cache has free space."


@cache
def require_triton(device: torch.device) -> None:
    """Raise `InputError` with a suggested fix unless Triton can launch a kernel on `device`."""
    try:
        _launch_test_kernel(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"Triton, which compiles the GPU kernels, cannot start ({type(error).__name__}: {error}). {_suggest_fix()} "
            "Or set WMCG_KERNELS=stock to use native PyTorch, which is many times slower."
        ) from error
