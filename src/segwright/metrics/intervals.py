"""Bootstrap intervals over cases. They show the luck of the cases, not that of training."""

import numpy as np

from segwright.volumes.box import Array

Interval = list[float] | None
FEWEST_CASES = 5
"""With fewer, an interval or a correlation would only mislead."""

_DRAWS = 2000


def bootstrap(scores: Array) -> tuple[list[Interval], Interval]:
    """95% percentile intervals for each column's mean, and for the mean of those. None for too few cases.

    `scores` has a row for each case, with NaN where there is none.
    """
    known, cases = np.isfinite(scores), len(scores)
    if cases < FEWEST_CASES or not known.any():
        return [None] * scores.shape[1], None
    weights = np.random.default_rng(0).multinomial(cases, np.full(cases, 1 / cases), _DRAWS).astype(float)
    with np.errstate(invalid="ignore"):  # a draw may hold no case of a class
        means = (weights @ np.where(known, scores, 0)) / (weights @ known)
        overall = np.nansum(means, 1) / np.isfinite(means).sum(1)

    def interval(draws: Array, count: int) -> Interval:
        return np.percentile(draws[np.isfinite(draws)], [2.5, 97.5]).tolist() if count >= FEWEST_CASES else None

    return list(map(interval, means.T, known.sum(0))), interval(overall, known.any(1).sum())


def rank_correlation(pairs: Array) -> float | None:
    """Spearman's, for two columns. None for too few rows, or a column of one value."""
    ranks = [(np.searchsorted(np.sort(c), c) + np.searchsorted(np.sort(c), c, "right")) / 2 for c in pairs.T]
    return float(np.corrcoef(ranks)[0, 1]) if len(pairs) >= FEWEST_CASES and min(map(np.ptp, ranks)) > 0 else None
