"""Model conversions. Each returns a new module and does not modify its argument."""

import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn

from wmcg_nnunet.bases.options import BasisOptions
from wmcg_nnunet.bases.sampling import require_memory
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.layers.basis import BasisPool
from wmcg_nnunet.layers.bispectral import BispectralConv3d
from wmcg_nnunet.layers.kernel_conv import ConvNd, KernelConv, get_conv_arguments
from wmcg_nnunet.layers.optimized import OptimizedConv3d, OptimizedConvTranspose3d
from wmcg_nnunet.layers.wmcg import WMCGConv, WMCGConv3d, WMCGConvTranspose3d
from wmcg_nnunet.ops.comparison import compute_relative_error

PLAIN_CONVS = (nn.Conv3d, nn.ConvTranspose3d, OptimizedConv3d, OptimizedConvTranspose3d)


def _copy_with_replacements[Model: nn.Module](
    model: Model, replacements: Iterable[tuple[nn.Module, nn.Module]]
) -> Model:
    """Return a deep copy in which every reference to an old submodule points to its replacement."""
    return deepcopy(model, {id(old): new for old, new in replacements})


def _copy_layer_state(target: ConvNd, source: ConvNd) -> None:
    """Copy everything except the kernel: the bias, the training mode and `requires_grad`."""
    target.train(source.training)
    target.weight.requires_grad_(source.weight.requires_grad)
    target.bias = deepcopy(source.bias)


@torch.no_grad()
def _replace_kernel_convs[Model: nn.Module](model: Model, conv: type, conv_transpose: type) -> Model:
    def materialize_layer(layer: KernelConv) -> nn.Module:
        cls = conv_transpose if layer.transposed else conv
        materialized = cls(**get_conv_arguments(layer) | {"device": "meta"})
        materialized.weight = nn.Parameter(layer.kernel().clone())
        _copy_layer_state(materialized, layer)
        return materialized

    layers = [layer for layer in model.modules() if isinstance(layer, KernelConv)]
    return _copy_with_replacements(model, [(layer, materialize_layer(layer)) for layer in layers])


def to_plain[Model: nn.Module](model: Model) -> Model:
    """Return a copy of `model` that computes the same function with native PyTorch operations only.

    WMCG, SE(3), reparameterized and optimized convolutions become `nn.Conv3d` or `nn.ConvTranspose3d` with their
    current kernels. Use it before ONNX export, `torch.export` or deployment without this package's kernels.

    Args:
        model: A network or a single layer. It is not modified.

    Returns:
        The converted copy, with the same devices, dtypes, training modes and frozen parameters.
    """
    plain = _replace_kernel_convs(model, nn.Conv3d, nn.ConvTranspose3d)
    for layer in plain.modules():
        if isinstance(layer, BispectralConv3d):
            layer.use_custom_ops = False
    return plain


def materialize_kernels[Model: nn.Module](model: Model) -> Model:
    """Return a copy for prediction, with precomputed kernels instead of bases. It still uses the optimized ops."""
    return _replace_kernel_convs(model, OptimizedConv3d, OptimizedConvTranspose3d)


