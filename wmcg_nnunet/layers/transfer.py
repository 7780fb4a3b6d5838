"""Weight transfer between networks whose convolutions differ in class, bases or kernel size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmcg_nnunet.layers.kernel_conv import ConvNd
from wmcg_nnunet.layers.wmcg import WMCGConv


def _has_same_leading_bases(layer: WMCGConv, filters: Tensor) -> bool:
    leading_filters = layer.basis.filters[:, : filters.shape[1]]
    return leading_filters.shape == filters.shape and torch.allclose(
        leading_filters, filters.to(leading_filters), atol=1e-6
    )


@torch.no_grad()
def load_kernels(model: nn.Module, state: dict[str, Tensor]) -> float:
    """Load `state` like `load_state_dict`, but keep the bases of `model` and project the loaded kernels onto them.

    Returns:
        The relative L2 error of the projected kernels.

    Raises:
        RuntimeError: If a kernel or another tensor in `state` does not have the shape that `model` needs.
    """
    state = dict(state)
    model_state = model.state_dict()
    squared_error = squared_norm = 0.0
    for name, layer in model.named_modules():
        if not isinstance(layer, ConvNd):
            continue
        prefix = f"{name}." if name else ""
        weight = state[prefix + "weight"].to(layer.weight)
        filters = state.get(prefix + "basis.filters")
        kernel = weight
        if filters is not None:
            kernel = torch.bmm(weight.flatten(0, 1)[:, None], filters.flatten(2).to(weight))
            kernel = kernel.view(*weight.shape[:2], *filters.shape[2:])
        if (margin := layer.kernel_size[0] - kernel.shape[2]) > 0 and kernel.shape[2:] == (kernel.shape[2],) * 3:
            kernel = F.pad(kernel, (margin // 2,) * 6)  # zero padding preserves the function
        state[prefix + "weight"] = kernel
        if not isinstance(layer, WMCGConv):
            continue
        if kernel.shape != layer.kernel_shape:
            raise RuntimeError(
                f"{name} has kernels of shape {layer.kernel_shape}, but the source has {tuple(kernel.shape)}"
            )
        if filters is not None and _has_same_leading_bases(layer, filters):
            layer.weight.copy_(F.pad(weight, (0, layer.num_bases - weight.shape[-1])))
        else:
            layer.project(kernel)
            squared_error += float((layer.kernel() - kernel).square().sum())
        squared_norm += float(kernel.square().sum())
        state[prefix + "weight"] = layer.weight
    weights = {key: value for key, value in state.items() if ".basis." not in f".{key}"}
    bases = {key: value for key, value in model_state.items() if ".basis." in f".{key}"}
    model.load_state_dict(weights | bases)
    return (squared_error / squared_norm) ** 0.5 if squared_norm else 0.0


def upsample_kernels(state: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return `state` with each kernel resized trilinearly to its size in `model` (UpKern)."""
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    return {
        key: F.interpolate(value, shapes[key][2:], mode="trilinear") if value.shape[2:] != shapes[key][2:] else value
        for key, value in state.items()
    }
