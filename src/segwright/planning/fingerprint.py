"""The facts of all cases together, and the faults that only show there."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from segwright.data.case import Case, Dataset
from segwright.data.description import Description
from segwright.data.labels import LabelScheme, scheme_of, structures_of
from segwright.data.reading import LATEST, Reading
from segwright.data.smoothing import require_few
from segwright.data.task_names import TaskName
from segwright.errors import Faults, InputError, format_list
from segwright.planning.facts import CaseFacts
from segwright.planning.likeness import Seen
from segwright.planning.plan import DataProfile
from segwright.planning.typical import Typical
from segwright.volumes.box import Array

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fingerprint:
    data: DataProfile
    cases: Sequence[CaseFacts]
    unread: Sequence[Case] = ()
    """The cases that a short budget left no time to measure. They hold no other class."""

    @property
    def all_cases(self) -> list[Case]:
        return [*(facts.case for facts in self.cases), *self.unread]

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
        return np.array([np.median(row, axis=0) for row in map(self.chords, self.data.labels.values) if row])

    def chords(self, value: int) -> list[Array]:
        return [case.values[value].chords * self.spacing_of(case) for case in self.cases if value in case.values]

    @property
    def numbers_objects(self) -> bool:
        return self.task == "instances"

    @property
    def task(self) -> TaskName:
        return self.cases[0].task


def fingerprint(
    dataset: Dataset,
    cases: Sequence[CaseFacts],
    spacing: Sequence[float] | None,
    reading: Reading = LATEST,
    unread: Mapping[Case, Collection[int]] | None = None,
) -> Fingerprint:
    """`spacing` is the user's voxel size for files that state none. `unread` has the label values of other cases."""
    unread = unread or {}
    stated = [case.spacing for case in cases if case.unit == "mm"]
    if spacing and len(stated) == len(cases) and not unread:
        raise InputError(
            "spacing is for files that state no voxel size, and these all do. "
            "To choose the voxel size that the network works at, set target_spacing."
        )
    if not spacing and 0 < len(stated) < len(cases):
        silent = format_list(case.case.name for case in cases if case.unit != "mm")
        log.warning("No voxel size is stated for %s. The median of the others is assumed.", silent)
    unitless = reading.aspect or [1.0] * len(cases[0].shape)
    assumed = spacing or (np.median(stated, axis=0).tolist() if stated else unitless)
    data = DataProfile(
        channels=_channel_names(cases, dataset.description, reading),
        labels=scheme_of(_label_values(dataset, cases), dataset.description),
        unit="mm" if spacing or stated else "voxel",
        assumed_spacing=tuple(assumed),
        reading=reading,
    )
    values = {**unread, **{facts.case: facts.values for facts in cases}}
    _require_drawn_as_declared(dataset, data.labels, values)
    typical = Typical.of(data.labels, values, [case.texture for case in cases])
    seen = Seen.of(Fingerprint(data, cases).spacings, [case.content.appearance for case in cases], len(data.channels))
    return Fingerprint(data.model_copy(update={"seen": seen, "typical": typical}), cases, list(unread))


def with_like_channels(cases: Sequence[CaseFacts], faults: Faults) -> list[CaseFacts]:
    """The cases that have the usual number of channels. Each of the others is a fault."""
    count = _channel_count(cases)
    like = [case for case in cases if case.channels == count or (count == 1 and case.is_grey)]
    names = {case.case.name for case in like}
    faults += [
        f"{case.case.images[0]}: its case has {case.channels} channel(s), but {like[0].case.name} has {count}. "
        "Give every case the same channels."
        for case in cases
        if case.case.name not in names
    ]
    return like


def _channel_count(cases: Sequence[CaseFacts]) -> int:
    if all(case.channels == 1 or case.is_grey for case in cases):
        return 1
    return Counter(case.channels for case in cases).most_common(1)[0][0]


def _channel_names(cases: Sequence[CaseFacts], description: Description, reading: Reading) -> tuple[str, ...]:
    count = _channel_count(cases)
    names = description.channel_names
    if len(names) > count and not any(case.is_grey for case in cases):
        log.warning("%s names %d channels, but the images have %d.", description.path, len(names), count)
    if len(names) == count:
        return names
    stated = reading.channel_names if len(reading.channel_names) == count > 1 else [""] * count
    return tuple(name or str(index) for index, name in enumerate(stated))


def _require_drawn_as_declared(dataset: Dataset, labels: LabelScheme, values: Mapping[Case, Collection[int]]) -> None:
    path, faults = dataset.root / "annotated.json", Faults()
    lists = {case.drawn for case in dataset.cases.values()}
    known = structures_of(labels.values, dataset.description)
    for name in dict.fromkeys(name for case in values for name in case.drawn or ()):
        if name.lower() != "background" and not any(structure.is_among([name]) for structure in known):
            faults.append(f"{path}: '{name}' is not a class. Give some of {format_list((s.name for s in known), 12)}.")
    for case, held in values.items() if not faults else ():
        drawn = {0, *(value for s in labels.structures if s.is_among(case.drawn) for value in s.values)}
        if extra := [s.name for s in labels.structures if set(s.values) & (set(held) - drawn)]:
            faults.append(f"{case.label}: holds {extra[0]}, which {path} does not list for it. Add it there.")
    if never := [s.name for s in known if lists and not any(map(s.is_among, lists))]:
        faults.append(
            f"{path}: no case has {format_list(never)} drawn, so it cannot be learnt. Remove it from dataset.json."
        )
    faults.refuse()


def _label_values(dataset: Dataset, cases: Sequence[CaseFacts]) -> set[int]:
    description = dataset.description
    found = {value for case in cases for value in case.values} - {description.ignore}
    declared = description.values
    require_few(dataset.root, found)
    if len(found) < 2:
        raise InputError(
            f"{cases[0].case.label.parent}: every label is empty (all voxels are {format_list(found) or 'ignored'}), so there "
            "is nothing to learn. Check how the masks were exported, and the threshold if you set one."
        )
    if empty := [case.case.name for case in cases if set(case.values) == {0}]:
        log.info("%d case(s) have an empty label, and count as negatives: %s.", len(empty), format_list(empty))
    if description.overlap:
        return found
    if declared and description.paint is None and (unnamed := sorted(found - declared - {0})):
        log.warning("%s does not name the label value(s) %s. Each is a class.", description.path, format_list(unnamed))
    if unused := [name for name, values in description.classes.items() if not found & set(values)]:
        log.warning("No label holds the class(es) %s, so they will not be predicted.", format_list(unused))
    return found
