"""The package's one logger, whose messages are shown on stderr, or recorded for a report."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_MAX_SIMILAR_MESSAGES = {logging.INFO: 2, logging.WARNING: 10}
log = logging.getLogger("segwright")


class _Printer(logging.Handler):
    """Prints each message once, and the same message about many files only a few times."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()
        self._kinds: Counter[object] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if text in self._shown:
            return
        self._shown.add(text)
        if record.msg != "%s":
            self._kinds[record.msg] += 1
        excess = self._kinds[record.msg] - _MAX_SIMILAR_MESSAGES.get(record.levelno, 10)
        if excess <= 1:
            self.show(f"{text} Any more of this kind are not shown." if excess == 1 else text, record)

    def show(self, text: str, record: logging.LogRecord) -> None:
        # Looked up each time: the progress bar replaces the stream while it is shown.
        print(f"Warning: {text}" if record.levelno >= logging.WARNING else text, file=sys.stderr, flush=True)


class LogRecorder(_Printer):
    """A handler that keeps the warnings, and the other messages, in lists."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []
        self.blanked: list[str] = []
        """The warnings with their arguments, which come from the data, replaced by `(...)`."""
        self.others: list[str] = []

    def show(self, text: str, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self.others.append(text)
        else:
            self.warnings.append(text)
            self.blanked.append(re.sub(r"(%[.\d]*[sdfg])+", "(...)", str(record.msg)).replace("%%", "%"))


@contextmanager
def show_log(*, quiet: bool = False) -> Iterator[None]:
    """Print the log, or with `quiet` only its warnings. An existing logging configuration is left alone."""
    handler = _Printer()
    level = log.level
    if not log.hasHandlers():
        log.addHandler(handler)
        log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def record_log(*, instead: bool = False, into: LogRecorder | None = None) -> Iterator[LogRecorder]:
    """Record the log's messages in addition to showing them. With `instead`, only record them."""
    recorded = into or LogRecorder()
    before = (log.handlers, log.propagate, log.level)
    log.handlers = [recorded, *(() if instead else log.handlers)]
    if instead:
        log.propagate = False
        log.setLevel(logging.INFO)
    try:
        yield recorded
    finally:
        log.handlers, log.propagate = before[:2]
        log.setLevel(before[2])


def silence_log(is_silent: bool) -> AbstractContextManager[object]:
    """Return a context that hides the log if `is_silent`, as on ranks that would only repeat rank 0's messages."""
    return record_log(instead=True) if is_silent else nullcontext()
