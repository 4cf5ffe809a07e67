"""What the user asked for, checked before any data is read."""

import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from segwright.datasets.splits import Fold
from segwright.engine.budget import Budget
from segwright.engine.hardware import find_device
from segwright.errors import InputError
from segwright.planning.settings import Settings, gather
from segwright.tasks import require_task

PathLike = str | os.PathLike[str]
Duration = str | float | timedelta


@dataclass(frozen=True, kw_only=True)
class Job:
    data: Path
    budget: Budget
    fold: Fold
    seed: int
    config: Path | None
    settings: Settings
    """Those of the config file too."""
    device: torch.device
    began: float
    """When the budget began to run, by `time.monotonic`."""

    @staticmethod
    def of(
        data: PathLike,
        *,
        duration: Duration | None,
        steps: int | None,
        fold: int | str,
        task: str | None,
        seed: int,
        config: PathLike | None,
        settings: Mapping[str, Any] | None,
        device: str,
        began: float | None = None,
    ) -> "Job":
        began = time.monotonic() if began is None else began
        require_task(task)
        if not isinstance(seed, int) or seed < 0:
            raise InputError(f"The seed is {seed!r}. Give a whole number of at least 0.")
        if not (fold := str(fold).strip().lower()).isdecimal() and fold != "all":
            raise InputError(f"The fold is '{fold}'. Give a number from 0, or all.")
        if not isinstance(config, str | os.PathLike | None):
            raise InputError("config is the path of a file. Give a dictionary to settings instead.")
        config = None if config is None else Path(config)
        return Job(
            data=Path(data),
            budget=Budget.of(duration, steps),
            fold="all" if fold == "all" else int(fold),
            seed=seed,
            config=config,
            settings=gather(config, settings),
            device=find_device(device),
            began=began,
        )

    @property
    def deadline(self) -> float:
        """Infinite under a budget of steps."""
        return self.began + (self.budget.seconds or math.inf)
