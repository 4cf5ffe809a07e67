"""The first pass over the data: read the cases, check them and measure them."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from segwright.data.case import Case
from segwright.data.description import Description, name_key
from segwright.data.label_files import read_label_file
from segwright.data.loading import read_case
from segwright.data.marks import Marks, points_of
from segwright.data.masks import renumbered, unique_values
from segwright.data.mattes import OPAQUE, read_matte
from segwright.data.objects import as_objects
from segwright.data.painting import boxes_painted, points_painted
from segwright.data.reading import LATEST, Reading
from segwright.data.smoothing import require_classes, require_sharp
from segwright.data.task_names import TABLE_TASKS, TaskName
from segwright.data.undrawn import check_drawn
from segwright.errors import Faults
from segwright.planning.facts import CaseFacts, measure, measure_objects, thumbnail
from segwright.planning.fingerprint import with_like_channels
from segwright.planning.provenance import voxel_checksum
from segwright.volumes.box import Array
from segwright.volumes.formats import read
from segwright.volumes.volume import Volume

_KEPT_BYTES = 2**30
_LEAST_CASES = 4
_CASES_A_CLASS = 3
_SHARE_IF_HOPELESS = 0.4
_ALWAYS_ALIGNED, _SHARE_FOR_ALIGNING = 32, 0.1
_SECONDS_WORTH_A_THREAD = 0.02

Item = TypeVar("Item")
Result = TypeVar("Result")


class CaseReader:
    """Keeps the first cases decoded, so that a small data set is read only once."""

    def __init__(
        self, *, threshold: float | None, trust_grid: bool, description: Description, keeps: bool = True
    ) -> None:
        self._threshold, self._trust_grid, self._description = threshold, trust_grid, description
        self._kept: dict[Case, tuple[Volume, Volume]] = {}
        self._room = _KEPT_BYTES * keeps
        self._sound: set[Case] = set()
        self._marks: dict[Case, Marks] = {}
        self.task: TaskName = "semantic"
        self.reading = LATEST

    def read_as(self, reading: Reading) -> None:
        """Read by these rules from now on."""
        if reading != self.reading:
            self.forget()
        self.reading = reading

    @property
    def ignore(self) -> int | None:
        return self._description.ignore

    @property
    def is_marked(self) -> bool:
        return self.task in TABLE_TASKS

    def read(self, case: Case, *, keep: bool = False) -> tuple[Volume, Volume]:
        """The image and the label. With `keep`, the next call may be spared the decoding.

        Marks are painted, and a matte is cut at one half.
        """
        image, label = self.as_saved(case, keep=keep)
        if self._description.soft:
            return image, label.holding((label.array > OPAQUE / 2).view(np.uint8))
        self._require_sound(case, label)
        if self.is_marked:
            return image, image.holding(self._painted(case, image, label.array[0])[None])
        if self.task == "instances":
            label = label.holding(as_objects(label.array[0], self._description.ignore, cut=bool(case.box))[None])
        return image, label

    def label_values(self, case: Case) -> set[int]:
        """The values that the label of `read` would hold, without decoding the image. All objects count as 1."""
        if case.marks is not None:
            classes = {name_key(name): values[0] for name, values in self._description.classes.items()}
            return {classes.get(name_key(name), 1) for name in case.marks.names}
        box = case.box if case.is_chunk else None
        if self._description.soft:
            return set(unique_values(read_matte(case.label, box).array > OPAQUE / 2))
        own = case.origin.description if case.origin else self._description
        label = read_label_file(case.label, own, threshold=self._threshold, box=box)
        if case.origin:
            label = label.holding(renumbered(label.array, case.origin.values, case.label))
        self._require_sound(case, label)
        values = set(unique_values(label.array))
        return values if self.task == "semantic" else {int(value != 0) for value in values - {self.ignore}}

    def _require_sound(self, case: Case, label: Volume) -> None:
        if case not in self._sound and not self._description.overlap and case.marks is None:
            require = require_classes if self.task == "semantic" else require_sharp
            require(label.array[0], self._description.values, case.label)
            if not self.is_marked:
                check_drawn(label, self._description, case.label, of_classes=self.task == "semantic")
            self._sound.add(case)

    def marks(self, case: Case) -> Marks:
        """On the grid of its image, as that is read."""
        if case not in self._marks:
            self.read(case)
        return self._marks[case]

    def _painted(self, case: Case, image: Volume, mask: Array) -> Array:
        marks = points_of(mask) if case.marks is None else case.marks.on(read(case.images[0])).within(case.box)
        self._marks[case] = marks
        if self.task != "count":
            return boxes_painted(marks, image, self._description.classes)
        return (mask != 0).view(np.uint8) if marks.is_outlined else points_painted(marks, image)

    def as_saved(self, case: Case, *, keep: bool = False) -> tuple[Volume, Volume]:
        """The label's values are neither checked nor renumbered."""
        if (pair := self._kept.pop(case, None)) is None:
            pair = read_case(
                case, self._description, threshold=self._threshold, trust_grid=self._trust_grid, reading=self.reading
            )
        size = sum(volume.array.nbytes for volume in pair)
        if keep and size <= self._room:
            self._room -= size
            self._kept[case] = pair
        return pair

    def forget(self) -> None:
        self._kept.clear()


