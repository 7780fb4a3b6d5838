"""The loss's sums in one pass over the logits, and their gradient in another. Tiles are (classes, voxels)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_VALUES = 2048
PROGRAMS = 1024


@triton.jit
def _evaluate_tile(
    logits: tl.tensor, target: tl.tensor, merged: tl.tensor, sample: tl.tensor, v: tl.tensor, voxels: tl.tensor,
    classes: tl.tensor, target_channels: tl.tensor, ignore: tl.tensor, REGIONS: tl.constexpr, c: tl.tensor,
) -> tuple:  # fmt: skip
    """Return the probabilities, truth, posterior and cross-entropy of a tile, and the 0/1 mask of what counts.

    The posterior is each class's probability given the label. It equals the truth if `merged` is None.
    """
    in_bounds = (c < classes) & (v < voxels)
    scores = tl.load(logits + (sample * classes + c) * voxels + v, in_bounds, 0.0).to(tl.float32)
    target += sample * target_channels * voxels
    if REGIONS:
        truth = tl.load(target + c.to(tl.int64) * voxels + v, in_bounds, 0).to(tl.float32)
        has_ignore_channel = (v < voxels) & (target_channels + tl.zeros_like(v) > classes)
        labeled = tl.load(target + classes.to(tl.int64) * voxels + v, has_ignore_channel, 0) == 0
        p = tl.sigmoid(scores)
        entropy = tl.maximum(scores, 0.0) - scores * truth + tl.log(1.0 + tl.exp(-tl.abs(scores)))
        posterior = truth
    else:
        label = tl.load(target + v, v < voxels, 0).to(tl.int32)
        truth = (label == c).to(tl.float32)
        labeled = label != ignore
        scores -= tl.max(tl.where(c < classes, scores, -float("inf")), 0)[None, :]
        exponentials = tl.exp(tl.where(c < classes, scores, -float("inf")))
        total = tl.sum(exponentials, 0)[None, :]
        p = exponentials / total
        posterior = truth
        if merged is not None:
            is_merged = tl.load(merged + sample * classes + c, c < classes, 0) != 0
            merged_scores = tl.where(is_merged, scores, -float("inf"))
            merged_max = tl.max(merged_scores, 0)[None, :]
            merged_exponentials = tl.exp(merged_scores - merged_max)
            merged_total = tl.sum(merged_exponentials, 0)[None, :]
            scores = tl.where(c == 0, merged_max + tl.log(merged_total), scores)
            posterior = tl.where(label == 0, merged_exponentials / merged_total, truth)
        entropy = truth * (tl.log(total) - scores)
    return p, truth, posterior, entropy, (in_bounds & labeled).to(tl.float32)


@triton.jit(do_not_specialize=["classes", "target_channels", "ignore"])
def forward_kernel(
    logits: tl.tensor, target: tl.tensor, merged: tl.tensor, partial_sums: tl.tensor, voxels: tl.tensor,
    classes: tl.tensor, target_channels: tl.tensor, ignore: tl.tensor, REGIONS: tl.constexpr, CLASSES: tl.constexpr,
    VOXELS: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(1).to(tl.int64)
    c = tl.arange(0, CLASSES)
    zeros = tl.zeros((CLASSES, VOXELS), tl.float32)
    overlap = zeros
    predicted = zeros
    entropies = zeros
    truth_sum = zeros
    count = zeros
    for tile in range(tl.program_id(0), tl.cdiv(voxels, VOXELS), tl.num_programs(0)):
        v = tile * VOXELS + tl.arange(0, VOXELS)[None, :]
        p, truth, _, entropy, valid = _evaluate_tile(
            logits, target, merged, sample, v, voxels, classes, target_channels, ignore, REGIONS, c[:, None]
        )
        overlap += valid * p * truth
        predicted += valid * p
        entropies += valid * entropy
        truth_sum += valid * truth
        count += valid
    partial_sums += (sample * tl.num_programs(0) + tl.program_id(0)) * 5 * classes
    sums = (overlap, predicted, entropies, truth_sum, count)
    for i in tl.static_range(5):
        tl.store(partial_sums + i * classes + c, tl.sum(sums[i], 1), c < classes)


@triton.jit(do_not_specialize=["classes", "target_channels", "ignore"])
def backward_kernel(
    logits: tl.tensor, target: tl.tensor, merged: tl.tensor, grad: tl.tensor, grad_logits: tl.tensor, voxels: tl.tensor,
    classes: tl.tensor, target_channels: tl.tensor, ignore: tl.tensor, REGIONS: tl.constexpr, CLASSES: tl.constexpr,
    VOXELS: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(1).to(tl.int64)
    c = tl.arange(0, CLASSES)[:, None]
    v = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)[None, :]
    p, truth, posterior, _, valid = _evaluate_tile(
        logits, target, merged, sample, v, voxels, classes, target_channels, ignore, REGIONS, c
    )
    grad += sample * 5 * classes + c
    grad_p = tl.load(grad, c < classes, 0.0) * truth + tl.load(grad + classes, c < classes, 0.0)
    grad_entropy = tl.load(grad + 2 * classes, c < classes, 0.0)
    if REGIONS:
        result = grad_p * p * (1.0 - p) + grad_entropy * (p - truth)
    else:
        if merged is not None:
            grad_entropy = tl.sum(grad_entropy * truth, 0)[None, :]
        grad_log_p = grad_p * p - grad_entropy * posterior
        result = grad_log_p - p * tl.sum(grad_log_p, 0)[None, :]
    result = (result * valid).to(logits.dtype.element_ty)
    tl.store(grad_logits + (sample * classes + c) * voxels + v, result, (c < classes) & (v < voxels))


def _get_launch_arguments(logits: Tensor, target: Tensor, regions: bool, ignore: int) -> tuple[int, tuple]:
    """Return the number of tiles per sample, and the trailing arguments of both kernels."""
    voxels = logits[0, 0].numel()
    padded_classes = triton.next_power_of_2(logits.shape[1])
    tile = TILE_VALUES // padded_classes
    return triton.cdiv(voxels, tile), (voxels, logits.shape[1], target.shape[1], ignore, regions, padded_classes, tile)


def forward(logits: Tensor, target: Tensor, regions: bool, ignore: int, merged: Tensor | None = None) -> Tensor:
    tile_count, sizes = _get_launch_arguments(logits, target, regions, ignore)
    program_count = min(tile_count, triton.cdiv(PROGRAMS, len(logits)))
    partial_sums = logits.new_empty((len(logits), program_count, 5, logits.shape[1]), dtype=torch.float32)
    forward_kernel[program_count, len(logits)](logits.contiguous(), target.contiguous(), merged, partial_sums, *sizes)
    return partial_sums.sum(1).transpose(0, 1).contiguous()


def backward(
    logits: Tensor, target: Tensor, regions: bool, ignore: int, grad: Tensor, merged: Tensor | None = None
) -> Tensor:
    tile_count, sizes = _get_launch_arguments(logits, target, regions, ignore)
    grad_logits = logits.new_empty(logits.shape)
    grad = grad.transpose(0, 1).contiguous()
    backward_kernel[tile_count, len(logits)](
        logits.contiguous(), target.contiguous(), merged, grad, grad_logits, *sizes
    )
    return grad_logits
