"""The first pass over the data: read the cases, check them and measure them."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from segwright.datasets.case import Case
from segwright.datasets.description import Description
from segwright.datasets.loading import read_case
from segwright.datasets.marks import Marks, points_of
from segwright.datasets.mattes import OPAQUE
from segwright.datasets.objects import as_objects
from segwright.datasets.painting import boxes_painted, points_painted
from segwright.datasets.smoothing import require_classes, require_sharp
from segwright.datasets.task_names import TABLE_TASKS, Task
from segwright.errors import Faults
from segwright.planning.facts import CaseFacts, measure, measure_objects, thumbnail
from segwright.planning.fingerprint import with_like_channels
from segwright.volumes.box import Array
from segwright.volumes.formats import read
from segwright.volumes.volume import Volume

_KEPT_BYTES = 2**30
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
        self.task: Task = "semantic"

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
        if case not in self._sound and not self._description.overlap and case.marks is None:
            require = require_classes if self.task == "semantic" else require_sharp
            require(label.array[0], self._description.values, case.label)
            self._sound.add(case)
        if self.is_marked:
            return image, image.holding(self._painted(case, image, label.array[0])[None])
        if self.task == "instances":
            label = label.holding(as_objects(label.array[0], self._description.ignore, cut=bool(case.box))[None])
        return image, label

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
            pair = read_case(case, self._description, threshold=self._threshold, trust_grid=self._trust_grid)
        size = sum(volume.array.nbytes for volume in pair)
        if keep and size <= self._room:
            self._room -= size
            self._kept[case] = pair
        return pair

    def forget(self) -> None:
        self._kept.clear()


def survey(
    cases: Sequence[Case], reader: CaseReader, dims: int, faults: Faults, *, deadline: float = math.inf, least: int = 0
) -> list[CaseFacts]:
    """Measures the first `least` cases, and the others in turn until the deadline. What is wrong goes to `faults`."""

    def facts(index: int) -> CaseFacts | None:
        with faults.noting():
            if index < least or time.monotonic() <= deadline:
                case, (image, label) = cases[index], reader.read(cases[index], keep=True)
                measured = measure_objects if reader.task == "instances" else partial(measure, ignore=reader.ignore)
                found = measured(case, image, label, dims, len(cases))
                found = replace(found, thumbnail=thumbnail(image, dims))
                return replace(found, task=reader.task, marks=reader.marks(case) if reader.is_marked else None)
        return None

    return with_like_channels([case for case in each(facts, range(len(cases))) if case], faults)


def each(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, in threads once the items prove slow. Quick ones mostly hold the interpreter's lock, and lose by it."""
    began = time.monotonic()
    for done, item in enumerate(items, 1):
        yield work(item)
        if done > 1 and time.monotonic() - began > _SECONDS_WORTH_A_THREAD * (done + 10):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
                yield from pool.map(work, items[done:])
            return
