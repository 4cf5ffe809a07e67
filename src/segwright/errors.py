"""The errors that reach users as a message, with no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_FAULTS_SHOWN = 20


class InputError(ValueError):
    """The user's files or settings are wrong. The message names the file, the cause and the remedy."""


class TrainingError(RuntimeError):
    """Training cannot go on. The last checkpoint is intact."""


def require_extra(extra: str, purpose: str, *packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise InputError(f'{purpose} needs the extra {extra}. Install it: pip install "segwright[{extra}]"')


class Faults(list[str]):
    """Gathers what is wrong with an input, so that the user hears all of it at once."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        """An `InputError` ends only this block."""
        try:
            yield
        except InputError as error:
            if str(error) not in self and str(error) != self._message():  # `refuse` may be what ended it
                self.append(str(error))

    def refuse(self, heading: str = "") -> None:
        """Raises them as one error, if there are any."""
        if self:
            raise InputError(self._message(heading))

    def _message(self, heading: str = "") -> str:
        if len(self) == 1 and not heading:
            return self[0]
        rest = [f"and {len(self) - _FAULTS_SHOWN} more."] * (len(self) > _FAULTS_SHOWN)
        return "\n- ".join([heading or f"{len(self)} faults:", *self[:_FAULTS_SHOWN], *rest])


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """The first few items of a list that may be long, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def format_shape(numbers: Iterable[float]) -> str:
    """A shape or a spacing, for a message: `40 x 56 x 40`."""
    return " x ".join(f"{n:.4g}" if isinstance(n, float) else str(n) for n in numbers)
