"""What is usual in a fold's training cases. Checkpoints store it, without any case's name."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from wmcg_nnunet.inference.review.features import Features

RECORD_KEY = "training_statistics"
MIN_CASE_COUNT = 5
# For normally distributed measurements, the probability that a usual scan exceeds any limit.
FALSE_ALARM_PROBABILITY = 0.01
# Lower limits of a standard deviation, so that a small difference from very uniform cases is not unusual.
MIN_INTENSITY_DEVIATION = 0.05  # in the network's normalized units
MIN_MEAN_DEVIATION = 0.1  # in the same units
MIN_LOG_VOLUME_DEVIATION = 0.15
MIN_SIDE_SCORE = 4.0  # a structure lies to one side of another if their distance is this many standard deviations


@dataclass
class Distribution:
    """The arrays have one entry per measurement, which is NaN if fewer than MIN_CASE_COUNT cases have it."""

    mean: np.ndarray
    deviation: np.ndarray
    tolerance: np.ndarray  # the largest usual distance from `mean`

    @classmethod
    def fit(cls, samples: np.ndarray, min_deviation: float, test_count: int) -> Self:
        """The tolerance is Student's prediction interval, with Bonferroni's correction for `test_count` tests."""
        counts = np.isfinite(samples).sum(0)
        counts = np.where(counts < MIN_CASE_COUNT, np.nan, counts)
        mean = np.nansum(samples, 0) / counts
        deviation = np.sqrt(np.nansum((samples - mean) ** 2, 0) / (counts - 1))
        factor = stdtrit(counts - 1, 1 - FALSE_ALARM_PROBABILITY / (2 * test_count)) * np.sqrt(1 + 1 / counts)
        return cls(mean, deviation, factor * deviation.clip(min_deviation))

    def compute_excess(self, values: np.ndarray) -> np.ndarray:
        """Return the signed distance of `values` from the mean, in tolerances. It is 0 where either is missing."""
        return np.nan_to_num((values - self.mean) / self.tolerance)


def compute_log_volumes(volumes_ml: np.ndarray) -> np.ndarray:
    return np.log(np.where(volumes_ml > 0, volumes_ml, np.nan))


def _find_sides(positions: np.ndarray) -> np.ndarray:
    """Return whether structure i always lies to the right of structure j, from `positions` (cases, structures)."""
    distances = Distribution.fit(positions[:, :, None] - positions[:, None], 0, 1)
    return distances.mean > MIN_SIDE_SCORE * distances.deviation


def _encode(array: np.ndarray) -> list:
    return np.where(np.isnan(array), None, array.round(4)).tolist()  # type: ignore[call-overload]


@dataclass
class TrainingStatistics:
    intensities: Distribution
    log_volumes: Distribution
    means: Distribution
    min_extent_mm: np.ndarray
    absence_rates: np.ndarray
    max_component_counts: np.ndarray
    right_direction: np.ndarray  # the patient's right on the network's grid, or zeros if the orientation is unknown
    is_right_of: np.ndarray  # (structures, structures)

    @classmethod
    def fit(cls, cases: Sequence[Features], right_direction: np.ndarray) -> Self:
        """A structure that was not drawn in a case has the volume NaN there."""
        stacked = Features(*(np.array([getattr(case, field.name) for case in cases]) for field in fields(Features)))
        test_count = cases[0].intensities.size + cases[0].volumes_ml.size + cases[0].means.size
        is_absent = np.where(np.isnan(stacked.volumes_ml), np.nan, stacked.volumes_ml == 0)
        component_counts = np.fmax.reduce(stacked.component_counts)
        log_volumes = Distribution.fit(compute_log_volumes(stacked.volumes_ml), MIN_LOG_VOLUME_DEVIATION, test_count)
        return cls(
            intensities=Distribution.fit(stacked.intensities, MIN_INTENSITY_DEVIATION, test_count),
            log_volumes=log_volumes,
            means=Distribution.fit(stacked.means, MIN_MEAN_DEVIATION, test_count),
            min_extent_mm=stacked.extent_mm.min(0),
            absence_rates=Distribution.fit(is_absent, 0, 1).mean,
            max_component_counts=np.where(np.isnan(log_volumes.mean), np.nan, component_counts),
            right_direction=right_direction,
            is_right_of=_find_sides(stacked.centroids_mm @ right_direction),
        )

    def to_record(self) -> dict[str, Any]:
        """Return the statistics as plain lists, with None for NaN."""
        record: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Distribution):
                record[name] = [_encode(array) for array in vars(value).values()]
            elif value.dtype == bool:
                record[name] = ["".join(map(str, row)) for row in value.astype(int).tolist()]
            else:
                record[name] = _encode(value)
        return record

    @classmethod
    def from_records(cls, records: Sequence[dict[str, Any]]) -> Self:
        """Combine the results of `to_record` for the folds of one model."""
        values: dict[str, Any] = {}
        for field in fields(cls):
            entries = [record[field.name] for record in records]
            if field.name == "is_right_of":
                values[field.name] = (np.array([list(map(list, rows)) for rows in entries]) == "1").all(0)
                continue
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the mean of no value is NaN
                mean = np.nanmean(np.array(entries, float), 0)
            values[field.name] = Distribution(*mean) if field.type is Distribution else mean
        return cls(**values)
