"""Log warnings about a model's input images. Within a command, warnings with the same cause are merged."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from segwright.errors import format_list
from segwright.logs import log


@dataclass(frozen=True)
class ImageWarning:
    """A warning about one image, logged only if its evidence exceeds a threshold. By default it is always logged."""

    name: object
    message: str
    """A logging format whose first field is the image's name."""
    fields: tuple[object, ...] = ()
    evidence: float = math.inf
    threshold: float = 0.0
    """The evidence above which a single image is named."""
    pooled_threshold: float = 0.0
    """The median evidence above which images are named together."""
    penalty: float = 0.0
    """Among n images the threshold rises by this times log n, so that none is named by chance."""
    rank: int = 0
    """Above 0 for rival explanations of how images look. Within a pool, only the highest that applies is logged."""


_pools: list[list[ImageWarning]] = []  # not a context variable, since the workers' threads add to it


def emit_warning(warning: ImageWarning) -> None:
    """Log the warning if its evidence suffices: at once, or at the end of `pool_warnings`."""
    if _pools:
        _pools[-1].append(warning)
    else:
        _log_together([warning])


def is_pooling() -> bool:
    """Return whether warnings are being held back."""
    return bool(_pools)


@contextmanager
def pool_warnings(*, enabled: bool = True) -> Iterator[None]:
    """Hold back the warnings within the context, and then log one warning for each cause."""
    pool: list[ImageWarning] = []
    if enabled:
        _pools.append(pool)
    try:
        yield
    finally:
        _pools[:] = [other for other in _pools if other is not pool]
        by_cause: dict[str, dict[str, ImageWarning]] = defaultdict(dict)
        for warning in sorted(pool, key=lambda warning: str(warning.name)):
            by_cause[warning.message].setdefault(str(warning.name), warning)  # each model of an ensemble emits it
        logged_rank = 0
        for warnings in sorted((list(each.values()) for each in by_cause.values()), key=lambda each: -each[0].rank):
            if not 0 < warnings[0].rank < logged_rank and _log_together(warnings):
                logged_rank = max(logged_rank, warnings[0].rank)


def _log_together(warnings: Sequence[ImageWarning]) -> bool:
    count = len(warnings)
    if count >= 3 and median(each.evidence for each in warnings) > warnings[0].pooled_threshold:
        named = [each for each in warnings if each.evidence > 0]  # weak evidence counts if most images show it
    else:
        named = [each for each in warnings if each.evidence > each.threshold + each.penalty * math.log(count)]
    if named:
        first, *others = named
        examples = f" (like {format_list((Path(str(other.name)).name for other in others), 3)})" if others else ""
        log.warning(first.message, f"{first.name}{examples}", *first.fields)
    return bool(named)
