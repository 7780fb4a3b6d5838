"""The mean group-equivariant error (mGE) of a layer: the difference between layer(T x) and T layer(x)."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from scipy.ndimage import minimum_filter
from torch import Tensor, nn

from wmcg_nnunet.bases.affine import compose_transform
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.layers.kernel_conv import ConvNd
from wmcg_nnunet.ops.warp import warp_volume

MAX_ANGLE = 0.125 * np.pi
MAX_SHEAR_ANGLE = 0.0625 * np.pi
SCALE_RANGE = (1.0, 1.1)
TRANSFORM_COUNT = 8


def draw_test_transforms(count: int = TRANSFORM_COUNT, seed: int = 0) -> np.ndarray:
    """Return `count` random transforms (count, 3, 3) with small rotations, scales and shears."""
    rng = np.random.default_rng(seed)
    angles = rng.uniform(-MAX_ANGLE, MAX_ANGLE, (count, 2))
    shears = rng.uniform(-MAX_SHEAR_ANGLE, MAX_SHEAR_ANGLE, (count, 6))
    scales = rng.uniform(*SCALE_RANGE, (count, 1)).repeat(3, 1)
    return compose_transform(angles, scales, np.tan(shears))


def transform_volume(volume: Tensor, matrix: np.ndarray) -> Tensor:
    """Return (T f)(x) = f(matrix^-1 x), with x in voxels from the center and trilinear interpolation."""
    return warp_volume(volume.flatten(0, 1), np.linalg.inv(matrix), volume.shape[2:]).reshape(volume.shape)


def _erode_mask(mask: Tensor, extent: Sequence[int]) -> Tensor:
    eroded = minimum_filter(mask[0, 0].cpu().numpy(), extent, mode="constant")
    return torch.from_numpy(eroded)[None, None].to(mask.device)


@torch.no_grad()
def compute_layer_error(layer: ConvNd, x: Tensor, matrices: np.ndarray) -> dict[str, float]:
    """Return the root mean square of layer(T x) - T layer(x) away from the borders, averaged over `matrices`.

    The `raw` error favors small outputs, so the `normalised` error divides each channel by its standard deviation.
    `output_rms` is the root mean square of T layer(x).

    Raises:
        InputError: If `layer` changes the spatial size, or `x` is too small to have an interior.
    """
    extent = [(k - 1) * d + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    y = layer(x)
    full_mask = torch.ones_like(x[:1, :1])
    results = []
    if y.shape[2:] != x.shape[2:]:
        raise InputError("The layer changes its input's size. Select a layer of stride 1 with --layer.")
    for matrix in matrices:
        valid_mask = torch.minimum(
            transform_volume(_erode_mask(full_mask, extent), matrix),
            _erode_mask(transform_volume(full_mask, matrix), extent),
        )
        is_valid = valid_mask[0, 0] > 0.999
        if is_valid.sum() < 8:
            raise InputError(
                f"The layer spans {extent} voxels, and its input of {list(x.shape[2:])} is all border. Use a larger "
                "patch."
            )
        expected = transform_volume(y, matrix)[:, :, is_valid]
        difference = layer(transform_volume(x, matrix))[:, :, is_valid] - expected
        deviation = expected.std((0, 2), keepdim=True).clamp_min(1e-12)
        results.append(
            [float(tensor.square().mean().sqrt()) for tensor in (difference, difference / deviation, expected)]
        )
    return dict(zip(("raw", "normalised", "output_rms"), np.mean(results, 0).tolist(), strict=True))


def find_first_hidden_layer(network: nn.Module, in_channels: int) -> str:
    """Return the name of the first grouped spatial convolution of stride 1, or else of the first hidden dense one."""
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, ConvNd)}
    spatial = [name for name, layer in layers.items() if max(layer.kernel_size) > 1 and layer.stride == (1, 1, 1)]
    grouped = [name for name in spatial if layers[name].groups > 1]
    hidden = grouped + [name for name in spatial if layers[name].in_channels != in_channels]
    if not hidden:
        raise InputError("The network has no hidden convolution of stride 1. Select a layer with --layer.")
    return hidden[0]


class _LayerReached(Exception):
    """Stops the forward pass once the layer's input is captured."""


@torch.no_grad()
def compute_network_error(network: nn.Module, image: Tensor, layer_name: str | None = None) -> dict[str, float]:
    """Return `compute_layer_error` for one layer, on its input when `network` runs on `image` (1, C, D, H, W)."""
    name = layer_name or find_first_hidden_layer(network, image.shape[1])
    layer = dict(network.named_modules()).get(name)
    inputs = []
    if not isinstance(layer, ConvNd):
        example = find_first_hidden_layer(network, image.shape[1])
        raise InputError(f"{name!r} is not a convolution of this network. Select one such as {example!r}.")

    def capture_input(module: nn.Module, arguments: tuple) -> None:
        inputs.append(arguments[0])
        raise _LayerReached

    with layer.register_forward_pre_hook(capture_input), suppress(_LayerReached):
        network(image)
    if not inputs:
        raise InputError(f"The network never calls {name!r} as a module. Select a depthwise layer.")
    return compute_layer_error(layer, inputs[0], draw_test_transforms())


def crop_central_patch(image: np.ndarray | Tensor, size: Sequence[int]) -> Tensor:
    """Crop at most `size` voxels from the center of `image` (channels, D, H, W), and add a batch axis."""
    starts = [max(0, (n - length) // 2) for n, length in zip(image.shape[1:], size, strict=True)]
    slices = tuple(slice(start, start + length) for start, length in zip(starts, size, strict=True))
    return torch.as_tensor(image[(slice(None), *slices)])[None].float()
