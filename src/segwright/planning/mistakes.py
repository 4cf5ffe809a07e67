"""Data that can be used, but is probably not what the user meant. Each finding is a warning."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np

from segwright.data.case import Dataset
from segwright.data.masks import value_name
from segwright.errors import format_list, format_shape
from segwright.planning.facts import CaseFacts
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import is_ct
from segwright.planning.likeness import is_unlike
from segwright.planning.misplacement import warn_of_misplaced_labels
from segwright.volumes.box import Array

_FEW_CLASSES = 15
_MOST_GAPS = 1.25
_OFTEN_MISSING = 0.3
_RARE = 0.2
_ODD_SPACING = 1.9
_ODD_EXTENT = 1.6
_ODD_THICKNESS = 2.9
_ABSURD_SPACING = 8
_AIR_HU = -1024
_LOWEST_PADDING = -3100  # scanners fill the corners, beyond their field of view, with values below air
_DEVIATIONS = 5 * 1.48  # five standard deviations, in median deviations
_MOSTLY = 0.6
_APART = 0.25
log = logging.getLogger(__name__)


def warn_of_mistakes(dataset: Dataset, measured: Fingerprint) -> None:
    cases = sorted(measured.cases, key=lambda case: case.case.name)
    measured = Fingerprint(measured.data, cases)
    if measured.task == "semantic":
        is_declared = dataset.description.values or dataset.description.overlap
        if is_declared or not _false_classes([set(case.values) - {0} for case in cases]):
            _missing_classes(measured)
        _missing_background(measured, dataset.description.ignore)
        _inverted_labels(measured)
    if measured.task in ("semantic", "instances"):
        alignments = {case.case.label: case.alignment for case in cases if case.alignment and not case.constant}
        warn_of_misplaced_labels(alignments, [structure.name for structure in measured.data.labels.structures])
    _duplicates(cases, dataset.groups)
    _constant_images(cases)
    _odd_spacings([case for case in cases if case.unit == "mm"])
    _odd_intensities(measured)


def _false_classes(cases: Sequence[set[int]]) -> bool:
    """Each case's foreground values."""
    found, counts = set().union(*cases), [len(values) for values in cases if values]
    one_class = "If they are one class, give --set threshold=0."
    if found == {1, 255} and max(counts) == 1:
        log.warning("Some labels hold 1 and others 255, so they train as two classes. %s", one_class)
    elif len(found) > _FEW_CLASSES and 2 * np.median(counts) < len(found) and _count_objects(cases):
        log.warning(
            "The labels hold %d values, most of them in few cases, as if they numbered objects. Each is a class. "
            "If they do, give --task instances. %s",
            *(len(found), one_class),
        )
    else:
        return False
    return True


def _count_objects(cases: Sequence[set[int]]) -> bool:
    """Whether most cases count from 1, or most values occur once. Partial views of an atlas do neither."""
    counting = [max(values) < _MOST_GAPS * len(values) for values in cases if values]
    occurrences = Counter(value for values in cases for value in values)
    return bool(np.mean(counting) > _MOSTLY or np.median(list(occurrences.values())) == 1)


def _missing_classes(measured: Fingerprint) -> None:
    labelled, often = [case for case in measured.cases if set(case.values) != {0}], []
    for structure in measured.data.labels.structures:
        lacks = [set(structure.values).isdisjoint(c.values) for c in labelled if structure.is_among(c.case.drawn)]
        if 1 < sum(lacks) < len(lacks) and sum(lacks) >= _OFTEN_MISSING * len(lacks):
            often.append(f"{structure.name} from {sum(lacks)}")
    if often:
        log.warning(
            "Some classes are missing from many of the %d labelled cases: %s. They train as absent there. If they are "
            "in the images but were not drawn, list the classes drawn in each case in annotated.json, beside the "
            'folders: {"CASE": ["liver", "spleen"]}.',
            *(len(labelled), format_list(often, 8)),
        )


def _missing_background(measured: Fingerprint, ignore: int | None) -> None:
    values = measured.data.labels.values
    if values[0] != 0 and ignore == 0:
        log.info("0 is ignored, so every drawn value is scored as a class, %s too.", value_name(values[0]))
    elif values[0] != 0:
        log.warning(
            "No label holds 0, the background's value, so %s is scored as a class, and raises the mean. If there is "
            "one class on a lower background, give --set threshold=VALUE; otherwise save the background as 0.",
            value_name(values[int(measured.shares.argmax())]),
        )
    elif len(values) == 2 and measured.shares[1] > _MOSTLY:
        log.info(
            "The value %d fills %.0f%% of the labels. If it is the background, note that only 0 is taken as such.",
            *(values[1], 100 * measured.shares[1]),
        )


