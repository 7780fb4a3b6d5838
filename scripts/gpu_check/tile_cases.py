"""The kernels, shapes and configurations that sweep_tiles.py times."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
import triton
from torch import Tensor

import wmcg_nnunet.ops.triton_startup  # noqa: F401  # it sets the compiler's options
from wmcg_nnunet.ops.block import triton_narrow, triton_wide
from wmcg_nnunet.ops.block.triton_weights import fold_norm
from wmcg_nnunet.ops.depthwise import triton as depthwise

PAPER_PATCH = (48, 192, 192)
TINY_PATCH = (2, 4, 8)
Run = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    name: str
    config_function: str  # the dotted name of the function that returns the kernel's configuration
    configs: list[triton.Config]
    prepare: Callable[[], Run]  # allocates the operands


def make_configs(tiles: list[dict[str, int]], stages: tuple[int, ...]) -> list[triton.Config]:
    """Each tile holds its `num_warps`."""
    return [
        triton.Config({key: value for key, value in tile.items() if key != "num_warps"}, tile["num_warps"], count)
        for tile, count in product(tiles, stages)
    ]


def make_volume(channels: int, level: int, is_tiny: bool) -> Tensor:
    if is_tiny:
        return torch.randn(1, channels, *(n * (2 - min(level, 1)) for n in TINY_PATCH), dtype=torch.float16)
    return torch.randn(2, channels, *(n >> level for n in PAPER_PATCH), device="cuda", dtype=torch.bfloat16)


def prepare_depthwise(form: str, level: int, is_tiny: bool) -> Run:
    channels = 1 if is_tiny else 32 << level
    fine = make_volume(channels, level, is_tiny)
    same = make_volume(channels, level, is_tiny)
    coarse = make_volume(channels, level + 1, is_tiny)
    weight = torch.randn(channels, 1, 5, 5, 5, device=fine.device) / 11
    return {
        "forward": lambda: depthwise.conv_with_moments(fine, weight, 1, 2, fine.shape[2:], False)[0],
        "input gradient": partial(depthwise.conv_add, fine, weight, 1, 2, same, True),
        "down": partial(depthwise.conv_add, fine, weight, 2, 1, coarse, False),
        "up": lambda: depthwise.conv_with_moments(coarse, weight, 2, 1, fine.shape[2:], True)[0],
        "weight gradient": partial(depthwise.weight_grad, fine, same, 1, 2, 5),
        "strided weight gradient": partial(depthwise.weight_grad, fine, coarse, 2, 1, 5),
    }[form]


def prepare_block(kernels: Any, form: str, level: int, widths: tuple[int, int, int], is_tiny: bool) -> Run:
    channels, hidden, outputs = widths
    y = make_volume(channels, level, is_tiny)
    grad = make_volume(outputs, level, is_tiny)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, device=y.device) / shape[-1] ** 0.5

    moments = torch.stack([torch.zeros(y.shape[:2]), torch.ones(y.shape[:2])]).to(y.device, torch.float64)
    weights = [1 + draw(channels), draw(channels), draw(hidden, channels), draw(hidden), draw(outputs, hidden)]
    folded = fold_norm(y, moments, 1e-5, weights, kernels.get_hidden_multiple(max(channels, outputs)))
    backward = kernels.Backward(y, folded, grad, None)
    return {
        "forward": partial(kernels.forward, y, folded, draw(outputs), grad, None),
        "weight gradient": backward.compute_weight_sums,
        "input gradient": partial(backward.input_grad, draw(len(y), 2, channels)),
    }[form]


def list_depthwise_cases(is_tiny: bool) -> Iterator[Case]:
    tiles = [{"ROWS": rows, "num_warps": warps} for rows, warps in [(16, 1), (32, 1), (32, 2), (64, 4), (128, 4)]]
    for form in ("forward", "input gradient", "down", "up", "weight gradient", "strided weight gradient"):
        is_weight_grad = form.endswith("weight gradient")
        function = f"{depthwise.__name__}.get_{'weight_grad' if is_weight_grad else 'conv'}_config"
        variants = tiles if is_weight_grad else [tile | {"PERMUTE": flag} for tile in tiles for flag in (True, False)]
        configs = make_configs(variants, (1, 3))
        for level in (0,) if is_tiny else (0, 1, 2):
            yield Case(
                f"depthwise {form}, level {level}", function, configs, partial(prepare_depthwise, form, level, is_tiny)
            )


def list_narrow_cases(is_tiny: bool) -> Iterator[Case]:
    for level, widths in [(0, (32, 96, 32)), (0, (64, 192, 32)), (1, (64, 256, 64)), (2, (128, 1024, 128))]:
        hidden = widths[1]
        voxel_tiles = [
            {"VOXELS": voxels, "HIDDEN_TILE": units, "num_warps": warps}
            for (voxels, warps), units in product([(64, 4), (128, 4), (128, 8), (256, 8)], (32, 64))
            if hidden % units == 0
        ]
        unit_tiles = [
            {"UNITS": units, "RUN": run, "num_warps": warps}
            for (units, warps), run in product([(32, 2), (32, 1), (64, 4), (128, 8), (128, 4)], (32, 64, 128))
            if hidden % units == 0 and units * run <= 2048 * warps
        ]
        for form, name, configs in [
            ("forward", "forward", make_configs(voxel_tiles, (1, 3))),
            ("input gradient", "input_grad", make_configs(voxel_tiles, (1, 3))),
            ("weight gradient", "weight_grad", make_configs(unit_tiles, (2, 3))),
        ]:
            prepare = partial(prepare_block, triton_narrow, form, level, widths, is_tiny)
            yield Case(f"narrow {form}, {widths}", f"{triton_narrow.__name__}.get_{name}_config", configs, prepare)
        if is_tiny:
            return


def list_wide_cases(is_tiny: bool) -> Iterator[Case]:
    tiles = [
        {"UNITS": units, "VOXELS": voxels, "DEPTH": depth, "num_warps": warps}
        for (units, voxels, warps), depth in product([(64, 64, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)], (32, 64))
    ]
    shapes = [(0, (16, 128, 16))] if is_tiny else [(2, (128, 1024, 128)), (3, (256, 2048, 256)), (4, (512, 4096, 512))]
    for (level, widths), form in product(shapes, ("forward", "weight gradient")):
        prepare = partial(prepare_block, triton_wide, form, level, widths, is_tiny)
        function = f"{triton_wide.__name__}.get_hidden_config"
        yield Case(f"wide {form}, {widths}", function, make_configs(tiles, (2, 3)), prepare)


def list_cases(is_tiny: bool) -> list[Case]:
    cases = [*list_depthwise_cases(is_tiny), *list_narrow_cases(is_tiny), *list_wide_cases(is_tiny)]
    return [replace(case, configs=case.configs[:1]) for case in cases] if is_tiny else cases
