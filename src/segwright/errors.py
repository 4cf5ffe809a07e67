"""The errors that reach users as a message, with no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_MAX_ERRORS_SHOWN = 20


class InputError(ValueError):
    """The user's files or settings are wrong. The message names the file, the cause and the remedy."""


class TrainingError(RuntimeError):
    """Training cannot continue. The last checkpoint is intact."""


def require_extra(extra: str, purpose: str, *packages: str) -> None:
    """Raise an `InputError` that says how to install the extra, unless all the packages are installed."""
    if not all(map(find_spec, packages)):
        raise InputError(f'{purpose} needs the extra {extra}. Install it: pip install "segwright[{extra}]"')


class Faults(list[str]):
    """A list of an input's error messages, collected so that the user sees them all at once."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Add the message of an `InputError` in the block to the list, and continue after the block."""
        try:
            yield
        except InputError as error:
            if str(error) not in self and str(error) != self._message():  # `refuse` may have raised the error
                self.append(str(error))

    def refuse(self, heading: str = "") -> None:
        """Raise all the messages as one `InputError`, if there are any."""
        if self:
            raise InputError(self._message(heading))

    def _message(self, heading: str = "") -> str:
        if len(self) == 1 and not heading:
            return self[0]
        rest = [f"and {len(self) - _MAX_ERRORS_SHOWN} more."] if len(self) > _MAX_ERRORS_SHOWN else []
        return "\n- ".join([heading or f"{len(self)} faults:", *self[:_MAX_ERRORS_SHOWN], *rest])


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Return the first `limit` items as text for a message: `a, b, c and 7 more`."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def format_shape(numbers: Iterable[float]) -> str:
    """Return a shape or a spacing as text for a message: `40 x 56 x 40`."""
    return " x ".join(f"{n:.4g}" if isinstance(n, float) else str(n) for n in numbers)
