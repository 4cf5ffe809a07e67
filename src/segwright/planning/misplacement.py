"""Warn of labels that are flipped, shifted or shuffled, from the fits that `alignment` measures.

Many valid outlines follow no clear edge: a brainstem in CT, a flat polyp. A poor fit alone proves nothing. A label is
reported only if it fits clearly better elsewhere, or if it fits no better than chance where a good fit is expected.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from segwright.errors import format_list
from segwright.logs import log
from segwright.planning.alignment import Alignment

# Upper limits of the mean fit of correct labels in a wrong position. A search tries far more positions than there
# are flips, and a body has many smooth surfaces that a small organ's outline can follow.
_MIN_FLIPPED_FIT = 2.25
_MIN_SEARCHED_FIT = {2: 3.25, 3: 5.5}
_STD_PER_MAD = 1.4826
_MIN_FIT_RATIO = 1.3
_MARGIN_STANDARD_ERRORS = 2.5
_MAX_CHANCE_FIT = 2.5
_MIN_CLEAR_FIT = 4
_MIN_FRACTION_OF_PERFECT_FIT = 0.05  # brainstems, the weakest correct outlines in the public data sets, reach 0.07
_FIT_NOISE = 1.5
_MEDIAN_FIT_MARGIN = 6  # divided by sqrt(cases), this is about three standard errors of the median fit


def warn_of_misplaced_labels(cases: Mapping[Path, Alignment], classes: Sequence[str]) -> bool:
    """Warn of labels that are misaligned with their images, and return whether there are any. Keys are label paths."""
    if not cases:
        return False
    common = _common_flip(cases) or _common_shift(cases)
    if common:
        _warn_of_changes(common)
        return True
    changes = {label: change for label, case in cases.items() if (change := _best_change(case))}
    elsewhere = _best_other_images(cases)
    searched_fit = _MIN_SEARCHED_FIT[len(next(iter(cases.values())).shift)]
    are_shuffled = False
    if elsewhere and 2 * sum(case.sketch is not None for case in cases.values()) > len(cases):  # most fit poorly
        other_fits = [fit for fit, _ in elsewhere.values()]
        are_shuffled = _is_better(other_fits, [cases[label].fit for label in elsewhere], searched_fit)
    upper_limit = max(fmean(case.fit for case in cases.values()), 0) + _MARGIN_STANDARD_ERRORS / math.sqrt(len(cases))
    have_no_fit = upper_limit < _MIN_FRACTION_OF_PERFECT_FIT * fmean(case.perfect_fit for case in cases.values())
    if are_shuffled or (have_no_fit and 2 * len(changes) <= len(cases)):  # and no change explains it
        log.warning(
            "The labels seem unrelated to the images: the outlines of %s do not follow their own image's edges. They "
            "may be shuffled between the cases, shifted or flipped. Look at an image with its label before you train.",
            format_list(f"class {name}" for name in classes),
        )
        return True
    for label, (fit, other) in elsewhere.items():
        if _is_better([fit], [cases[label].fit], searched_fit):
            changes[label] = f"paired with the image that has the label {other}"
    _warn_of_changes(changes)
    outliers = [label for label in _find_outliers(cases) if label not in changes]
    if outliers:
        log.warning(
            "%s: the label does not seem to lie on its image: unlike the other cases', its outlines follow no "
            "edges. Look at the two together: it may be shifted, or belong to another case.",
            format_list(outliers),
        )
    return bool(changes or outliers)


def _warn_of_changes(changes: Mapping[Path, str]) -> None:
    commonest = dict(Counter(changes.values()).most_common(3))
    labels_by_change = defaultdict(list)
    for label, change in changes.items():
        labels_by_change[change if change in commonest else "moved, or paired with another image"].append(label)
    for change, labels in labels_by_change.items():
        log.warning(
            "%s: the label does not seem to lie on its image, and would fit better if %s. Look at the two together, "
            "and export the label again.",
            format_list(labels),
            change,
        )


def _is_better(changed: Sequence[float], actual: Sequence[float], min_fit: float) -> bool:
    """Return whether the changed fits clearly exceed both `min_fit` and the actual fits. Few cases need more margin."""
    lower_bound = fmean(changed) - _MARGIN_STANDARD_ERRORS / math.sqrt(len(changed))
    mean_actual = max(fmean(actual), 0)
    return lower_bound > max(min_fit, mean_actual + 0.75, _MIN_FIT_RATIO * mean_actual)


def _best_change(case: Alignment) -> str | None:
    flip = max(case.flipped_fits, key=case.flipped_fits.__getitem__)
    flipped_fit = case.flipped_fits[flip]
    # A flip is the likelier mistake, and a shift can undo it for a round shape.
    if _is_better([flipped_fit], [case.fit], _MIN_FLIPPED_FIT) and _MIN_FIT_RATIO * flipped_fit > case.shifted_fit:
        return flip
    if case.is_shifted and _is_better([case.shifted_fit], [case.fit], _MIN_SEARCHED_FIT[len(case.shift)]):
        return _describe_shift(case.shift)
    return None


def _common_flip(cases: Mapping[Path, Alignment]) -> dict[Path, str]:
    found: dict[Path, str] = {}
    best_gain = 0.0
    for flip in sorted({flip for case in cases.values() for flip in case.flipped_fits}):
        flippable = {label: case for label, case in cases.items() if flip in case.flipped_fits}
        flipped_fits = [case.flipped_fits[flip] for case in flippable.values()]
        fits = [case.fit for case in flippable.values()]
        improved = [label for label, case in flippable.items() if case.flipped_fits[flip] > case.fit]
        gain = sum(flipped_fits) - sum(fits)
        if 2 * len(improved) > len(cases) and gain > best_gain and _is_better(flipped_fits, fits, _MIN_FLIPPED_FIT):
            found = dict.fromkeys(improved, flip)
            best_gain = gain
    return found


def _common_shift(cases: Mapping[Path, Alignment]) -> dict[Path, str]:
    shift = np.median([case.shift for case in cases.values()], axis=0).round().astype(int)
    near = [label for label, case in cases.items() if np.abs(case.shift - shift).max() <= case.shift_precision + 1]
    agreeing = [label for label in near if cases[label].is_shifted]
    shifted_fits = [cases[label].shifted_fit for label in agreeing]
    fits = [cases[label].fit for label in agreeing]
    if 2 * len(agreeing) > len(cases) and _is_better(shifted_fits, fits, _MIN_SEARCHED_FIT[len(shift)]):
        return dict.fromkeys(agreeing, _describe_shift(shift.tolist()))
    return {}


def _describe_shift(shift: Sequence[int]) -> str:
    steps = [f"{abs(step)} along {axis}" for step, axis in zip(shift, "zyx"[-len(shift) :], strict=True) if step]
    return f"shifted (by about {' and '.join(steps)}, in voxels)"


def _best_other_images(cases: Mapping[Path, Alignment]) -> dict[Path, tuple[float, Path]]:
    """Return for some poorly fitting labels the best fit on another such case's image, and that case's label path."""
    sketches = {label: case.sketch for label, case in cases.items() if case.sketch}
    worst = sorted(sketches, key=lambda label: cases[label].fit)[:100]
    best = {}
    for label, sketch in islice(sketches.items(), 16):  # a few labels on the worst images are enough
        others = [other for other in worst if other != label and sketches[other].edges.shape == sketch.edges.shape]
        if others:
            best[label] = max((sketch.fit(sketches[other].edges), other) for other in others)
    return best


def _find_outliers(cases: Mapping[Path, Alignment]) -> list[Path]:
    """Return the labels that fit only at chance level, if the other labels fit consistently well."""
    if len(cases) < 4:
        return []
    fits = np.array([case.fit for case in cases.values()])
    perfect_fits = np.array([case.perfect_fit for case in cases.values()])
    median_fit = float(np.median(fits))
    if median_fit < _MIN_CLEAR_FIT + _MEDIAN_FIT_MARGIN / math.sqrt(len(cases)):
        return []
    expected = np.minimum(median_fit, np.median(fits / perfect_fits) * perfect_fits)
    # Correct fits differ from case to case by a factor, and chance adds a little to each.
    variation = max(_STD_PER_MAD * float(np.median(np.abs(fits - median_fit))) / median_fit, 0.12)
    deviations = 4 * (1 + 2 / len(cases))  # few cases give a poor estimate of the variation
    min_expected = expected * math.exp(-deviations * variation) - _FIT_NOISE
    return list(compress(cases, fits < np.minimum(min_expected, _MAX_CHANCE_FIT)))
