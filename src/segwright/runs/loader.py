"""The plug-in that reads the remaining training cases between steps, so that training need not wait for them all."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from segwright.data.case import Case
from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report
from segwright.errors import InputError
from segwright.sampling.patches import Example

LEAST_SHARE, MOST_SHARE = 0.25, 0.5
"""Of the time, while cases wait. It takes more than the least only if all cases then join."""
_TIME_TO_JOIN = 0.8  # of the time that is left: a case that joins later would hardly be drawn
_SECONDS_WORTH_A_THREAD = 0.02
_LEAST_GROWTH = 0.02  # of the list: a classifier balances all its examples anew whenever some join
_THREADS = min(os.cpu_count() or 1, 6)
log = logging.getLogger(__name__)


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
        self._faults: list[str] = []
        self._seconds = 0.0
        self._count = 0
        self._credit = 0.0  # the seconds that reading may take now

    @property
    def warnings(self) -> list[str]:
        """For the report. They name no file."""
        found = []
        if self._faults:
            found.append(f"{len(self._faults)} case(s) have a fault, and were left out. `segwright check` lists them.")
        if self._waiting:
            found.append(
                f"The time allowed training on {len(self._examples)} of the {self._total} training cases, drawn at "
                "random. The same command with a larger --time goes on, and adds the others."
            )
        return found

    def after_step(self, loop: Loop, report: Report) -> None:
        if not self._waiting:
            return
        share = self._share()
        self._credit += report.seconds * share / (1 - share)
        while self._waiting and self._credit > 0 and loop.progress < 1:
            self._load_next()
        if not self._waiting or len(self._arrived) >= _LEAST_GROWTH * len(self._examples):
            self._examples.extend(self._arrived)
            self._arrived.clear()
        if not self._waiting:
            report.tell(f"All {len(self._examples)} training cases are in use.")

    def _share(self) -> float:
        needed = len(self._waiting) * self._seconds / max(self._count, 1)
        available = _TIME_TO_JOIN * (self._deadline - time.monotonic())
        return MOST_SHARE if LEAST_SHARE * available < 2 * needed < 2 * MOST_SHARE * available else LEAST_SHARE

    def _load_next(self) -> None:
        began = time.monotonic()
        is_slow = self._seconds > _SECONDS_WORTH_A_THREAD * self._count
        cases = self._waiting[: _THREADS if is_slow else 1]
        del self._waiting[: len(cases)]
        if is_slow:
            with ThreadPoolExecutor(_THREADS) as pool:
                loaded = list(pool.map(self._loaded, cases))
        else:
            loaded = list(map(self._loaded, cases))
        self._arrived.extend(filter(None, loaded))
        seconds = time.monotonic() - began
        self._seconds += seconds
        self._credit -= seconds
        self._count += len(cases)

    def _loaded(self, case: Case) -> Example | None:
        try:
            return self._load(case)
        except InputError as error:  # one bad file must not cost the run
            self._faults.append(str(error))
            log.warning("%s This case is left out.", error)
            return None
