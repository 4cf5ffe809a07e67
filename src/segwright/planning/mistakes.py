"""Data that can be used, but is probably not what the user meant. Each finding is a warning."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np

from segwright.datasets.case import Dataset
from segwright.datasets.masks import value_name
from segwright.errors import by, some
from segwright.planning.alignment import CLEAR
from segwright.planning.facts import CaseFacts
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.likeness import is_unlike
from segwright.volumes.box import Array

_FEW_CLASSES = 15
_ENOUGH_CASES = 4
_OFTEN_MISSING = 0.3
_WEAK_EDGES = 0.085  # the median case of ten public sets has 0.13 or more; with their labels shuffled, 0.08 or less
_NO_EDGES = 0.04
_RARE = 0.2
_ODD_SPACING, _ABSURD_SPACING = 1.9, 8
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
        _inverted_labels(measured)
    if measured.task in ("semantic", "instances"):
        _misplaced_labels(measured)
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
    elif len(found) > _FEW_CLASSES and 2 * np.median(counts) < len(found):
        log.warning(
            "The labels hold %d values, most of them in few cases, as if they numbered objects. Each is a class. "
            "If they do, give --task instances. %s",
            *(len(found), one_class),
        )
    else:
        return False
    return True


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
            *(len(labelled), some(often, 8)),
        )


def _inverted_labels(measured: Fingerprint) -> None:
    values = measured.data.labels.values
    if values[0] != 0:
        log.warning(
            "No label holds 0, the background's value, so %s is scored as a class, and raises the mean. If there is "
            "one class on a lower background, give --set threshold=VALUE; otherwise save the background as 0.",
            value_name(values[int(measured.shares.argmax())]),
        )
    marked = np.array(
        [1 - case.values[0].voxels / math.prod(case.shape) if 0 in case.values else 1 for case in measured.cases]
    )
    usual = np.median(marked)
    odd = (marked > 0) & (np.abs(marked - usual) > _APART) & (np.abs(1 - marked - usual) < np.abs(marked - usual) / 2)
    if len(values) == 2 and len(marked) >= 3 and (odd := odd & _outliers(marked[:, None], _APART / 2)).any():
        log.warning(
            "%s: the label may be inverted. It marks %.0f%% of its image, where the median marks %.0f%%.",
            *(some(case.case.label for case in compress(measured.cases, odd)), 100 * marked[odd][0], 100 * usual),
        )
    if values[0] == 0 and len(values) == 2 and measured.shares[1] > _MOSTLY:
        log.info(
            "The value %d fills %.0f%% of the labels. If it is the background, note that only 0 is taken as such.",
            *(values[1], 100 * measured.shares[1]),
        )


def _misplaced_labels(measured: Fingerprint) -> None:
    found = {case.case.label: case.alignment for case in measured.cases if case.alignment and not case.constant}
    if not found:
        return
    usual = float(np.median([alignment.evidence for alignment in found.values()]))
    changes: dict[str | None, list[object]] = defaultdict(list)
    deviation = np.median([abs(alignment.evidence - usual) for alignment in found.values()])
    too_little = max(min(_NO_EDGES, usual / 6), min(usual / 3, usual - 2 * _DEVIATIONS * deviation))
    for label, alignment in found.items():
        if alignment.better or (usual > CLEAR * (3 if alignment.is_rough else 1) and alignment.evidence < too_little):
            changes[alignment.better].append(label)
    for change, labels in changes.items():
        if change:
            log.warning(
                "%s: the label does not seem to lie on its image, and would fit better if %s. Look at the two "
                "together, and export the label again.",
                *(some(labels), change),
            )
        else:
            log.warning(
                "%s: the label does not seem to lie on its image: unlike the other cases', its outlines follow no "
                "edges. Look at the two together: it may be shifted, or belong to another case.",
                some(labels),
            )
    is_explained = sum(map(len, changes.values())) > len(found) / 3
    if usual < (_WEAK_EDGES if len(found) >= _ENOUGH_CASES else _NO_EDGES) and not is_explained:
        log.warning(
            "The labels seem unrelated to the images: the outlines of %s hardly follow any edges. They may be shuffled "
            "between the cases, shifted or flipped. Look at an image with its label before you wait for a model.",
            some(f"class {structure.name}" for structure in measured.data.labels.structures),
        )


def _duplicates(cases: Sequence[CaseFacts], groups: dict[str, str]) -> None:
    copies: dict[object, list[str]] = defaultdict(list)
    for case in cases:
        if len(case.constant) < case.channels:
            totals = tuple(f"{total:.9g}" for total in case.totals)  # the order of the sum moves the last digits
            copies[case.shape, totals, case.intensities.tobytes()].append(case.case.name)
    if apart := [" = ".join(names) for names in copies.values() if len({groups.get(n, n) for n in names}) > 1]:
        log.warning(
            "Some cases are duplicates, with the same image: %s. In different folds they flatter the scores. Remove "
            "the copies, or give them one group in cases.csv.",
            some(apart),
        )


def _constant_images(cases: Sequence[CaseFacts]) -> None:
    everywhere = set.intersection(*(set(case.constant) for case in cases))
    flat = [
        f"{case.case.images[0]}" + f" (channel {some(case.constant)})" * (len(case.constant) < case.channels)
        for case in cases
        if len(case.constant) == case.channels or set(case.constant) - everywhere
    ]
    if flat:
        log.warning("%s: holds one constant value, so it shows nothing. Export it again, or remove it.", some(flat))


def _outliers(values: Array, least: float) -> Array:
    """For values shaped (cases, measures): the cases that lie over `least`, and far more than most, from the median."""
    distances = np.abs(values - np.median(values, axis=0))
    odd = distances > np.maximum(least, _DEVIATIONS * np.median(distances, axis=0))
    return (odd & (odd.sum(0) <= max(_RARE * len(values), 1))).any(1)


def _odd_spacings(cases: Sequence[CaseFacts]) -> None:
    if len(cases) < 3:
        return
    sizes = np.log([case.spacing for case in cases])
    odd = _outliers(sizes, np.log(_ODD_SPACING)) | (np.abs(sizes - np.median(sizes, 0)) > np.log(_ABSURD_SPACING)).any(
        1
    )
    if named := [f"{case.case.images[0]} ({by(case.spacing)} mm)" for case in compress(cases, odd)]:
        log.warning(
            "%s: the spacing is an outlier, where the median is %s mm. Check the header's voxel size and unit.",
            *(some(named), by(np.exp(np.median(sizes, 0)).tolist())),
        )


def _odd_intensities(measured: Fingerprint) -> None:
    cases = [case for case in measured.cases if not case.constant]
    for index, channel in enumerate(measured.data.channels if len(cases) >= 3 else ()):
        ranges = np.array([case.ranges[index] for case in cases])
        usual, spreads = np.median(ranges, axis=0), ranges[:, 1] - ranges[:, 0]
        if (spread := usual[1] - usual[0]) > 0:
            odd = _outliers(np.column_stack([np.log(np.maximum(spreads / spread, 1e-9)), ranges / spread]), 0.3)
            odd &= [is_unlike(found, usual.tolist(), (spread, spread)) for found in ranges]
            if named := [
                f"{cases[i].case.images[0]} ({ranges[i, 0]:.4g} to {ranges[i, 1]:.4g})" for i in odd.nonzero()[0]
            ]:
                log.warning(
                    "%s: the intensity range%s is an outlier, where the median is %.4g to %.4g. Check that it is the "
                    "same kind of image, on the same scale.",
                    *(some(named, 3), f" of channel {channel}" * (len(measured.data.channels) > 1), *usual),
                )
