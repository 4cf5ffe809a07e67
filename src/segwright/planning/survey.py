"""The first pass over the data: read the cases, check them and measure each for the planner."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from segwright.data.case import Case
from segwright.data.reader import CaseReader
from segwright.errors import Faults
from segwright.planning.facts import CaseFacts, measure_case

_AMPLE_SAMPLE = 40
_SECONDS_WORTH_A_THREAD = 0.02

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Survey:
    """The result of the first pass over the cases."""

    facts: list[CaseFacts]
    """The measurements of the cases whose images were read."""
    unread: dict[Case, set[int]]
    """The label values of each case whose image was not read."""
    channels: int
    seconds_per_case: float


def survey_cases(
    cases: Sequence[Case],
    reader: CaseReader,
    dims: int,
    faults: Faults,
    *,
    seconds: float = math.inf,
    training: Collection[Case] = (),
) -> Survey:
    """Read every label, and measure the cases in order for about `seconds`. Errors are added to `faults`.

    Regardless of the time limit, a few cases of each class are measured, from the `training` cases where possible.
    """
    began = time.monotonic()
    always_aligned = set(cases[:32])
    measured: dict[Case, CaseFacts | None] = {}

    def measure(case: Case) -> None:
        align = case in always_aligned or time.monotonic() - began < 0.1 * seconds
        measured[case] = None
        with faults.collect():
            image, label = reader.read(case, keep=True)
            measured[case] = measure_case(case, image, label, reader, dims, len(cases), align=align)

    def measure_if_in_time(index: int) -> None:
        spent = time.monotonic() - began
        # A sample is as good as most of the cases, so more time is spent only if all can be measured.
        allowed = seconds if index < _AMPLE_SAMPLE else seconds / 2
        if index < 4 or spent < 0.4 * allowed or spent * len(cases) / index < allowed:
            measure(cases[index])

    def read_values(case: Case) -> set[int]:
        with faults.collect():
            return reader.label_values(case)
        return set()

    list(map_in_threads(measure_if_in_time, range(len(cases))))
    seconds_per_case = (time.monotonic() - began) / max(len(measured), 1)
    rest = [case for case in cases if case not in measured]
    unread = dict(zip(rest, map_in_threads(read_values, rest), strict=True))
    list(map_in_threads(measure, _cover_rare_classes(filter(None, measured.values()), unread, set(training))))

    facts, channels = _keep_usual_channels(list(filter(None, map(measured.get, cases))), faults)
    unread = {case: values for case, values in unread.items() if case not in measured}
    return Survey(facts, unread, channels, seconds_per_case)


def _cover_rare_classes(measured: Iterable[CaseFacts], unread: dict[Case, set[int]], training: set[Case]) -> list[Case]:
    """Return the unread cases to measure so that each label value has three training cases and one validation case."""
    counts = Counter((value, facts.case in training) for facts in measured for value in facts.values)
    needed = []
    for case, values in unread.items():
        is_training = case in training
        if any(counts[value, is_training] < (3 if is_training else 1) for value in values):
            needed.append(case)
            counts.update((value, is_training) for value in values)
    return needed


def _keep_usual_channels(cases: list[CaseFacts], faults: Faults) -> tuple[list[CaseFacts], int]:
    """Return the cases that have the most common number of channels, and that number. The others are errors."""
    if all(facts.channels == 1 or facts.is_grey for facts in cases):
        return cases, 1
    count = Counter(facts.channels for facts in cases).most_common(1)[0][0]
    usual = {facts.case: facts for facts in cases if facts.channels == count or (count == 1 and facts.is_grey)}
    faults += [
        f"{facts.case.images[0]}: its case has {facts.channels} channel(s), but {next(iter(usual)).name} has {count}. "
        "Give every case the same channels."
        for facts in cases
        if facts.case not in usual
    ]
    return list(usual.values()), count


def map_in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `work(item)` for each item, using threads only if calls prove slow: fast calls mostly hold the GIL."""
    began = time.monotonic()
    for done, item in enumerate(items, 1):
        yield work(item)
        if done > 1 and time.monotonic() - began > _SECONDS_WORTH_A_THREAD * (done + 10):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
                yield from pool.map(work, items[done:])
            return
