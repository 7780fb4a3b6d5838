"""Describes the hardware."""

import torch

from wmcg_nnunet.ops.gpu import get_first_gpu


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    return f"{name} CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def describe_cuda() -> dict[str, str]:
    gpu = get_first_gpu()
    return {"torch's CUDA build": torch.version.cuda or "none", "NVIDIA driver": gpu.driver if gpu else "none"}
