"""Warnings about the images given to a model. Those of one command come together, one for each cause."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from segwright.errors import format_list

_FEWEST_TO_POOL = 3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Doubt:
    name: object
    message: str
    """A logging format whose first field is the image."""
    fields: tuple[object, ...] = ()
    evidence: float = math.inf
    needed: float = 0.0
    """The evidence at which a single image is named."""
    needed_by_most: float = 0.0
    """The evidence at which images are named together, if most of them give it."""
    caution: float = 0.0
    """Among n images it takes this times log n more, or chance would name some."""


_gathering: list[list[Doubt]] = []  # not a context variable, since the workers' threads add to it


def report(doubt: Doubt) -> None:
    """Warns if the evidence suffices: at once, or at the end of `gathering_doubts`."""
    if _gathering:
        _gathering[-1].append(doubt)
    else:
        _warn([doubt])


@contextmanager
def gathering_doubts(*, enabled: bool = True) -> Iterator[None]:
    if not enabled:
        yield
        return
    doubts: list[Doubt] = []
    _gathering.append(doubts)
    try:
        yield
    finally:
        _gathering[:] = [other for other in _gathering if other is not doubts]
        by_cause: dict[str, dict[str, Doubt]] = defaultdict(dict)
        for doubt in sorted(doubts, key=lambda doubt: str(doubt.name)):
            by_cause[doubt.message].setdefault(str(doubt.name), doubt)  # each model of an ensemble reports it
        for alike in by_cause.values():
            _warn(list(alike.values()))


def _warn(doubts: Sequence[Doubt]) -> None:
    """Weak evidence counts if most images give it."""
    if len(doubts) >= _FEWEST_TO_POOL and median(doubt.evidence for doubt in doubts) > doubts[0].needed_by_most:
        held = [doubt for doubt in doubts if doubt.evidence > 0]
    else:
        held = [doubt for doubt in doubts if doubt.evidence > doubt.needed + doubt.caution * math.log(len(doubts))]
    if held:
        first, *others = held
        like = f" (like {format_list((Path(str(other.name)).name for other in others), 3)})" if others else ""
        log.warning(first.message, f"{first.name}{like}", *first.fields)
