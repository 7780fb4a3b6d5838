"""Stitching on a CPU, in channels-last memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wmcg_nnunet.ops.numba_support.threads import jit_kernel, require_sizes
from wmcg_nnunet.ops.numba_support.vectors import MIN_LANE_COUNT, create_zero_vector, store_vector

LANES = (0,) * MIN_LANE_COUNT


def _to_channels_last(logits: Tensor) -> np.ndarray:
    return logits.permute(1, 2, 3, 0).contiguous().numpy()


@jit_kernel()
def _add_window(sums: np.ndarray, logits: np.ndarray, weights: np.ndarray, top: int, left: int) -> None:
    depth, height, width, classes = logits.shape
    # Repeating each weight for all classes makes a row one contiguous loop, which Numba vectorizes.
    row_weights = np.empty(width * classes + MIN_LANE_COUNT, np.float32)
    zero = create_zero_vector(LANES)
    for d in range(depth):
        for h in range(height):
            for w in range(width):
                # The next voxel overwrites the excess lanes.
                for index in range(w * classes, (w + 1) * classes, MIN_LANE_COUNT):
                    store_vector(row_weights, index, zero + weights[d, h, w])
            target = sums[d, top + h].reshape(-1)[left * classes :]
            source = logits[d, h].reshape(-1)
            for index in range(len(source)):
                target[index] += source[index] * row_weights[index]


def add_window(sums: Tensor, logits: Tensor, weights: Tensor, top: int, left: int) -> None:
    target = sums.permute(1, 2, 3, 0)
    require_sizes(
        target[:, top : top + logits.shape[2], left : left + logits.shape[3]].shape, (*weights.shape, len(logits))
    )
    require_sizes(logits.shape[1:], weights.shape)
    _add_window(target.numpy(), _to_channels_last(logits), weights.contiguous().numpy(), top, left)


@jit_kernel()
def _compute_argmax(logits: np.ndarray) -> np.ndarray:
    rows = logits.reshape(-1, logits.shape[3])
    labels = np.zeros(logits.shape[:3], np.int16)
    flat = labels.reshape(-1)
    for voxel in range(len(rows)):
        best = rows[voxel, 0]
        for label in range(1, rows.shape[1]):
            if rows[voxel, label] > best:
                best = rows[voxel, label]
                flat[voxel] = label
    return labels


@jit_kernel()
def _interpolate_voxel_argmax(logits: np.ndarray, lower: tuple, upper: tuple, ratios: tuple) -> int:
    d0, h0, w0 = lower
    d1, h1, w1 = upper
    best = np.float32(-np.inf)
    best_label = 0
    for label in range(logits.shape[3]):
        a = logits[d0, h0, w0, label] + ratios[0] * (logits[d1, h0, w0, label] - logits[d0, h0, w0, label])
        b = logits[d0, h1, w0, label] + ratios[0] * (logits[d1, h1, w0, label] - logits[d0, h1, w0, label])
        c = logits[d0, h0, w1, label] + ratios[0] * (logits[d1, h0, w1, label] - logits[d0, h0, w1, label])
        e = logits[d0, h1, w1, label] + ratios[0] * (logits[d1, h1, w1, label] - logits[d0, h1, w1, label])
        near = a + ratios[1] * (b - a)
        far = c + ratios[1] * (e - c)
        value = near + ratios[2] * (far - near)
        if value > best:
            best = value
            best_label = label
    return best_label


@jit_kernel()
def _interpolate_argmax(logits: np.ndarray, lower: tuple, upper: tuple, ratios: tuple) -> np.ndarray:
    """If one class is the argmax at all eight neighbors, it is the argmax between them and needs no interpolation."""
    coarse = _compute_argmax(logits)
    labels = np.empty((len(lower[0]), len(lower[1]), len(lower[2])), np.int16)
    common_labels = np.empty(logits.shape[2], np.int16)
    for d in range(labels.shape[0]):
        for h in range(labels.shape[1]):
            d0 = lower[0][d]
            d1 = upper[0][d]
            h0 = lower[1][h]
            h1 = upper[1][h]
            for w in range(len(common_labels)):
                label = coarse[d0, h0, w]
                is_common = (label == coarse[d0, h1, w]) & (label == coarse[d1, h0, w]) & (label == coarse[d1, h1, w])
                common_labels[w] = label if is_common else -1
            for w in range(labels.shape[2]):
                w0 = lower[2][w]
                w1 = upper[2][w]
                if common_labels[w0] >= 0 and common_labels[w0] == common_labels[w1]:
                    labels[d, h, w] = common_labels[w0]
                else:
                    voxel_ratios = ratios[0][d], ratios[1][h], ratios[2][w]
                    labels[d, h, w] = _interpolate_voxel_argmax(logits, (d0, h0, w0), (d1, h1, w1), voxel_ratios)
    return labels


def interpolate_argmax(logits: Tensor, positions: Sequence[Tensor]) -> Tensor:
    coordinates = [
        axis_positions.float().numpy().clip(0, n - 1)
        for axis_positions, n in zip(positions, logits.shape[1:], strict=True)
    ]
    lower = tuple(np.floor(axis_positions).astype(np.intp) for axis_positions in coordinates)
    upper = tuple(np.ceil(axis_positions).astype(np.intp) for axis_positions in coordinates)
    ratios = tuple(axis_positions - np.floor(axis_positions) for axis_positions in coordinates)
    return torch.from_numpy(_interpolate_argmax(_to_channels_last(logits), lower, upper, ratios))
