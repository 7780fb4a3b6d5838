"""The optimizer that the settings select, its learning-rate warm-up, and the moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.trainers.muon import MuonAdamW, list_hidden_matrices, list_transposed_weights


def _has_native_bf16(device: torch.device, dtype: torch.dtype) -> bool:
    """Emulated bf16 is slower than fp32. fp16 is not an alternative, because the gradients would underflow."""
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return dtype == torch.bfloat16


def make_optimizer(
    network: nn.Module, image_channels: int, settings: Settings, lr: float, weight_decay: float, dtype: torch.dtype
) -> torch.optim.Optimizer:
    """Create a fused optimizer, which can skip a step without a host sync. `dtype` is the network's compute dtype."""
    parameters = list(network.parameters())
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(
            parameters, lr, settings.momentum, weight_decay=weight_decay, nesterov=settings.nesterov, fused=True
        )
        # If the first step were skipped, fused SGD would keep uninitialized momentum buffers.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    eps = settings.adam_eps or (1e-4 if dtype == torch.float16 else 1e-8)
    if settings.optimizer == "muon":
        matrices = list_hidden_matrices(network, image_channels)
        muon_dtype = torch.bfloat16 if _has_native_bf16(parameters[0].device, dtype) else torch.float32
        transposed = list_transposed_weights(network)
        return MuonAdamW(parameters, matrices, lr, settings.muon_lr_ratio, weight_decay, eps, muon_dtype, transposed)
    optimizer_class = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(parameters, lr, eps=eps, weight_decay=weight_decay, fused=True)


@contextmanager
def apply_warmup(optimizer: torch.optim.Optimizer, step: int, warmup_steps: float) -> Iterator[None]:
    """Scale the learning rates for `step`, counted from 0. nnU-Net's schedulers update them only once per epoch."""
    learning_rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * min(1, (step + 1) / max(1, warmup_steps))
    try:
        yield
    finally:
        for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate


class ModelEma:
    """An exponential moving average of the parameters, with a time constant of `steps` steps. 0 disables it.

    `swa_utils.AveragedModel` is not used, because it would copy the entire network, including the bases.
    """

    def __init__(self, steps: float) -> None:
        self.steps = steps
        self.values: list[Tensor] = []

    @torch.no_grad()
    def update(self, network: nn.Module) -> None:
        if self.steps:
            weights: list[Tensor] = list(network.parameters())
            self.values = self.values or [weight.clone() for weight in weights]
            update_average = get_ema_multi_avg_fn(decay=1 - 1 / max(1, self.steps))
            update_average(self.values, weights, None)

    @torch.no_grad()
    def apply_to(self, network: nn.Module) -> None:
        """Replace the parameters of `network` by the average, and release the average."""
        if self.values:
            for parameter, value in zip(network.parameters(), self.values, strict=True):
                parameter.copy_(value)
            self.values = []
