"""Bootstrap confidence intervals over cases. They reflect the choice of cases, not the randomness of training."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from segwright.volumes.box import Array

Interval = list[float] | None
Measures = dict[str | tuple[str, str], Array]
"""A value for each bootstrap sample, by the measure's key, or for a measure of one class by (class, key)."""
MIN_INTERVAL_CASES = 5  # with fewer, an interval or a correlation would only mislead
_MIN_CASES_TO_COMPARE = 6  # with five, even a win in every case happens by chance once in sixteen times
BOOTSTRAP_SAMPLES = 2000
_BATCHES = 10  # for measures other than means, which cost more time and memory
_SAMPLES_PER_BATCH = 50


def _sample_weights(rng: np.random.Generator, cases: int, samples: int) -> Array:
    """Return how often each case occurs in each bootstrap sample, with the shape (samples, cases)."""
    return rng.multinomial(cases, np.full(cases, 1 / cases), samples).astype(float)


def percentile_interval(samples: Array) -> Interval:
    """Return the range of the middle 95% of the finite values, or None if there are none."""
    finite = samples[np.isfinite(samples)]
    return np.percentile(finite, [2.5, 97.5]).tolist() if len(finite) else None


def bootstrap(scores: Array, patients: Sequence[str] = ()) -> tuple[list[Interval], Interval]:
    """Return a 95% interval for each column's mean, and for the mean of the means. Too few cases give None.

    `scores` has a row for each case, with NaN where it has no score. A patient's cases are resampled together.
    """
    finite = np.isfinite(scores)
    numbers: dict[object, int] = {}
    groups = np.array([numbers.setdefault(patient, len(numbers)) for patient in patients or range(len(scores))])
    weights = _sample_weights(np.random.default_rng(0), len(numbers), BOOTSTRAP_SAMPLES)[:, groups]
    with np.errstate(invalid="ignore"):  # a sample may contain no case of a class
        means = (weights @ np.where(finite, scores, 0)) / (weights @ finite)
        overall = np.nansum(means, 1) / np.isfinite(means).sum(1)

    def interval(samples: Array, is_scored: Array) -> Interval:
        return percentile_interval(samples) if len(set(groups[is_scored])) >= MIN_INTERVAL_CASES else None

    return list(map(interval, means.T, finite.T)), interval(overall, finite.sum(1) > 0)


def resample(measure: Callable[[Sequence[Any], Array], Measures], cases: Sequence[Any]) -> Measures:
    """Return each measure on the original cases, followed by its value in each bootstrap sample.

    `measure` takes the cases and weights of shape (samples, cases). Too few cases get no samples. Any two sets of
    equally many cases get the same samples, so their differences are paired.
    """
    batches = [np.ones((1, len(cases)))]
    if len(cases) >= MIN_INTERVAL_CASES:
        rng = np.random.default_rng(0)
        batches += [_sample_weights(rng, len(cases), _SAMPLES_PER_BATCH) for _ in range(_BATCHES)]
    with np.errstate(invalid="ignore"):  # a sample may contain no case of a class
        results = [measure(cases, weights) for weights in batches]
    return {key: np.concatenate([result[key] for result in results]) for key in results[0]}


def mean_of_finite(values: Sequence[Array], samples: int) -> Array:
    """Return for each sample the mean of the arrays' finite values, or NaN if there are none."""
    table = np.reshape(values, (-1, samples))
    return np.nansum(table, 0) / np.isfinite(table).sum(0)


def rank_correlation(pairs: Array) -> float | None:
    """Return Spearman's correlation of two columns, or None for too few rows or a constant column."""
    ranks = [(np.searchsorted(np.sort(c), c) + np.searchsorted(np.sort(c), c, "right")) / 2 for c in pairs.T]
    return float(np.corrcoef(ranks)[0, 1]) if len(pairs) >= MIN_INTERVAL_CASES and min(map(np.ptp, ranks)) > 0 else None


def judge_difference(cases: int, interval: Interval, *, lower_is_better: bool = False) -> str:
    """Return a sentence that says which predictions are better, from the interval of (first - other)."""
    if cases < _MIN_CASES_TO_COMPARE or not interval:
        return f"{cases} case(s) are too few to tell the two apart."
    if interval[0] <= 0 <= interval[1]:
        return "These cases do not tell the two apart: the interval holds 0."
    return f"The {'first' if (interval[0] > 0) != lower_is_better else 'other'} predictions are better on these cases."
