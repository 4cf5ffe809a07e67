"""The package's log, shown on the error stream."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: the progress bar replaces the stream while it is shown.
        print("Warning: " * (record.levelno == logging.WARNING) + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def showing_notes(*, quiet: bool = False) -> Iterator[None]:
    """With `quiet`, warnings only. A program that has set up logging keeps its own way."""
    logger, handler = logging.getLogger("segwright"), _Notes()
    level = logger.level
    if not logger.hasHandlers():
        logger.addHandler(handler)
        logger.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
