"""Estimates how much a translation or a flip of the labels improves their Dice, from a sample of their voxels."""

from collections.abc import Sequence
from itertools import product

import numpy as np

MAX_SAMPLE_SIZE = 1024  # voxels per structure
MAX_SEARCH_STEP_COUNT = 12  # per step length
STEP_LENGTHS_MM = (4, 2, 0)  # a step is at least one voxel


class LabelSample:
    """Random voxels of each label, weighted so that those inside its predicted structure sum to its Dice.

    Args:
        label_indices: The flat indices of each structure's label, in Fortran order.
        predicted_counts: The number of predicted voxels of each structure.
        prediction: The predicted label map, in Fortran order.
        is_member: Whether a structure (row) includes a value of `prediction` (column).
        spacing: The voxel size along each axis, in mm.
    """

    def __init__(
        self,
        label_indices: Sequence[np.ndarray],
        predicted_counts: np.ndarray,
        prediction: np.ndarray,
        is_member: np.ndarray,
        spacing: np.ndarray,
    ) -> None:
        rng = np.random.default_rng(0)
        samples = [
            indices if len(indices) <= MAX_SAMPLE_SIZE else np.sort(rng.choice(indices, MAX_SAMPLE_SIZE, replace=False))
            for indices in label_indices
        ]
        sample_sizes = np.array([len(sample) for sample in samples])
        label_counts = np.array([len(indices) for indices in label_indices])
        self._weights = 2 * label_counts / np.maximum(sample_sizes * (label_counts + predicted_counts), 1)
        self._structures = np.repeat(np.arange(len(samples)), sample_sizes)
        self._points = np.array(np.unravel_index(np.concatenate(samples), prediction.shape, order="F"))
        # Points outside the grid are clipped to this border of background.
        self._padded_prediction = np.pad(prediction, 1)
        self._shape = np.array(prediction.shape)
        self._is_member = is_member
        self._spacing = spacing
        self._initial_dice = self._compute_dice(self._points, self._structures)

    def _compute_dice(self, points: np.ndarray, structures: np.ndarray) -> np.ndarray:
        indices = np.ravel_multi_index(tuple(points + 1), self._padded_prediction.shape, mode="clip", order="F")
        is_inside = self._is_member[structures, self._padded_prediction.ravel("F")[indices]]
        return self._weights * np.bincount(structures[is_inside], minlength=len(self._weights))

    def _compute_gains(self, offsets: np.ndarray, is_active: np.ndarray, is_shared: bool) -> np.ndarray:
        """Return the Dice gain of each active structure at `offsets`. With `is_shared`, each gets the mean gain."""
        is_selected = is_active[self._structures]
        structures = self._structures[is_selected]
        points = self._points.compress(is_selected, 1) + offsets.T.take(structures, 1)
        gains = self._compute_dice(points, structures) - self._initial_dice
        return np.full_like(gains, gains.mean()) if is_shared else gains

    def _search_offsets(self, starts: np.ndarray, is_shared: bool) -> np.ndarray:
        """Run a coordinate ascent on the Dice of each structure, from the better one of `starts` and zero."""
        is_any = np.ones(len(starts), bool)
        gains = self._compute_gains(starts, is_any, is_shared)
        offsets = np.where(gains[:, None] > 0, starts, 0)
        gains = gains.clip(0)
        step_sizes = (tuple(np.maximum(length // self._spacing, 1).astype(int)) for length in STEP_LENGTHS_MM)
        for sizes in dict.fromkeys(step_sizes):
            is_active = is_any
            for _ in range(MAX_SEARCH_STEP_COUNT):
                previous_gains = gains
                for step in (*np.diag(sizes), *-np.diag(sizes)):
                    trial_gains = self._compute_gains(offsets + step, is_active, is_shared)
                    is_better = is_active & (trial_gains > gains)
                    offsets[is_better] += step
                    gains = np.where(is_better, trial_gains, gains)
                is_active = gains > previous_gains
                if not is_active.any():
                    break
        return offsets

    def find_offsets(self, starts: np.ndarray, is_shared: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Find the translation of each label that maximizes its Dice.

        Args:
            starts: An estimate of each translation in voxels, of shape (structures, 3).
            is_shared: Whether all labels move together. The rows of `starts` must then be equal.

        Returns:
            The translations in voxels, and each structure's Dice gain.
        """
        offsets = self._search_offsets(np.rint(starts).astype(int), is_shared)
        return offsets, self._compute_gains(offsets, np.ones(len(offsets), bool), is_shared=False)

    def find_flip(self) -> tuple[np.ndarray, np.ndarray]:
        """Return whether the best flip of the entire label map reverses each axis, and each structure's Dice gain."""
        flips = np.array(list(product([False, True], repeat=3)))
        mirrored_points = self._shape[:, None] - 1 - self._points
        dice = np.array(
            [
                self._compute_dice(np.where(flip[:, None], mirrored_points, self._points), self._structures)
                for flip in flips
            ]
        )
        best_index = dice.sum(1).argmax()
        return flips[best_index], dice[best_index] - self._initial_dice
