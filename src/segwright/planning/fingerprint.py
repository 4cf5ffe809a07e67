"""The facts of all cases together, and the faults that only show there."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segwright.datasets.description import Description
from segwright.datasets.labels import scheme_of
from segwright.datasets.layout import Dataset
from segwright.datasets.smoothing import require_few
from segwright.errors import InputError, some
from segwright.planning.facts import CaseFacts
from segwright.planning.plan import DataProfile
from segwright.volumes.box import Array

_FEW_CLASSES = 15
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fingerprint:
    data: DataProfile
    cases: Sequence[CaseFacts]

    def spacing_of(self, case: CaseFacts) -> Array:
        return np.array(case.spacing if case.unit == self.data.unit == "mm" else self.data.assumed_spacing)

    @property
    def spacings(self) -> Array:
        """Shape (cases, axes)."""
        return np.array([self.spacing_of(case) for case in self.cases])

    @property
    def shares(self) -> Array:
        """The share of the labelled voxels that each class has."""
        values = self.data.labels.values
        counts = np.array([sum(case.values[v].voxels for case in self.cases if v in case.values) for v in values])
        return counts / counts.sum()

    @property
    def thickness(self) -> Array:
        """Shape (classes that occur, axes): the median over cases of the mean run length, in the data's unit."""
        rows = (
            [case.values[value].chords * self.spacing_of(case) for case in self.cases if value in case.values]
            for value in self.data.labels.values
        )
        return np.array([np.median(row, axis=0) for row in rows if row])


def fingerprint(dataset: Dataset, cases: Sequence[CaseFacts], spacing: Sequence[float] | None) -> Fingerprint:
    """`spacing` is the user's voxel size for files that state none."""
    stated = [case.spacing for case in cases if case.unit == "mm"]
    if spacing and len(stated) == len(cases):
        raise InputError(
            "spacing is for files that state no voxel size, and these all do. "
            "To choose the voxel size that the network works at, set target_spacing."
        )
    if not spacing and 0 < len(stated) < len(cases):
        silent = some(case.case.name for case in cases if case.unit != "mm")
        log.warning("No voxel size is stated for %s. The median of the others is assumed.", silent)
    assumed = spacing or (np.median(stated, axis=0).tolist() if stated else [1.0] * len(cases[0].shape))
    data = DataProfile(
        channels=_channel_names(cases, dataset.description),
        labels=scheme_of(_label_values(dataset, cases), dataset.description),
        unit="mm" if spacing or stated else "voxel",
        assumed_spacing=tuple(assumed),
    )
    return Fingerprint(data, cases)


def _channel_names(cases: Sequence[CaseFacts], description: Description) -> tuple[str, ...]:
    if all(case.channels == 1 or case.is_grey for case in cases):
        count = 1
    else:
        count = Counter(case.channels for case in cases).most_common(1)[0][0]
        usual = next(case for case in cases if case.channels == count)
        if odd := [case for case in cases if case.channels != count and not (count == 1 and case.is_grey)]:
            raise InputError(
                f"{odd[0].case.images[0]}: its case has {odd[0].channels} channel(s), but {usual.case.name} has "
                f"{count}. Give every case the same channels."
            )
    names = description.channel_names
    if len(names) > count and not any(case.is_grey for case in cases):
        log.warning("%s names %d channels, but the images have %d.", description.path, len(names), count)
    return names if len(names) == count else tuple(map(str, range(count)))


def _label_values(dataset: Dataset, cases: Sequence[CaseFacts]) -> set[int]:
    description = dataset.description
    found = {value for case in cases for value in case.values} - {description.ignore}
    declared = description.values
    require_few(dataset.root, len(found))
    if len(found) < 2:
        raise InputError(
            f"{cases[0].case.label.parent}: every label is empty (all voxels are {some(found) or 'ignored'}), so there "
            "is nothing to learn. Check how the masks were exported, and the threshold if you set one."
        )
    if empty := [case.case.name for case in cases if set(case.values) == {0}]:
        log.info("%d case(s) have an empty label, and count as negatives: %s.", len(empty), some(empty))
    if declared and description.paint is None and (unnamed := sorted(found - declared - {0})):
        log.warning("%s does not name the label value(s) %s. Each is a class.", description.path, some(unnamed))
    if unused := [name for name, values in description.classes.items() if not found & set(values)]:
        log.warning("No label holds the class(es) %s, so they will not be predicted.", some(unused))
    if not declared:
        _warn_of_false_classes([set(case.values) - {0} for case in cases])
    return found


def _warn_of_false_classes(cases: Sequence[set[int]]) -> None:
    """Each case's foreground values."""
    found, counts = set().union(*cases), [len(values) for values in cases if values]
    one_class = "If they are one class, give --set threshold=0."
    if found == {1, 255} and max(counts) == 1:
        log.warning("Some labels hold 1 and others 255, so they train as two classes. %s", one_class)
    elif len(found) > _FEW_CLASSES and 2 * np.median(counts) < len(found):
        log.warning(
            "The labels hold %d values, most of them in few cases, as if they numbered objects. Each is a class. %s",
            *(len(found), one_class),
        )
