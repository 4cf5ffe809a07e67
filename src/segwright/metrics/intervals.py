"""Bootstrap intervals over cases. They show the luck of the cases, not that of training."""

import numpy as np

from segwright.volumes.box import Array

Interval = list[float] | None
_DRAWS = 2000


def bootstrap(scores: Array) -> tuple[list[Interval], Interval]:
    """95% percentile intervals for each column's mean, and for the mean of those. None for fewer than two cases.

    `scores` has a row for each case, with NaN where there is none.
    """
    known, cases = np.isfinite(scores), len(scores)
    if cases < 2 or not known.any():
        return [None] * scores.shape[1], None
    weights = np.random.default_rng(0).multinomial(cases, np.full(cases, 1 / cases), _DRAWS).astype(float)
    with np.errstate(invalid="ignore"):  # a draw may hold no case of a class
        means = (weights @ np.where(known, scores, 0)) / (weights @ known)
        overall = np.nansum(means, 1) / np.isfinite(means).sum(1)

    def interval(draws: Array, count: int) -> Interval:
        return np.percentile(draws[np.isfinite(draws)], [2.5, 97.5]).tolist() if count > 1 else None

    return list(map(interval, means.T, known.sum(0))), interval(overall, known.any(1).sum())
