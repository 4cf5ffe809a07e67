"""The scores of objects for each case, and their means."""

from collections.abc import Collection
from statistics import fmean
from typing import Any

import numpy as np

from segwright.data.objects import FILLED
from segwright.metrics.intervals import bootstrap
from segwright.metrics.objects import THRESHOLDS, Contingency

TITLES = {
    "accuracy_50": "Accuracy at IoU 0.5",
    "accuracy_75": "Accuracy at IoU 0.75",
    "accuracy": "Accuracy, mean of IoU 0.5 to 0.95",
    "ap75": "AP75",
    "adapted_rand_error": "Adapted Rand error",
    "voi_split": "VOI split",
    "voi_merge": "VOI merge",
}
Row = dict[str, Any]


def score_objects(table: Contingency) -> Row:
    (true, predicted), (split, merge) = table.counts, table.variation_of_information()
    return {
        "true": true,
        "predicted": predicted,
        "matched": {f"{threshold:g}": table.matches(threshold) for threshold in THRESHOLDS},
        "filled": float(table.true_sizes[1:].sum() / max(table.voxels.sum(), 1)),
        "accuracy_50": table.accuracy(0.5),
        "accuracy_75": table.accuracy(0.75),
        "accuracy": fmean(table.accuracy(threshold) or 0 for threshold in THRESHOLDS) if true + predicted else None,
        "ap75": table.average_precision(),
        "adapted_rand_error": table.adapted_rand_error(),
        "voi_split": split,
        "voi_merge": merge,
    }


def summarise_objects(rows: Collection[Row]) -> Row:
    """Means over the cases that have a score. `headline` names the one that suits these objects."""
    table = np.array([[row[key] for key in TITLES] for row in rows], float)
    means = (float(np.nanmean(column)) if np.isfinite(column).any() else None for column in table.T)
    counts = {key: sum(row[key] for row in rows) for key in ("true", "predicted")}
    matched = {key: sum(row["matched"][key] for row in rows) for key in next(iter(rows))["matched"]}
    return {
        "headline": "adapted_rand_error" if np.median([row["filled"] for row in rows]) > FILLED else "accuracy_50",
        **dict(zip(TITLES, means, strict=True)),
        "intervals": dict(zip(TITLES, bootstrap(table)[0], strict=True)),
        **counts,
        "matched": matched,
    }


def goodness(row: Row, headline: str) -> float | None:
    """From 0 to 1, where more is better."""
    return row[headline] if row[headline] is None or headline == "accuracy_50" else 1 - row[headline]
