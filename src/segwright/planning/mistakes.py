"""Warn of data that can be used, but is probably not what the user meant."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from segwright.data.case import Dataset
from segwright.data.task_labels import find_labels
from segwright.errors import format_list, format_shape
from segwright.logs import log
from segwright.planning.distribution.checks import is_outside_range
from segwright.planning.facts import CaseFacts
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import is_ct
from segwright.planning.misplacement import warn_of_misplaced_labels
from segwright.volumes.box import Array

_AIR_HU = -1024
_LOWEST_PADDING_HU = -3100  # scanners fill the corners, beyond their field of view, with values below air
_OUTLIER_MADS = 5 * 1.48  # five standard deviations, in median absolute deviations


def warn_of_mistakes(dataset: Dataset, fingerprint: Fingerprint) -> bool:
    """Log a warning for each likely mistake. Return whether any labels seem misaligned with their images."""
    cases = sorted(fingerprint.cases, key=lambda facts: facts.case.name)
    scheme = fingerprint.data.labels
    if not fingerprint.has_scribbles:
        find_labels(fingerprint.task).warn_of_mistakes(dataset, scheme, cases)
    alignments = {facts.case.label: facts.alignment for facts in cases if facts.alignment and not facts.constant}
    are_misplaced = warn_of_misplaced_labels(alignments, [structure.name for structure in scheme.structures])
    _warn_of_duplicates(cases, dataset.groups)
    _warn_of_constant_images(cases)
    _warn_of_blank_slices(cases)
    _warn_of_odd_spacings([facts for facts in cases if facts.unit == "mm"])
    _warn_of_odd_intensities(replace(fingerprint, cases=cases))
    return are_misplaced


def _warn_of_duplicates(cases: Sequence[CaseFacts], groups: dict[str, str]) -> None:
    copies = defaultdict(list)
    for facts in cases:
        copies[facts.checksum or facts.case.name].append(facts.case.name)
    ungrouped = [" = ".join(names) for names in copies.values() if len({groups.get(n, n) for n in names}) > 1]
    if ungrouped:
        log.warning(
            "Some cases are duplicates, with the same image: %s. Where they fall in different folds, the copy is left "
            "out of training. Remove the copies, or give them one group in cases.csv.",
            format_list(ungrouped),
        )


def _warn_of_constant_images(cases: Sequence[CaseFacts]) -> None:
    always_constant = set.intersection(*(set(facts.constant) for facts in cases))
    names = []
    for facts in cases:
        if len(facts.constant) == facts.channels:
            names.append(str(facts.case.images[0]))
        elif set(facts.constant) - always_constant:
            names.append(f"{facts.case.images[0]} (channel {format_list(facts.constant)})")
    if names:
        log.warning("%s: holds one constant value. Export it again, or remove it.", format_list(names))


def _warn_of_blank_slices(cases: Sequence[CaseFacts]) -> None:
    labels = dict.fromkeys(facts.case.label for facts in cases if facts.has_blank_slices)
    if labels:
        log.warning(
            "%s: some slices have no label, though the slices on both sides do. They train and score as background, "
            "and cut objects apart. If they were skipped, fill them with an unused value, and give --set ignore=VALUE.",
            format_list(labels),
        )


def _warn_of_odd_spacings(cases: Sequence[CaseFacts]) -> None:
    """Warn if both voxel size and field of view are outliers, as with a wrong header. Voxel size alone may vary."""
    if len(cases) < 3:
        return
    sizes = np.log([facts.spacing for facts in cases])
    extents = sizes + np.log([facts.shape for facts in cases])
    size_errors = sizes - np.median(sizes, axis=0)
    extent_errors = extents - np.median(extents, axis=0)
    is_odd = _find_outliers(sizes, min_distance=np.log(1.9)) & _find_outliers(extents, min_distance=np.log(1.6))
    # Twice the slice thickness is common, even with the same number of slices. A wrong pixel size spoils two axes.
    is_odd &= (is_odd.sum(1, keepdims=True) > 1) | (np.abs(size_errors) > np.log(2.9))
    is_absurd = np.minimum(np.abs(size_errors), np.abs(extent_errors)) > np.log(8)
    odd = ((is_odd | is_absurd) & (size_errors * extent_errors > 0)).any(1)
    if odd.any():
        log.warning(
            "%s: the spacing is an outlier, where the median is %s mm. Check the header's voxel size and unit.",
            format_list(f"{facts.case.images[0]} ({format_shape(facts.spacing)} mm)" for facts in compress(cases, odd)),
            format_shape(np.exp(np.median(sizes, 0)).tolist()),
        )


def _warn_of_odd_intensities(fingerprint: Fingerprint) -> None:
    """Warn of outlying intensity ranges in channels with a fixed normalisation. Per-image z-scores adapt to them."""
    cases = [facts for facts in fingerprint.cases if not facts.constant]
    channels = fingerprint.data.channels
    if len(cases) < 3:
        return
    for index, channel in enumerate(channels):
        ranges = np.array([facts.ranges[index] for facts in cases])
        if is_ct(fingerprint, index):
            ranges[(ranges > _LOWEST_PADDING_HU) & (ranges < _AIR_HU)] = _AIR_HU
        elif channel.lower() not in ("nonorm", "rgb_to_0_1"):
            continue
        median_range = np.median(ranges, axis=0)
        spread = median_range[1] - median_range[0]
        if spread <= 0:
            continue
        log_spreads = np.log(np.maximum(np.diff(ranges) / spread, 1e-9))
        odd = _find_outliers(np.column_stack([log_spreads, ranges / spread]), 0.3).any(1)
        names = [
            f"{facts.case.images[0]} ({found[0]:.4g} to {found[1]:.4g})"
            for facts, found in compress(zip(cases, ranges, strict=True), np.asarray(odd))
            if is_outside_range(found, median_range.tolist(), (spread, spread))
        ]
        if names:
            log.warning(
                "%s: the intensity range%s is an outlier, where the median is %.4g to %.4g. Check that it is the "
                "same kind of image, on the same scale.",
                format_list(names, 3),
                f" of channel {channel}" if len(channels) > 1 else "",
                *median_range,
            )


def _find_outliers(values: Array, min_distance: float) -> Array:
    """Return which values, shaped (cases, measures), are outliers and over `min_distance` from the median."""
    distances = np.abs(values - np.median(values, axis=0))
    odd = distances > np.maximum(min_distance, _OUTLIER_MADS * np.median(distances, axis=0))
    return odd & (odd.sum(0) <= max(0.2 * len(values), 1))