def to_wmcg[Model: nn.Module](
    model: Model,
    num_bases: int | None = None,
    *,
    seed: int = 0,
    options: BasisOptions | None = None,
    where: Callable[[str, nn.Module], bool] = lambda name, layer: True,
) -> Model:
    """Return a copy of `model` whose 3D convolutions are WMCG layers, with the kernels projected onto the bases.

    It converts each `nn.Conv3d` and `nn.ConvTranspose3d` with an odd cubic kernel of size 3 or more.

    Args:
        model: A network or a single layer. It is not modified.
        num_bases: Number of bases per channel pair, limited to `kernel_size ** 3` in each layer. `None` uses one
            basis per tap, which preserves the function.
        seed: Seed of the random transforms of the bases.
        options: Options of the bases. `None` uses the defaults of `BasisOptions`.
        where: Predicate `where(name, layer)` that selects the layers to convert.

    Returns:
        The converted copy. Layers of the same shape share one basis.

    Raises:
        InputError: If no layer can be converted, `num_bases` is out of range, or the bases need more than half of
            the free memory.

    Warns:
        UserWarning: If `num_bases` is too small to preserve the kernels. The message gives their relative error.
    """
    layers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, ConvNd)
        and type(layer) in PLAIN_CONVS
        and _has_odd_cubic_kernel(layer)
        and where(name, layer)
    ]
    if not layers:
        raise InputError("The model has no plain 3D convolution with an odd cubic kernel of size 3 or more to convert.")
    max_num_bases = max(layer.kernel_size[0] ** 3 for layer in layers)
    basis_count = max_num_bases if num_bases is None else num_bases
    if not 1 <= basis_count <= max_num_bases:
        raise InputError(
            f"num_bases must be from 1 to {max_num_bases} for this model's largest kernel, got {num_bases}."
        )
    shapes = {(layer.weight.shape[:2].numel(), layer.kernel_size[0]) for layer in layers}
    require_memory([(pair_count, min(basis_count, size**3), size) for pair_count, size in shapes])
    pool = BasisPool()

    def convert_layer(layer: ConvNd) -> WMCGConv:
        cls = WMCGConvTranspose3d if layer.transposed else WMCGConv3d
        layer_num_bases = min(basis_count, layer.kernel_size[0] ** 3)
        wmcg_layer = cls(**get_conv_arguments(layer), num_bases=layer_num_bases, seed=seed, options=options, pool=pool)
        wmcg_layer.project(layer.weight)
        _copy_layer_state(wmcg_layer, layer)
        return wmcg_layer

    converted = [convert_layer(layer) for layer in layers]
    with torch.no_grad():
        new_kernels = torch.cat([layer.kernel().flatten().cpu() for layer in converted])
        old_kernels = torch.cat([layer.weight.flatten().cpu() for layer in layers])
    if basis_count < max_num_bases and (error := compute_relative_error(new_kernels, old_kernels)) > 1e-4:
        message = f"With {basis_count} bases, the kernels change by {error:.1%}. Omit num_bases to keep the function."
        warnings.warn(message, stacklevel=2)
    return _copy_with_replacements(model, zip(layers, converted, strict=True))


def _has_odd_cubic_kernel(layer: ConvNd) -> bool:
    size = layer.kernel_size[0]
    return layer.kernel_size == (size,) * 3 and size % 2 == 1 and size > 1


def extend_bases[Model: nn.Module](model: Model, num_bases: int) -> Model:
    """Return a copy of `model` with more bases in every WMCG layer. New weights are zero, so the output is unchanged.

    Args:
        model: A network or a single layer with WMCG layers. It is not modified.
        num_bases: New number of bases per channel pair, limited to `kernel_size ** 3` in each layer.

    Returns:
        The extended copy. It has new parameters, so it needs a new optimizer.

    Raises:
        InputError: If `model` has no WMCG layer, `num_bases` is below the current number or above the tap count of
            the largest kernel, the loaded filters do not match the layer's `BasisOptions`, or the bases need more
            than half of the free memory.
    """
    bases = {layer.basis: layer.kernel_size[0] for layer in model.modules() if isinstance(layer, WMCGConv)}
    if not bases:
        raise InputError("The model has no WMCG layer to extend. Convert it with to_wmcg first.")
    if num_bases > max(bases.values()) ** 3:
        raise InputError(f"num_bases can be at most {max(bases.values()) ** 3} for this model, got {num_bases}.")
    require_memory([(len(basis.filters), min(num_bases, size**3), size) for basis, size in bases.items()])
    replacements = [(basis, basis.create_extended(min(num_bases, size**3))) for basis, size in bases.items()]
    extended = _copy_with_replacements(model, replacements)
    for layer in extended.modules():
        if isinstance(layer, WMCGConv):
            weight = F.pad(layer.weight.detach(), (0, layer.basis.filters.shape[1] - layer.num_bases))
            layer.weight = nn.Parameter(weight, layer.weight.requires_grad)
    return extended
