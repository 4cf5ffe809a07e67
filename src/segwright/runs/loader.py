"""Read the remaining training cases between steps, so that a short run need not wait for them all."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from segwright.data.case import Case
from segwright.data.splits.folds import Split
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report
from segwright.errors import InputError
from segwright.planning.cache import Cache
from segwright.randomness import generator
from segwright.runs.run_folder import Run
from segwright.sampling.patches import Example

MIN_LOADING_SHARE = 0.25  # of the time, for reading while cases wait
_MAX_LOADING_SHARE = 0.5  # taken only if all cases then join
_USEFUL_SHARE = 0.8  # of the time that is left: a case that joins later would hardly be drawn
_SECONDS_WORTH_A_THREAD = 0.02
_MIN_GROWTH = 0.02  # of the list: a classifier balances all its examples anew whenever some join
_THREADS = min(os.cpu_count() or 1, 6)
log = logging.getLogger(__name__)


def shuffle_cases(split: Split) -> list[Case]:
    """Return all cases shuffled, with both sides of the split spread evenly: any first part is a fair sample."""
    positions: dict[Case, float] = {}
    for side in (split.train, split.validation):
        order = generator(0, "reading").permutation(len(side))
        positions |= {side[index]: position / len(side) for position, index in enumerate(order)}
    return sorted(positions, key=positions.__getitem__)


def divide_cases(run: Run, cache: Cache) -> tuple[list[Case], list[Case], list[Case]]:
    """Return the training and validation cases to read before the first step, and the training cases to read later."""
    read_first = set(run.record.read_first or (case.name for case in run.split.cases))
    train = [case for case in run.split.train if case.name in read_first or run.job.budget.steps or cache.holds(case)]
    validation = [case for case in run.split.validation if case.name in read_first]
    validation = validation[: run.plan.validation.batches * run.plan.batch]  # patch validation would reach no others
    remaining = set(run.split.train) - set(train)
    later = [case for case in shuffle_cases(run.split) if case in remaining]
    ranks = run.job.ranks
    return train, validation, list(dict.fromkeys(later[ranks.rank :: ranks.world] + later))  # each caches for all


class Loader(Plugin):
    """Appends each waiting case to `examples`, the list that the training stream draws from."""

    name = "loader"

    def __init__(
        self, examples: list[Example], waiting: Sequence[Case], load: Callable[[Case], Example], deadline: float
    ) -> None:
        super().__init__()
        self._examples = examples
        self._waiting = list(waiting)
        self._arrived: list[Example] = []
        self._load = load
        self._deadline = deadline
        self._total = len(examples) + len(waiting)
        self._faulty: list[Case] = []
        self._seconds = 0.0
        self._count = 0
        self._credit = 0.0  # the seconds that reading may take now

    @property
    def warnings(self) -> list[str]:
        """The warnings for the report, about cases that did not train. They name no file."""
        warnings = []
        count = len(self._faulty)
        if count:
            warnings.append(f"{count} case(s) have a fault, and were left out. `segwright check` lists them.")
        if self._waiting:
            warnings.append(
                f"The time allowed training on {len(self._examples)} of the {self._total} training cases, drawn at "
                "random. The same command with a larger --time continues the run, and adds the others."
            )
        return warnings

    def after_step(self, loop: Loop, report: Report) -> None:
        if not self._waiting:
            return
        needed = len(self._waiting) * self._seconds / max(self._count, 1)
        available = _USEFUL_SHARE * (self._deadline - time.monotonic())
        is_worth_more = MIN_LOADING_SHARE * available / 2 < needed < _MAX_LOADING_SHARE * available
        share = _MAX_LOADING_SHARE if is_worth_more else MIN_LOADING_SHARE
        self._credit += report.seconds * share / (1 - share)
        while self._waiting and self._credit > 0 and loop.progress < 1:
            self._load_next()
        if not self._waiting or len(self._arrived) >= _MIN_GROWTH * len(self._examples):
            self._examples.extend(self._arrived)
            self._arrived.clear()
        if not self._waiting:
            report.log_event(f"All {len(self._examples)} training cases are in use.")

    def _load_next(self) -> None:
        began = time.monotonic()
        is_slow = self._seconds > _SECONDS_WORTH_A_THREAD * self._count
        cases = self._waiting[: _THREADS if is_slow else 1]
        del self._waiting[: len(cases)]
        with ThreadPoolExecutor(_THREADS) as pool:  # it starts no thread unless it is used
            self._arrived.extend(filter(None, (pool.map if is_slow else map)(self._try_to_load, cases)))
        seconds = time.monotonic() - began
        self._seconds += seconds
        self._credit -= seconds
        self._count += len(cases)

    def _try_to_load(self, case: Case) -> Example | None:
        try:
            return self._load(case)
        except InputError as error:  # one bad file must not cost the run
            self._faulty.append(case)
            log.warning("%s This case is left out.", error)
            return None
