"""One training step, which never makes the host wait for the GPU. The trainer and the benchmark share it."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wmcg_nnunet.ops.host_memory import release_memory
from wmcg_nnunet.ops.precision import autocast
from wmcg_nnunet.trainers import cuda_graphs

MAX_GRADIENT_NORM = 12  # as in nnU-Net
# The layers that can track running statistics.
NORM_LAYERS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
)


def should_compile(network: nn.Module, device: torch.device) -> bool:
    """Follow nnU-Net's rule, except that a network with fused kernels is compiled only if nnUNet_compile is set."""
    default = "false" if getattr(network, "is_fused", False) else "true"
    return device.type == "cuda" and os.environ.get("nnUNet_compile", default).lower() in ("true", "1", "t")


def accelerate_network(
    network: Any, shape: Sequence[int], dtype: torch.dtype, compile: bool, graphs: bool
) -> tuple[Any, str]:
    """Compile `network`, or capture CUDA graphs for inputs of `shape`. Return it, and the mode's name for the log."""
    device = next(network.parameters()).device
    if compile:
        return torch.compile(network), "torch.compile"
    if device.type == "cuda" and graphs and getattr(network, "is_fused", False):
        captured = cuda_graphs.capture_graphs(
            network, torch.randn(*shape, device=device), lambda: autocast(device, dtype)
        )
        return network, "CUDA graphs" if captured else "eager, since CUDA graphs failed"
    return network, "eager"


def release_acceleration(network: nn.Module, was_compiled: bool) -> None:
    """Free the compiled code, CUDA graphs and host buffers of an input shape that `network` no longer gets."""
    cuda_graphs.release_graphs(network)
    if was_compiled:
        # Otherwise a second shape would be compiled as a dynamic one, which runs slower.
        torch.compiler.reset()
    release_memory()


def make_scaler(device: torch.device, dtype: torch.dtype) -> torch.GradScaler | None:
    return torch.GradScaler(device.type) if dtype == torch.float16 else None


def run_train_step(
    network: nn.Module,
    loss: Callable,
    optimizer: torch.optim.Optimizer,
    scaler: torch.GradScaler | None,
    dtype: torch.dtype,
    data: Tensor,
    target: Tensor | Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """Return the loss, and whether the step was skipped for non-finite gradients. A skipped step changes nothing."""
    statistics = list_running_statistics(network)
    previous_statistics = torch.cat(statistics) if statistics else None
    with autocast(data.device, dtype):
        loss_value = loss(network(data), target)
    is_skipped = backward_and_step(loss_value, optimizer, scaler)
    if previous_statistics is not None:
        restored = torch.where(is_skipped, previous_statistics, torch.cat(statistics))
        torch._foreach_copy_(statistics, restored.split([len(buffer) for buffer in statistics]))
    return loss_value.detach(), is_skipped


def list_running_statistics(network: nn.Module) -> list[Tensor]:
    norms = (layer for layer in network.modules() if isinstance(layer, NORM_LAYERS))
    return [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var) if buffer is not None]


def backward_and_step(loss: Tensor, optimizer: Any, scaler: torch.GradScaler | None) -> Tensor:
    """Run the backward pass, clip the gradients and update the weights. Return whether the update was skipped."""
    optimizer.zero_grad(set_to_none=True)
    (loss if scaler is None else scaler.scale(loss)).backward()
    if scaler is not None:
        scaler.unscale_(optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    found_inf = ~torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM).isfinite()
    if scaler is not None:
        scaler.step(optimizer)
        scaler.update()
    elif getattr(optimizer, "_step_supports_amp_scaling", False):
        # GradScaler's protocol, by which a fused optimizer skips a step on the device.
        optimizer.grad_scale = None
        optimizer.found_inf = found_inf.float()
        optimizer.step()
    elif not found_inf:
        optimizer.step()
    return found_inf
