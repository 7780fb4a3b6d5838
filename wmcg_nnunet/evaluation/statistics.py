"""Means, bootstrap intervals and paired tests over cases.

A score table has the shape (cases, labels), and is NaN where a label has no score.
"""

from functools import lru_cache
from typing import TypedDict

import numpy as np
from scipy.stats import wilcoxon

RESAMPLE_COUNT = 4000
MIN_CASE_COUNT = 5  # with fewer, a bootstrap interval is little more than the range of the cases


class Estimate(TypedDict):
    """A mean over cases, with its 95% bootstrap interval."""

    mean: float | None  # None if no case has a score
    low: float | None  # None, like `high`, with fewer than MIN_CASE_COUNT cases
    high: float | None
    cases: int


def _drop_unscored_cases(table: np.ndarray) -> np.ndarray:
    return table[~np.isnan(table).all(1)]


def compute_mean_of_labels(table: np.ndarray) -> np.ndarray:
    """Average a table of shape (..., cases, labels) over the cases and then over the labels, skipping NaN."""
    case_counts = (~np.isnan(table)).sum(-2)
    label_means = np.nansum(table, -2) / case_counts.clip(1)
    return label_means.sum(-1) / (case_counts > 0).sum(-1)


@lru_cache(maxsize=128)  # each label can have its own number of cases
def _draw_resample_counts(case_count: int) -> np.ndarray:
    """Return how often each bootstrap resample contains each case, with shape (resamples, cases)."""
    indices = np.random.default_rng(0).integers(case_count, size=(RESAMPLE_COUNT, case_count))
    indices += case_count * np.arange(RESAMPLE_COUNT)[:, None]
    return np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape).astype(np.uint8)


def compute_mean_with_interval(table: np.ndarray) -> Estimate:
    """Return `compute_mean_of_labels(table)` with its 95% percentile bootstrap interval over the cases."""
    table = _drop_unscored_cases(table)
    case_count = len(table)
    mean = float(compute_mean_of_labels(table)) if case_count else None
    if case_count < MIN_CASE_COUNT:
        return Estimate(mean=mean, low=None, high=None, cases=case_count)
    # SciPy's bootstrap copies the table for each resample, which takes minutes in a report with 100 labels.
    weights = _draw_resample_counts(case_count).astype(float)
    case_counts = weights @ ~np.isnan(table)
    label_means = weights @ np.nan_to_num(table) / case_counts.clip(1)
    low, high = np.percentile(label_means.sum(1) / (case_counts > 0).sum(1), [2.5, 97.5])
    return Estimate(mean=mean, low=float(low), high=float(high), cases=case_count)


def compute_standard_deviation(table: np.ndarray) -> float | None:
    """Return the sample standard deviation of the cases' means over their labels, or None with fewer than two cases."""
    case_means = np.nanmean(_drop_unscored_cases(table), 1)
    return float(case_means.std(ddof=1)) if len(case_means) > 1 else None


def fill_true_negatives(tables: np.ndarray, perfect_score: float = 1.0) -> np.ndarray:
    """Give all of (..., cases, labels) the same scored cells, so that a difference of means is the mean difference.

    NaN is an absent label that was not predicted. It becomes `perfect_score` where another table has a false positive.
    """
    is_missing = np.isnan(tables)
    is_scored = ~is_missing.all(tuple(range(tables.ndim - 2)))
    return np.where(is_missing & is_scored, perfect_score, tables)


def subtract_rounded(minuend: float, subtrahend: float, digit_count: int) -> float:
    """Return the difference of two numbers as they are printed, so that a table's figures add up."""
    return round(minuend, digit_count) - round(subtrahend, digit_count)


def compute_wilcoxon_p(differences: np.ndarray) -> float | None:
    """Test each case's contribution to `compute_mean_of_labels(differences)`, two-sided.

    Unweighted case means can have the opposite sign where the labels have different numbers of cases.
    """
    is_scored = ~np.isnan(differences)
    if np.count_nonzero(is_scored.any(1)) < MIN_CASE_COUNT:
        return None
    case_counts = is_scored.sum(0)
    weights = case_counts.max() / case_counts.clip(1)
    contributions = np.nansum(differences * weights, 1)[is_scored.any(1)]
    return float(wilcoxon(contributions).pvalue) if contributions.any() else 1.0


def apply_holm_correction(p_values: list[float]) -> list[float]:
    """Return the Holm-adjusted p-values, in the order of `p_values`."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def format_interval(estimate: Estimate, format_spec: str, with_interval: bool = True) -> str:
    """Format `estimate` as "mean [low, high]", with a `format_spec` such as "+.3f"."""
    if estimate["mean"] is None:
        return "–"
    text = f"{estimate['mean']:{format_spec}}"
    if with_interval and estimate["low"] is not None:
        text += f" [{estimate['low']:{format_spec}}, {estimate['high']:{format_spec}}]"
    return text
