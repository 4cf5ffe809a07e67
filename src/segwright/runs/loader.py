"""Read the remaining training cases between steps, so that a short run need not wait for them all."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from segwright.data.case import Case
from segwright.data.splits.folds import Split
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report
from segwright.errors import InputError
from segwright.logs import log
from segwright.planning.cache import Cache
from segwright.randomness import generator
from segwright.runs.run_folder import Run
from segwright.sampling.patches import Example

MIN_LOADING_FRACTION = 0.25  # the fraction of wall time spent loading while cases remain
_MAX_LOADING_FRACTION = 0.5  # used only if it lets every case load in time
_USEFUL_FRACTION = 0.8  # aim to finish in this fraction of the remaining time: later cases would rarely be sampled
_MIN_SECONDS_FOR_THREADS = 0.02
_MIN_GROWTH = 0.02  # add cases only once they grow `examples` by this fraction, as a classifier rebalances each time
_THREADS = min(os.cpu_count() or 1, 6)


def shuffle_cases(split: Split) -> list[Case]:
    """Shuffle and interleave the training and validation cases, so that any prefix has the same proportions."""
    positions: dict[Case, float] = {}
    for subset in (split.train, split.validation):
        order = generator(0, "reading").permutation(len(subset))
        positions |= {subset[index]: position / len(subset) for position, index in enumerate(order)}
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
    return train, validation, list(dict.fromkeys(later[ranks.rank :: ranks.world] + later))  # ranks share the cache


class IncrementalCaseLoader(Plugin):
    """Loads the waiting cases between steps, and appends them to `examples`, which the training stream samples from."""

    name = "loader"
    noun = "training cases"

    def __init__(
        self, examples: list[Example], waiting: Sequence[Case], load: Callable[[Case], Example], deadline: float
    ) -> None:
        super().__init__()
        self._examples = examples
        self._waiting = list(waiting)
        self._loaded_not_added: list[Example] = []
        self._load = load
        self._deadline = deadline
        self._total = len(examples) + len(waiting)
        self._failed: list[Case] = []
        self._load_seconds = 0.0
        self._cases_attempted = 0
        self._credit = 0.0  # the seconds currently available for loading

    @property
    def warnings(self) -> list[str]:
        """The report's warnings about cases that were not used for training. They contain no file names."""
        warnings = []
        count = len(self._failed)
        if count:
            warnings.append(f"{count} case(s) could not be loaded, and were left out. `segwright check` lists them.")
        if self._waiting:
            warnings.append(
                f"Only {len(self._examples)} of the {self._total} {self.noun}, chosen at random, were loaded within "
                "the time budget. The same command with a larger --time continues the run, and adds the others."
            )
        return warnings

    def after_step(self, loop: Loop, report: Report) -> None:
        if not self._waiting:
            return
        needed = len(self._waiting) * self._load_seconds / max(self._cases_attempted, 1)
        available = _USEFUL_FRACTION * (self._deadline - time.monotonic())
        should_load_faster = MIN_LOADING_FRACTION * available / 2 < needed < _MAX_LOADING_FRACTION * available
        fraction = _MAX_LOADING_FRACTION if should_load_faster else MIN_LOADING_FRACTION
        self._credit += report.seconds * fraction / (1 - fraction)
        while self._waiting and self._credit > 0 and loop.progress < 1:
            self._load_next()
        if not self._waiting or len(self._loaded_not_added) >= _MIN_GROWTH * len(self._examples):
            self._examples.extend(self._loaded_not_added)
            self._loaded_not_added.clear()
        if not self._waiting:
            report.log_event(f"All {len(self._examples)} {self.noun} are in use.")

    def _load_next(self) -> None:
        began = time.monotonic()
        is_slow = self._load_seconds > _MIN_SECONDS_FOR_THREADS * self._cases_attempted
        cases = self._waiting[: _THREADS if is_slow else 1]
        del self._waiting[: len(cases)]
        with ThreadPoolExecutor(_THREADS) as pool:  # it starts no thread unless it is used
            self._loaded_not_added.extend(filter(None, (pool.map if is_slow else map)(self._try_to_load, cases)))
        seconds = time.monotonic() - began
        self._load_seconds += seconds
        self._credit -= seconds
        self._cases_attempted += len(cases)

    def _try_to_load(self, case: Case) -> Example | None:
        try:
            return self._load(case)
        except InputError as error:  # one bad file must not end the run
            self._failed.append(case)
            log.warning("%s This case is left out.", error)
            return None
