"""Detection of a GPU that PyTorch cannot use, and the fix to suggest."""

import os
import re
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from functools import cache

import torch

from wmcg_nnunet.errors import InputError

# The minimum driver version for each major CUDA version.
MIN_DRIVER = {12: 525, 13: 580}
CUDA_12_WHEEL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
CUDA_13_WHEEL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu130"
CUDA_13_MIN_CAPABILITY = (7, 5)
CUDA_12_MAX_CAPABILITY = (9, 0)


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    capability: tuple[int, ...]  # empty if the driver is too old to report it


def _query_nvidia_smi(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode or not process.stdout.strip():
        return []
    return process.stdout.splitlines()[0].split(", ")


@cache
def get_first_gpu() -> Gpu | None:
    """Return the first GPU that `nvidia-smi` reports, whether or not PyTorch can use it."""
    if not shutil.which("nvidia-smi") or not (fields := _query_nvidia_smi("name,driver_version")):
        return None
    capability = tuple(map(int, re.findall(r"\d+", "".join(_query_nvidia_smi("compute_cap")))))
    return Gpu(fields[0], fields[-1], capability)


def _are_gpus_hidden() -> bool:
    """Return whether `CUDA_VISIBLE_DEVICES` hides all GPUs from this process."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")


def _describe_torch_problem() -> str:
    """Return why PyTorch cannot use the GPU, or "". `is_available` is true even if the build has no code for it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return str(caught[0].message) if caught else "PyTorch does not detect it"
        capability = torch.cuda.get_device_capability()
        min_architecture = min((int(re.sub(r"\D", "", arch)) for arch in torch.cuda.get_arch_list()), default=0)
    if not torch.version.hip and 10 * capability[0] + capability[1] < min_architecture:
        return f"this PyTorch has no code for compute capability {capability[0]}.{capability[1]}"
    return ""


def _suggest_fix(gpu: Gpu) -> str:
    driver = int(gpu.driver.partition(".")[0])
    if driver < MIN_DRIVER[12]:
        return f"Upgrade the driver to {MIN_DRIVER[12]} or later."
    if gpu.capability > CUDA_12_MAX_CAPABILITY and driver < MIN_DRIVER[13]:
        return f"Upgrade the driver to {MIN_DRIVER[13]} or later."
    needs_cuda_12 = driver < MIN_DRIVER[13] or () < gpu.capability < CUDA_13_MIN_CAPABILITY
    major, wheel = ("12", CUDA_12_WHEEL) if needs_cuda_12 else ("13", CUDA_13_WHEEL)
    if (torch.version.cuda or "").partition(".")[0] == major:
        return "The PyTorch build matches the driver. Check CUDA_VISIBLE_DEVICES, and a container's access to the GPU."
    return f"Install a matching PyTorch build: `{wheel}`."


def describe_gpu_problem() -> str:
    """Return why the machine's GPU cannot be used. Return "" if it is usable, or if there is none."""
    if _are_gpus_hidden() or not (error := _describe_torch_problem()) or not (gpu := get_first_gpu()):
        return ""
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    return (
        f"This machine has a GPU ({gpu.name}, driver {gpu.driver}), but torch {torch.__version__}, built for "
        f"{build}, cannot use it: {error.splitlines()[0].rstrip('.')}. {_suggest_fix(gpu)}"
    )


def require_gpu() -> None:
    """Raise `InputError` unless PyTorch can use a CUDA GPU."""
    if problem := describe_gpu_problem():
        raise InputError(problem)
    if not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA GPU. Check with `wmcg doctor`, or add `-device cpu` for a small trial.")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device for `name`. "auto" selects the GPU if there is one, and otherwise the CPU.

    Raises:
        InputError: If CUDA is requested and unavailable, or "auto" finds a GPU that PyTorch cannot use.
    """
    if name == "auto":
        if problem := describe_gpu_problem():
            raise InputError(f"{problem} To use the CPU instead, add `--device cpu`.")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if torch.device(name).type == "cuda":
        require_gpu()
    return torch.device(name)