def _inverted_labels(measured: Fingerprint) -> None:
    """A large lesion may fill most of its image too, but it leaves the rim unmarked, as the other labels do."""
    values = measured.data.labels.values
    cases = [case for case in measured.cases if case.alignment and values[0] in case.values]
    if len(values) != 2 or len(cases) < 3:
        return
    marked = np.array(
        [1 - case.values[values[0]].voxels / sum(v.voxels for v in case.values.values()) for case in cases]
    )
    rims = np.array([case.alignment.rim_share for case in cases if case.alignment])
    odd = _complements(marked) & _complements(rims)
    between = ~odd & (np.abs(rims - np.median(rims)) > _APART)  # tiles of a large region hold any share of it
    if odd.sum() > between.sum():
        log.warning(
            "%s: the label may be inverted. It marks %.0f%% of its image, where the median marks %.0f%%.",
            format_list(case.case.label for case in compress(cases, odd)),
            100 * marked[odd][0],
            100 * np.median(marked),
        )


def _complements(shares: Array) -> Array:
    """Returns which of the shares are far from the median, though one minus the share is near it."""
    distances = np.abs(shares - np.median(shares))
    return (distances > _APART) & (np.abs(1 - shares - np.median(shares)) < distances / 2)


def _duplicates(cases: Sequence[CaseFacts], groups: dict[str, str]) -> None:
    copies: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        if case.checksum:
            copies[case.checksum].append(case.case.name)
    if apart := [" = ".join(names) for names in copies.values() if len({groups.get(n, n) for n in names}) > 1]:
        log.warning(
            "Some cases are duplicates, with the same image: %s. Where they fall in different folds, the copy is left "
            "out of training. Remove the copies, or give them one group in cases.csv.",
            format_list(apart),
        )


def _constant_images(cases: Sequence[CaseFacts]) -> None:
    everywhere = set.intersection(*(set(case.constant) for case in cases))
    flat = [
        f"{case.case.images[0]}" + f" (channel {format_list(case.constant)})" * (len(case.constant) < case.channels)
        for case in cases
        if len(case.constant) == case.channels or set(case.constant) - everywhere
    ]
    if flat:
        log.warning(
            "%s: holds one constant value, so it shows nothing. Export it again, or remove it.", format_list(flat)
        )


def _outliers(values: Array, least: float) -> Array:
    """For values shaped (cases, measures): which lie over `least`, and far more than most, from the median."""
    distances = np.abs(values - np.median(values, axis=0))
    odd = distances > np.maximum(least, _DEVIATIONS * np.median(distances, axis=0))
    return odd & (odd.sum(0) <= max(_RARE * len(values), 1))


def _odd_spacings(cases: Sequence[CaseFacts]) -> None:
    """Scanners differ in voxel size, and resampling mends that. A wrong header also gives a wrong field of view."""
    if len(cases) < 3:
        return
    sizes = np.log([case.spacing for case in cases])
    extents = sizes + np.log([case.shape for case in cases])
    size_errors = sizes - np.median(sizes, axis=0)
    extent_errors = extents - np.median(extents, axis=0)
    is_odd = _outliers(sizes, np.log(_ODD_SPACING)) & _outliers(extents, np.log(_ODD_EXTENT))
    # Twice the slice thickness is common, even with the same number of slices. A wrong pixel size spoils two axes.
    is_odd &= (is_odd.sum(1, keepdims=True) > 1) | (np.abs(size_errors) > np.log(_ODD_THICKNESS))
    is_absurd = np.minimum(np.abs(size_errors), np.abs(extent_errors)) > np.log(_ABSURD_SPACING)
    odd = ((is_odd | is_absurd) & (size_errors * extent_errors > 0)).any(1)
    if named := [f"{case.case.images[0]} ({format_shape(case.spacing)} mm)" for case in compress(cases, odd)]:
        log.warning(
            "%s: the spacing is an outlier, where the median is %s mm. Check the header's voxel size and unit.",
            *(format_list(named), format_shape(np.exp(np.median(sizes, 0)).tolist())),
        )


def _odd_intensities(measured: Fingerprint) -> None:
    """Only channels with one normalisation for all images: another scale does no harm where each has its own."""
    cases = [case for case in measured.cases if not case.constant]
    for index, channel in enumerate(measured.data.channels if len(cases) >= 3 else ()):
        ranges = np.array([case.ranges[index] for case in cases])
        if is_ct(measured, index):
            ranges[(ranges > _LOWEST_PADDING) & (ranges < _AIR_HU)] = _AIR_HU
        elif channel.lower() not in ("nonorm", "rgb_to_0_1"):
            continue
        usual, spreads = np.median(ranges, axis=0), ranges[:, 1] - ranges[:, 0]
        if (spread := usual[1] - usual[0]) > 0:
            odd = _outliers(np.column_stack([np.log(np.maximum(spreads / spread, 1e-9)), ranges / spread]), 0.3).any(1)
            odd &= np.array([is_unlike(found, usual.tolist(), (spread, spread)) for found in ranges])
            if named := [
                f"{cases[i].case.images[0]} ({ranges[i, 0]:.4g} to {ranges[i, 1]:.4g})" for i in odd.nonzero()[0]
            ]:
                log.warning(
                    "%s: the intensity range%s is an outlier, where the median is %.4g to %.4g. Check that it is the "
                    "same kind of image, on the same scale.",
                    *(format_list(named, 3), f" of channel {channel}" * (len(measured.data.channels) > 1), *usual),
                )
