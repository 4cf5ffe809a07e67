"""How long a run may take: a number of steps, or wall-clock seconds."""

import math
import re
import time
from collections.abc import Callable
from datetime import timedelta

from pydantic import PositiveFloat, PositiveInt

from segwright.config import Config
from segwright.errors import InputError

DEFAULT_SECONDS = 600.0
MIN_STEPS = 40
"""A run gets this many steps even if start-up has used up its budget, since fewer give no usable model."""

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+\.?\d*|\.\d+)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)\s*"

Pace = Callable[[int], float]
"""A function from the number of steps done to the progress of the run, which is over at 1."""


class Budget(Config):
    """The length of a run. Exactly one of `seconds` and `steps` is set."""

    seconds: PositiveFloat | None = None
    steps: PositiveInt | None = None

    @staticmethod
    def of(time: str | float | timedelta | None, steps: int | None) -> "Budget":
        """Return the budget for a user's time or number of steps, or the default if both are None."""
        if steps is None:
            return Budget(seconds=DEFAULT_SECONDS if time is None else parse_duration(time))
        if time is not None:
            raise InputError("Both a time and a number of steps were given. Give one of them.")
        if not isinstance(steps, int) or steps < 1:
            raise InputError(f"The number of steps is {steps!r}. Give a whole number of at least 1.")
        return Budget(steps=steps)

    @property
    def amount(self) -> float:
        """The number of steps or of seconds."""
        return self.steps or self.seconds or 0

    def __str__(self) -> str:
        return f"{self.steps} steps" if self.steps else f"{self.seconds:g} s"


def parse_duration(duration: str | float | timedelta) -> float:
    """Return the seconds in `90s`, `10m` or `1h30m`. In Python a bare number is seconds."""
    if isinstance(duration, str):
        text = duration.strip().lower()
        parts = re.findall(_DURATION_PART, text) if re.fullmatch(f"(?:{_DURATION_PART})+", text) else []
        seconds = sum(float(number) * _SECONDS_PER_UNIT[unit[0]] for number, unit in parts)
    else:
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else float(duration)
    if not 0 < seconds < math.inf:
        raise InputError(f"The time '{duration}' is not understood. Give a length and a unit: 60s, 10m or 1h30m.")
    return max(round(seconds, 3), 0.001)  # so that it survives being written out


def pace_by_steps(steps: int) -> Pace:
    """Return the progress function of a run with a fixed number of steps."""
    return lambda step: step / steps


def pace_by_clock(deadline: float, *, progress: float = 0.0, spare_steps: float = 0) -> Pace:
    """Return a progress function that rises from `progress` to 1, `spare_steps` before `deadline`.

    It starts to rise after the first step, which may spend minutes on compiling.
    """
    began = 0.0
    first_step: int | None = None

    def pace(step: int) -> float:
        nonlocal began, first_step
        now = time.monotonic()
        if first_step is None:
            first_step = step
        if step <= first_step + 1:
            began = now
        fraction = (now - began) / (deadline - began) if deadline > began else 1.0
        fraction *= 1 + spare_steps / max(step - first_step, MIN_STEPS)
        return min(progress + (1 - progress) * fraction, step / MIN_STEPS, 1.0)

    return pace
