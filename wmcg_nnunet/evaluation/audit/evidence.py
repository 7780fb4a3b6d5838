"""Scores each possible fault against what is usual for its structure. Scores are robust z-scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from wmcg_nnunet.evaluation.audit import baselines
from wmcg_nnunet.evaluation.audit.measurement import DIRECTIONS, Measurements

AXIS_NAMES = ("left-right", "anterior-posterior", "superior-inferior")
RELIABLE_DICE = 0.5  # the model's evidence on a structure has less weight if it rarely reaches this
MAX_UNFOUND_DICE = 0.2
MIN_FOUND_VOLUME_RATIO = 0.25  # of the structure's usual predicted volume
CONFIRMED_MISSING_Z = 16  # for a predicted structure that is labeled in all comparable cases
UNCONFIRMED_MISSING_Z = 5  # the same for a structure that is not predicted
MIN_IMPROVED_RATIO = 2 / 3  # of a case's structures, weighted by their Dice after a correction of all of them
MIN_FLAT_END_RATIO = 0.5
MIN_END_RATIO_SPREAD = 0.1
MIN_LOG_VOLUME_SPREAD = 0.15
MAX_USUAL_LAYOUT_Z = 5  # of a label's position and volume together
MIN_CENTER_SPREAD_RATIO = 0.2  # of the edge of a cube with the structure's volume
MIN_PEER_COUNT = 5  # of structures in a case, or of cases with a structure, for a median that a fault does not affect


class Cause(StrEnum):
    SWAPPED = "swapped"
    SHIFTED = "shifted"
    MISSING = "missing"
    CUT_SHORT = "cut short"
    FLIPPED = "flipped"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Hypothesis:
    """A possible fault of one case."""

    cause: Cause
    structures: tuple[int, ...]  # the most affected one first
    z_score: float
    gain: float  # of correcting it: the sum over `structures` of the increase in Dice
    details: str
    is_whole_case: bool = False


def _format_shift(shift_mm: np.ndarray) -> str:
    """Return, for example, "6 mm left, 3 mm superior"."""
    parts = [
        f"{abs(length):.3g} mm {DIRECTIONS[2 * axis + int(length > 0)]}"
        for axis, length in enumerate(shift_mm.round(1))
        if length
    ]
    return ", ".join(parts)


class Evidence:
    """The z-scores of every fault in every case. Arrays have the shape (cases, structures) unless noted.

    Args:
        measured: The stacked measurements of all cases.
        names: The name of each structure.
    """

    def __init__(self, measured: Measurements, names: list[str]) -> None:
        self.measured = measured
        self.names = names
        self._is_labeled = measured.label_ml > 0
        self._is_complete = ~measured.has_ignored_voxels[:, None]
        labeled_dice = self._select_labeled(measured.dice)
        self.usual_dice = baselines.compute_median(labeled_dice)  # of shape (structures,)
        self._reliability = (baselines.compute_upper_quantile(labeled_dice) / RELIABLE_DICE).clip(max=1)
        # The worse a model is on a structure, and the fewer voxels that has, the more its errors resemble faults.
        voxel_counts = (measured.label_ml + measured.predicted_ml) / measured.voxel_ml[:, None]
        self._min_spread = np.hypot(0.01 + 0.1 * (1 - self.usual_dice), 0.5 / np.sqrt(voxel_counts + 1))
        self._deficit_z = baselines.compute_z_scores(-labeled_dice, 2 * self._min_spread)
        # In a scan on which the model fails, many structures would otherwise seem to have a fault of their own.
        has_peers = self._is_labeled.sum(1) >= MIN_PEER_COUNT
        case_deficit_z = has_peers * baselines.compute_median(self._select_labeled(self._deficit_z), axis=1)
        self._weights = self._reliability / np.hypot(1, case_deficit_z)[:, None]

        self._shift_z = self._score_shifts()
        self._cut_z = self._score_cuts()  # with a last axis of directions
        self._swap_z = self._score_swaps()
        self._missing_z = self._score_missing_labels()
        self._case_shift_z = self._score_case_gains(measured.case_shift_gain, 2)  # of shape (cases,)
        self._flip_z = self._score_case_gains(measured.flip_gain, min(2, len(names)))
        self._layout, self._usual_layout, self._layout_spread = self._compute_layout()

    def _select_labeled(self, values: np.ndarray) -> np.ndarray:
        return np.where(self._is_labeled, values, np.nan)

    @staticmethod
    def _compute_fit(corrected_dice: np.ndarray, usual_dice: np.ndarray) -> np.ndarray:
        """Return 1 if a correction restores the usual Dice, and less if it explains only a part of the deficit."""
        return (corrected_dice / np.maximum(usual_dice, MAX_UNFOUND_DICE)).clip(0, 1) ** 2

    def _score_shifts(self) -> np.ndarray:
        gains = self.measured.shift_gain
        z_scores = baselines.compute_z_scores(self._select_labeled(gains), self._min_spread)
        return z_scores * self._weights * self._compute_fit(self.measured.dice + gains, self.usual_dice)

    def _score_cuts(self) -> np.ndarray:
        """Combine two signs: the prediction continues beyond a flat end, and that end is usually not flat."""
        ratios = self.measured.end_area_ratio
        gains = np.where(self._is_labeled[..., None], self.measured.cut_gain, np.nan)
        flatness = np.nan_to_num(ratios / MIN_FLAT_END_RATIO).clip(max=1)
        gain_z = baselines.compute_z_scores(gains, self._min_spread[..., None]) * self._weights[..., None] * flatness
        ratio_z = baselines.compute_z_scores(ratios, MIN_END_RATIO_SPREAD) * self._is_complete[..., None]
        return (gain_z + ratio_z) / np.sqrt(2)

    def _score_swaps(self) -> np.ndarray:
        partners = self.measured.swap_partner
        gains = self.measured.swap_gain
        min_spread = np.hypot(self._min_spread, np.take_along_axis(self._min_spread, partners, 1))
        z_scores = baselines.compute_z_scores(np.where(self.measured.is_drawn, gains, np.nan), min_spread)
        # A single kidney with the label of the other side is a swap with an absent structure.
        expected_dice = self._is_labeled * self.usual_dice
        corrected_dice = self.measured.dice + np.take_along_axis(self.measured.dice, partners, 1) + gains
        fit = self._compute_fit(corrected_dice, expected_dice + np.take_along_axis(expected_dice, partners, 1))
        return z_scores * np.maximum(self._reliability, self._reliability[partners]) * fit

    def _score_missing_labels(self) -> np.ndarray:
        """Score an absent label by how many of the cases with a similar prediction have it."""
        predicted_ml = self.measured.predicted_ml
        usual_ml = baselines.compute_median(np.where(predicted_ml > 0, self._select_labeled(predicted_ml), np.nan))
        volume_ratios = np.divide(predicted_ml, usual_ml, out=np.zeros_like(predicted_ml), where=usual_ml > 0)
        is_found = volume_ratios >= MIN_FOUND_VOLUME_RATIO
        confirmation = is_found * volume_ratios.clip(max=1) * self._reliability
        max_z = UNCONFIRMED_MISSING_Z + (CONFIRMED_MISSING_Z - UNCONFIRMED_MISSING_Z) * confirmation
        z_scores = np.zeros_like(predicted_ml)
        for is_similar in (is_found, ~is_found & self._is_complete & self.measured.is_drawn):
            labeled_ratio = (is_similar & self._is_labeled).sum(0) / np.maximum(is_similar.sum(0), 1)
            z_scores += (is_similar & ~self._is_labeled) * max_z * labeled_ratio**2
        return z_scores

    def _score_case_gains(self, gains: np.ndarray, min_improved_count: int) -> np.ndarray:
        """Score a correction of all labels together, which must improve most of the structures that it matches."""
        counts = np.maximum(self._is_labeled.sum(1), 1)
        mean_gains = gains.sum(1) / counts
        min_spread = (self._is_labeled * self._min_spread).sum(1) / counts**1.5
        z_scores = baselines.compute_z_scores(mean_gains, np.maximum(min_spread, 0.01))
        corrected_dice = self.measured.dice + gains
        is_improved = gains > 0
        is_majority = (corrected_dice * is_improved).sum(1) > MIN_IMPROVED_RATIO * corrected_dice.sum(1)
        fit = self._compute_fit(corrected_dice.sum(1), (self._is_labeled * self.usual_dice).sum(1))
        return z_scores * is_majority * (is_improved.sum(1) >= min_improved_count) * fit

    def _compute_layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each label's relative center and log volume, and their median and spread by structure."""
        is_usable = self._is_labeled & self._is_complete
        is_usable &= is_usable.sum(0) >= MIN_PEER_COUNT
        label_ml = np.where(is_usable, self.measured.label_ml, np.nan)
        centers = baselines.remove_case_offsets(np.where(is_usable[..., None], self.measured.centroid_mm, np.nan))
        layout = np.dstack([centers, np.log(label_ml)])
        min_center_spread = MIN_CENTER_SPREAD_RATIO * np.cbrt(1000 * baselines.compute_median(label_ml))
        min_spread = np.column_stack([*[min_center_spread] * 3, np.full(len(self.names), MIN_LOG_VOLUME_SPREAD)])
        return layout, baselines.compute_median(layout), baselines.compute_spread(layout, min_spread)

    def _list_layout_hypotheses(self, case: int) -> Iterator[Hypothesis]:
        """Yield the faults that the labels alone suggest, for the structures that the model does not confirm."""
        layout = self._layout[case]
        unconfirmed = np.flatnonzero(np.isfinite(layout[:, 0]) & (self.measured.dice[case] < MAX_UNFOUND_DICE))
        residuals = layout[unconfirmed, None] - self._usual_layout[unconfirmed]
        distances = np.linalg.norm(residuals / self._layout_spread[unconfirmed], axis=-1)  # label by structure
        improvements = np.where(distances < MAX_USUAL_LAYOUT_Z, distances.diagonal()[:, None] - distances, 0)
        swap_z = np.minimum(improvements, improvements.T)
        for first, second in np.argwhere(np.triu(swap_z) > 0):
            pair = int(unconfirmed[first]), int(unconfirmed[second])
            details = f"{self._join_names(pair)} each have the usual position and volume of the other."
            # The gain is unknown, and is assumed to restore the usual Dice.
            gain = max(self.usual_dice[list(pair)].sum(), RELIABLE_DICE)
            yield Hypothesis(Cause.SWAPPED, pair, swap_z[first, second], gain, details)
        for index, structure in enumerate(unconfirmed.tolist()):
            z_scores = residuals[index, index] / self._layout_spread[structure]
            z_score = (np.linalg.norm(z_scores[:3]) - abs(z_scores[3])) * (1 - self._reliability[structure]) / 2
            details = f"The label lies {_format_shift(residuals[index, index, :3])} of its usual position."
            yield Hypothesis(Cause.SHIFTED, (structure,), z_score, 0, details)

    def _join_names(self, structures: tuple[int, ...]) -> str:
        return " and ".join(self.names[structure] for structure in sorted(structures))

    def _list_case_hypotheses(self, case: int) -> Iterator[Hypothesis]:
        measured = self.measured
        axis_names = " and ".join(np.compress(measured.flipped_axes[case], AXIS_NAMES))
        shift = _format_shift(measured.case_shift_mm[case])
        corrections = (
            (Cause.FLIPPED, self._flip_z, measured.flip_gain, f"are flipped {axis_names}"),
            (Cause.SHIFTED, self._case_shift_z, measured.case_shift_gain, f"lie {shift} of the prediction"),
        )
        labeled = np.flatnonzero(self._is_labeled[case])
        missing = np.flatnonzero(self._missing_z[case] > UNCONFIRMED_MISSING_Z / 2)
        if len(missing) > max(len(labeled), 2):
            structures = tuple(missing[np.argsort(-self._missing_z[case, missing], kind="stable")].tolist())
            details = f"The case lacks {len(missing)} labels that most cases have, and has {len(labeled)}."
            z_score = self._missing_z[case].max()
            yield Hypothesis(Cause.MISSING, structures, z_score, np.inf, details, is_whole_case=True)
        for cause, z_scores, gains, description in corrections:
            if z_scores[case] > 0:
                structures = tuple(labeled[np.argsort(-gains[case, labeled], kind="stable")].tolist())
                dice = measured.dice[case, labeled].mean()
                details = (
                    f"All labels of the case {description}. Correcting that raises their mean Dice from {dice:.2f} to "
                    f"{dice + gains[case, labeled].mean():.2f}."
                )
                yield Hypothesis(cause, structures, z_scores[case], gains[case].sum(), details, is_whole_case=True)

    def _list_structure_hypotheses(self, case: int, structure: int, min_z: float) -> Iterator[Hypothesis]:
        measured = self.measured
        index = case, structure
        dice = measured.dice[index]
        if self._swap_z[index] > min_z:
            pair = structure, int(measured.swap_partner[index])
            gain = measured.swap_gain[index]
            pair_dice = measured.dice[case, list(pair)].mean()
            details = (
                f"Swapping {self._join_names(pair)} raises their mean Dice from {pair_dice:.2f} to "
                f"{pair_dice + gain / 2:.2f}."
            )
            yield Hypothesis(Cause.SWAPPED, pair, self._swap_z[index], gain, details)
        if self._missing_z[index] > min_z:
            case_counts = self._is_labeled[:, structure].sum(), measured.is_drawn[:, structure].sum()
            details = "The label is absent, but {} of {} cases have it.".format(*case_counts)
            if measured.predicted_ml[index]:
                details += f" The model finds {measured.predicted_ml[index]:.4g} mL."
            # A swap with an absent label also restores the usual Dice, and must take precedence.
            yield Hypothesis(Cause.MISSING, (structure,), self._missing_z[index], 0, details)
        if self._shift_z[index] > min_z:
            gain = measured.shift_gain[index]
            details = (
                f"The label lies {_format_shift(measured.shift_mm[index])} of the prediction. Aligning them raises "
                f"Dice from {dice:.2f} to {min(dice + gain, 1):.2f}."
            )
            yield Hypothesis(Cause.SHIFTED, (structure,), self._shift_z[index], gain, details)
        direction = int(self._cut_z[index].argmax())
        if self._cut_z[index][direction] > min_z:
            gain = measured.cut_gain[index][direction]
            details = (
                f"The label's {DIRECTIONS[direction]} end is flat, with "
                f"{measured.end_area_ratio[index][direction]:.0%} of its largest cross-section."
            )
            if gain >= 0.01:
                details += (
                    f" The prediction continues; without that part, Dice rises from {dice:.2f} to {dice + gain:.2f}."
                )
            yield Hypothesis(Cause.CUT_SHORT, (structure,), self._cut_z[index][direction], gain, details)
        # The root keeps the model's own failures, which have a heavy tail, below the faults with a specific cause.
        if (z_score := np.sqrt(self._deficit_z[index])) > min_z:
            details = f"Dice is {dice:.2f}, and usually {self.usual_dice[structure]:.2f}."
            yield Hypothesis(Cause.UNEXPLAINED, (structure,), z_score, -np.inf, details)

    def list_hypotheses(self, case: int, min_z: float) -> list[Hypothesis]:
        """Return the faults of the case with the index `case` whose z-score exceeds `min_z`."""
        hypotheses = [*self._list_case_hypotheses(case), *self._list_layout_hypotheses(case)]
        for structure in range(len(self.names)):
            hypotheses += self._list_structure_hypotheses(case, structure, min_z)
        return [hypothesis for hypothesis in hypotheses if hypothesis.z_score > min_z]
