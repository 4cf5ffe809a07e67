"""The errors that reach users as a message, with no traceback."""

from collections.abc import Iterable


class InputError(ValueError):
    """The user's files or settings are wrong. The message names the file, the cause and the remedy."""


class TrainingError(RuntimeError):
    """Training cannot go on. The last checkpoint is intact."""


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items of a list that may be long, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def by(numbers: Iterable[float]) -> str:
    """A shape or a spacing, for a message: `40 x 56 x 40`."""
    return " x ".join(f"{n:.4g}" if isinstance(n, float) else str(n) for n in numbers)
