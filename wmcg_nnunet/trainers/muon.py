"""Muon (Jordan et al. 2024) on a network's hidden matrices, and AdamW on the rest.

`torch.optim.Muon` takes only 2D parameters, does not batch them, always computes in bf16, and cannot skip a step on the
device. This optimizer computes the same update, and is tested against it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5
DENSE_LAYERS = (nn.Linear, nn.Conv3d, nn.ConvTranspose3d)


def list_hidden_matrices(network: nn.Module, image_channels: int) -> list[Tensor]:
    """Return the dense layers' weights, except those of the heads and the input layers. MedNeXt's are pointwise."""
    return [
        layer.weight
        for name, layer in network.named_modules()
        if isinstance(layer, DENSE_LAYERS) and getattr(layer, "groups", 1) == 1
        if ".seg_layers." not in name and getattr(layer, "in_channels", None) != image_channels
    ]


def list_transposed_weights(network: nn.Module) -> list[Tensor]:
    """Return the weights whose first axis is the input channels."""
    return [layer.weight for layer in network.modules() if isinstance(layer, nn.ConvTranspose3d)]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices`, of shape (batch, rows, columns), near 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(x, x.mT)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, factor, x, beta=a)
    return x


class _UpdateBuffers:
    """Holds the updates of `weights`, so that matrices of one shape, or of its transpose, form one batch.

    The host's time for a step grows with the number of batches.
    """

    def __init__(self, weights: list[Tensor], transposed_ids: set[int]) -> None:
        weights_by_shape = defaultdict(list)
        for weight in weights:
            weights_by_shape[weight.shape, id(weight) in transposed_ids].append(weight)
        self.weights = [weight for group in weights_by_shape.values() for weight in group]
        self.storage = weights[0].new_empty(sum(weight.numel() for weight in weights))
        self.updates: list[Tensor] = []
        # By (rows, columns), with rows <= columns: views of the storage, each with the scale of its update.
        self.batches: dict[torch.Size, list[tuple[Tensor, float]]] = defaultdict(list)
        segments = self.storage.split([len(group) * shape.numel() for (shape, _), group in weights_by_shape.items()])
        for segment, (shape, is_transposed) in zip(segments, weights_by_shape, strict=True):
            self.updates.extend(segment.view(-1, *shape))
            matrices = segment.view(-1, *shape).flatten(2)
            output_count, input_count = matrices.mT.shape[1:] if is_transposed else matrices.shape[1:]
            if matrices.shape[1] > matrices.shape[2]:
                matrices = matrices.mT
            self.batches[matrices.shape[1:]].append((matrices, max(1, output_count / input_count) ** 0.5))

    def orthogonalize_and_negate(self, dtype: torch.dtype) -> None:
        for batch in self.batches.values():
            views = [view for view, _ in batch]
            results = orthogonalize(torch.cat(views).to(dtype)).split(list(map(len, views)))
            for result, (view, scale) in zip(results, batch, strict=True):
                torch.mul(result, -scale, out=view)


class MuonAdamW(torch.optim.Optimizer):
    """AdamW on the first parameter group and Muon on the second.

    Args:
        parameters: All parameters. Those that are not in `matrices` use AdamW.
        matrices: The weights that use Muon.
        lr: The learning rate of both groups, which is the one that schedulers set.
        lr_ratio: The factor by which Muon multiplies `lr`.
        weight_decay: The decoupled weight decay of both groups.
        eps: AdamW's epsilon.
        dtype: The dtype of the orthogonalization.
        transposed: The matrices whose first axis is the input channels.
    """

    # GradScaler's protocol: it sets `found_inf`, by which the step is skipped on the device.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        parameters: list[nn.Parameter],
        matrices: list[Tensor],
        lr: float,
        lr_ratio: float,
        weight_decay: float,
        eps: float,
        dtype: torch.dtype = torch.float32,
        transposed: Sequence[Tensor] = (),
    ) -> None:
        matrix_ids = set(map(id, matrices))
        groups = [parameter for parameter in parameters if id(parameter) not in matrix_ids], matrices
        # `fused` makes load_state_dict keep the step counts on the device.
        defaults = {"lr": lr, "lr_ratio": lr_ratio, "weight_decay": weight_decay, "eps": eps, "fused": True}
        super().__init__([{"params": group} for group in groups], defaults)
        self.dtype = dtype
        self._transposed_ids = set(map(id, transposed))
        self._buffers: _UpdateBuffers | None = None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        if getattr(self, "grad_scale", None) is not None:
            raise RuntimeError("Unscale the gradients before the step.")
        found_inf = getattr(self, "found_inf", None)
        self._step_adamw(self.param_groups[0], found_inf)
        self._step_muon(self.param_groups[1], found_inf)

    def _step_adamw(self, group: dict[str, Any], found_inf: Tensor | None) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = weight.new_zeros((), dtype=torch.float32)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
        exp_avgs = [state["exp_avg"] for state in states]
        exp_avg_sqs = [state["exp_avg_sq"] for state in states]
        steps = [state["step"] for state in states]
        adamw(
            weights,
            [weight.grad for weight in weights],
            exp_avgs,
            exp_avg_sqs,
            [],
            steps,
            fused=True,
            found_inf=found_inf,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _step_muon(self, group: dict[str, Any], found_inf: Tensor | None) -> None:
        """Fused SGD runs the two elementwise passes, because it can skip them on the device."""
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        if self._buffers is None or set(map(id, self._buffers.weights)) != set(map(id, weights)):
            self._buffers = _UpdateBuffers(weights, self._transposed_ids)
        weights = self._buffers.weights
        updates = self._buffers.updates
        self._buffers.storage.zero_()
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        grads = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        sgd_options: dict[str, Any] = {"fused": True, "found_inf": found_inf, "dampening": 0, "maximize": False}
        # One step from zero with lr=1 leaves the negated Nesterov direction in `updates`.
        sgd(updates, grads, momenta, weight_decay=0, momentum=MOMENTUM, lr=1, nesterov=True, **sgd_options)
        self._buffers.orthogonalize_and_negate(self.dtype)
        lr = group["lr"] * group["lr_ratio"]
        decay = group["weight_decay"]
        sgd(
            weights,
            updates,
            [None] * len(weights),
            weight_decay=decay,
            momentum=0,
            lr=lr,
            nesterov=False,
            **sgd_options,
        )
