"""Compares a prediction's features with the training statistics, and describes what is unusual."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from wmcg_nnunet.inference.review.features import ROUGHNESS_INDEX, Features
from wmcg_nnunet.inference.review.statistics import Distribution, TrainingStatistics, compute_log_volumes
from wmcg_nnunet.pages import format_number

MAX_ABSENCE_RATE = 0.05  # a structure that more training cases lack is optional
SHORT_EXTENT_RATIO = 0.9
# Two channels look swapped if swapping them lowers the sum of their squared z-scores by both of these.
MIN_SWAP_GAIN = 30.0
MIN_SWAP_RATIO = 3.0
MIN_SWAP_DEVIATION = 0.02
SWAP_FACTOR = 0.5
SIDE_FACTOR = 0.25
COMPONENT_FACTOR = 0.9


@dataclass
class Finding:
    reason: str
    factor: float  # multiplies the score
    structure: int | None = None  # its index, or None for the whole scan
    # Noise alone costs little Dice, so such a finding lowers only the scores of structures with a finding of their own.
    needs_support: bool = False


def _find_swapped_channels(intensities: np.ndarray, usual: Distribution) -> Iterator[tuple[int, int]]:
    scores = (intensities[:, None] - usual.mean) / usual.deviation.clip(MIN_SWAP_DEVIATION)
    costs = (scores**2).sum(2)  # of the scan's channel i as the model's channel j
    for first, second in combinations(range(len(costs)), 2):
        cost = costs[first, first] + costs[second, second]
        swapped_cost = costs[first, second] + costs[second, first]
        if cost > max(swapped_cost + MIN_SWAP_GAIN, swapped_cost * MIN_SWAP_RATIO):
            yield first, second


def check_channels(features: Features, statistics: TrainingStatistics, names: Sequence[str]) -> Iterator[Finding]:
    swapped = list(_find_swapped_channels(features.intensities, statistics.intensities))
    for first, second in swapped:
        yield Finding(f"The channels {names[first]} and {names[second]} look swapped.", SWAP_FACTOR)
    for index, excess in enumerate(statistics.intensities.compute_excess(features.intensities)):
        worst = np.abs(excess).argmax()
        if abs(excess[worst]) <= 1 or index in np.ravel(swapped):
            continue
        texture = "is noisier than" if excess[worst] > 0 else "is smoother than"
        difference = texture if worst == ROUGHNESS_INDEX else "has other intensities than"
        reason = f"The channel {names[index]} {difference} the training scans."
        yield Finding(reason, abs(excess[worst]) ** -0.25, needs_support=True)


def _check_absences(features: Features, statistics: TrainingStatistics) -> Iterator[Finding]:
    is_short = (features.extent_mm < SHORT_EXTENT_RATIO * statistics.min_extent_mm).any()
    for index in np.flatnonzero((features.volumes_ml == 0) & (statistics.absence_rates <= MAX_ABSENCE_RATE)).tolist():
        reason = f"Absent, though {1 - statistics.absence_rates[index]:.0%} of the training cases have it."
        if is_short and features.volumes_ml.any():
            yield Finding(f"{reason} It may lie outside this scan's smaller field of view.", 1, index)
        else:
            yield Finding(reason, 0, index)


def _check_volumes(features: Features, statistics: TrainingStatistics) -> Iterator[Finding]:
    usual = statistics.log_volumes
    excess = usual.compute_excess(compute_log_volumes(features.volumes_ml))
    for index in np.flatnonzero(np.abs(excess) > 1).tolist():
        low, high = np.exp(usual.mean[index] + usual.tolerance[index] * np.array([-1, 1]))
        volume, low, high = map(format_number, (features.volumes_ml[index], low, high))
        reason = f"The volume of {volume} mL is outside the usual {low} to {high} mL."
        if excess[index] < 0 and features.touches_border[index]:
            yield Finding(f"{reason} It reaches the edge of the scan.", 1, index)
        else:
            # The highest Dice that a mask of this volume can have with one of the nearest usual volume.
            ratio = np.exp((abs(excess[index]) - 1) * usual.tolerance[index])
            yield Finding(reason, 2 / (1 + ratio), index)


def _check_components(features: Features, statistics: TrainingStatistics) -> Iterator[Finding]:
    limits = np.ceil(statistics.max_component_counts)
    # The edge of the scan can cut a structure into parts.
    for index in np.flatnonzero((features.component_counts > limits) & ~features.touches_border).tolist():
        reason = f"It has {features.component_counts[index]:.0f} parts, and at most {limits[index]:.0f} in training."
        yield Finding(reason, COMPONENT_FACTOR, index)


def _check_sides(features: Features, statistics: TrainingStatistics, names: Sequence[str]) -> Iterator[Finding]:
    """One misplaced structure reverses several pairs, so only the one in the most reversed pairs is reported."""
    positions = features.centroids_mm @ statistics.right_direction
    is_reversed = statistics.is_right_of & (positions[:, None] < positions)
    is_reversed |= is_reversed.T
    while is_reversed.any():
        counts = is_reversed.sum(1)
        indices = np.flatnonzero(counts == counts.max()).tolist()
        for index in indices:
            other = (is_reversed[index] * np.nan_to_num(np.abs(positions - positions[index]))).argmax()
            side, usual_side = ("left", "right") if positions[index] < positions[other] else ("right", "left")
            reason = f"It lies to the {side} of {names[other]}, and to its {usual_side} in training."
            yield Finding(reason, SIDE_FACTOR, index)
        is_reversed[indices] = False
        is_reversed[:, indices] = False


def _check_means(features: Features, statistics: TrainingStatistics, names: Sequence[str]) -> Iterator[Finding]:
    excess = statistics.means.compute_excess(features.means)
    for index, channel in np.argwhere(np.abs(excess) > 1).tolist():
        difference = "brighter" if excess[index, channel] > 0 else "darker"
        reason = f"It is {difference} in the channel {names[channel]} than in training."
        yield Finding(reason, abs(excess[index, channel]) ** -0.5, index)


def check_structures(
    features: Features, statistics: TrainingStatistics, structure_names: Sequence[str], channel_names: Sequence[str]
) -> Iterator[Finding]:
    yield from _check_absences(features, statistics)
    yield from _check_volumes(features, statistics)
    yield from _check_components(features, statistics)
    yield from _check_sides(features, statistics, structure_names)
    yield from _check_means(features, statistics, channel_names)