@dataclass(frozen=True)
class Survey:
    facts: list[CaseFacts]
    """Of the cases whose images were read."""
    unread: dict[Case, set[int]]
    """The label values of each other case."""
    seconds_a_case: float


def survey(
    cases: Sequence[Case],
    reader: CaseReader,
    dims: int,
    faults: Faults,
    *,
    seconds: float = math.inf,
    training: Collection[Case] = (),
) -> Survey:
    """Reads every label, and measures the cases in turn for those seconds. What is wrong goes to `faults`.

    Whatever the time, the measured cases include a few of each class, from among the `training` cases where possible.
    """
    began = time.monotonic()
    always_aligned = set(cases[:_ALWAYS_ALIGNED])

    def facts(case: Case) -> CaseFacts | None:
        aligns = case in always_aligned or time.monotonic() - began < _SHARE_FOR_ALIGNING * seconds
        with faults.noting():
            return _measured(case, reader, dims, len(cases), aligns=aligns)
        return None

    def has_time(index: int) -> bool:
        spent = time.monotonic() - began
        if index < _LEAST_CASES or spent < _SHARE_IF_HOPELESS * seconds:
            return True
        return spent * len(cases) / index < seconds  # a sample is as good as most, so go on only to finish

    measured: dict[Case, CaseFacts | None] = {}

    def measure_in_time(index: int) -> None:
        if has_time(index):
            measured[cases[index]] = facts(cases[index])

    def label_values(case: Case) -> set[int]:
        with faults.noting():
            return reader.label_values(case)
        return set()

    list(each(measure_in_time, range(len(cases))))
    seconds_a_case = (time.monotonic() - began) / max(len(measured), 1)
    rest = [case for case in cases if case not in measured]
    unread = dict(zip(rest, each(label_values, rest), strict=True))
    needed = _with_rare_classes([own for own in measured.values() if own], unread, set(training))
    measured.update(zip(needed, each(facts, needed), strict=True))
    found = [own for case in cases if (own := measured.get(case))]
    unread = {case: values for case, values in unread.items() if case not in measured}
    return Survey(with_like_channels(found, faults), unread, seconds_a_case)


def _measured(case: Case, reader: CaseReader, dims: int, among: int, *, aligns: bool) -> CaseFacts:
    image, label = reader.read(case, keep=True)
    measure_case = measure_objects if reader.task == "instances" else partial(measure, ignore=reader.ignore)
    return replace(
        measure_case(case, image, label, dims, among, aligns=aligns),
        thumbnail=thumbnail(image, dims),
        checksum=voxel_checksum(image, dims),
        task=reader.task,
        marks=reader.marks(case) if reader.is_marked else None,
    )


def _with_rare_classes(measured: Sequence[CaseFacts], unread: dict[Case, set[int]], training: set[Case]) -> list[Case]:
    """The unread cases that give each label value a few measured training cases, and one validation case."""
    counts = Counter((value, facts.case in training) for facts in measured for value in facts.values)
    needed = []
    for case, values in unread.items():
        trains = case in training
        if any(counts[value, trains] < (_CASES_A_CLASS if trains else 1) for value in values):
            needed.append(case)
            counts.update((value, trains) for value in values)
    return needed


def each(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, in threads once the items prove slow. Quick ones mostly hold the interpreter's lock, and lose by it."""
    began = time.monotonic()
    for done, item in enumerate(items, 1):
        yield work(item)
        if done > 1 and time.monotonic() - began > _SECONDS_WORTH_A_THREAD * (done + 10):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
                yield from pool.map(work, items[done:])
            return
