"""How a prediction trades memory for speed."""

import math
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """What a prediction may hold in memory beyond the least that it needs. No budget changes a result."""

    sum_bytes: float = math.inf
    """For the scores that windows are still being added to. If they need more, they go to a file in `scratch`."""
    scratch: Path | None = None
    keeps_all_networks: bool = True
    """Whether an ensemble's networks all stay loaded, or only the one in use."""
    overlaps_io: bool = False
    """Whether the next case is read, and the last one written, while the network runs."""
    preprocesses_ahead: bool = False
    """Whether the next case is preprocessed too. On a CPU that would only take cores from the network."""
    keeps_freed_memory: bool = False
    workers: int = 1


UNLIMITED = MemoryBudget()
