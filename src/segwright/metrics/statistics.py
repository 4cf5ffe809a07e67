"""Describe each score's distribution over the cases, and test two sets of predictions against each other."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from segwright.metrics.intervals import bootstrap
from segwright.volumes.box import Array

Columns = Mapping[str, Mapping[str, Sequence[float | None]]]
"""By class and then by score, a value for each case, or None where the case has none."""
Statistics = dict[str, dict[str, dict[str, Any]]]
"""By class and then by score, some named figures."""


def describe_columns(columns: Columns, patients: Sequence[str]) -> Statistics:
    """Return each score's mean, sample standard deviation, quartiles, and the mean's interval over `patients`."""
    described: Statistics = {}
    for name, by_score in columns.items():
        table = np.array(list(by_score.values()), float).T
        intervals, _ = bootstrap(table, patients)
        described[name] = {}
        for score, column, interval in zip(by_score, table.T, intervals, strict=True):
            values = column[np.isfinite(column)]
            if len(values):
                q1, median, q3 = np.percentile(values, [25, 50, 75]).tolist()
                sd = float(values.std(ddof=1)) if len(values) > 1 else None
                figures = {"cases": len(values), "mean": float(values.mean()), "sd": sd}
                described[name][score] = figures | {"median": median, "q1": q1, "q3": q3, "interval": interval}
    return described


def compare_columns(first: Columns, other: Columns, patients: Sequence[str]) -> Statistics:
    """Return each score's paired difference, with Wilcoxon's test over patients and Holm's correction over classes."""
    compared: Statistics = {}
    for name in (name for name in first if name in other):
        scores = [score for score in first[name] if score in other[name]]
        table = (
            np.array([first[name][s] for s in scores], float).T - np.array([other[name][s] for s in scores], float).T
        )
        compared[name] = {}
        for score, column, interval in zip(scores, table.T, bootstrap(table, patients)[0], strict=True):
            is_paired = np.isfinite(column)
            if is_paired.any():
                p = _test_by_patient(column[is_paired], np.array(patients)[is_paired])
                difference = float(column[is_paired].mean())
                compared[name][score] = {
                    "cases": int(is_paired.sum()),
                    "difference": difference,
                    "interval": interval,
                    "p": p,
                }
    for score in {score for rows in compared.values() for score in rows}:
        rows = sorted((rows[score] for rows in compared.values() if score in rows), key=lambda row: row["p"])
        corrected = np.maximum.accumulate([row["p"] * (len(rows) - rank) for rank, row in enumerate(rows)])
        for row, p in zip(rows, corrected.clip(max=1).tolist(), strict=True):
            row["p_holm"] = p
    return compared


def _test_by_patient(differences: Array, patients: Array) -> float:
    """Return the two-sided p of the signed-rank test. A patient's cases are not independent, so they are averaged."""
    _, indices = np.unique(patients, return_inverse=True)
    means = (np.bincount(indices, differences) / np.bincount(indices)).round(12)
    means = means[means != 0]
    return float(scipy.stats.wilcoxon(means).pvalue) if len(means) > 1 else 1.0
