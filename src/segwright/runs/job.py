"""What the user asked for, checked before any data is read."""

import json
import math
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from segwright.data.splits import Fold
from segwright.engine.budget import Budget
from segwright.engine.hardware import find_devices
from segwright.engine.joining import own_device
from segwright.engine.ranks import Ranks
from segwright.errors import InputError
from segwright.methods.own_parts import UserParts
from segwright.planning.settings import Settings, turned_on
from segwright.runs.configuration import Given, for_training
from segwright.storage.paths import PathLike, display_path, paths_of

Duration = str | float | timedelta


@dataclass(frozen=True, kw_only=True)
class Job:
    data: tuple[Path, ...]
    budget: Budget
    fold: Fold
    each_fold: bool
    """Whether it is a cross-validation."""
    seed: int
    given: Given
    settings: Settings
    """Those that were given in any way."""
    init: Path | None
    own: UserParts
    devices: tuple[torch.device, ...]
    device: torch.device
    """This process's."""
    began: float
    """When the budget began to run, by `time.monotonic`."""
    ranks: Ranks = field(default_factory=Ranks)

    @staticmethod
    def of(
        data: PathLike | Sequence[PathLike],
        *,
        duration: Duration | None = None,
        steps: int | None = None,
        fold: int | str = 0,
        task: str | None = None,
        seed: int = 0,
        methods: str | Sequence[str] = (),
        config: PathLike | Sequence[PathLike] | None = None,
        settings: Mapping[str, Any] | None = None,
        init: PathLike | None = None,
        own: UserParts | None = None,
        device: str = "auto",
        began: float | None = None,
    ) -> "Job":
        began, own = time.monotonic() if began is None else began, own or UserParts()
        if not isinstance(seed, int) or seed < 0:
            raise InputError(f"The seed is {seed!r}. Give a whole number of at least 0.")
        if not (fold := str(fold).strip().lower()).isdecimal() and fold not in ("all", "cv"):
            raise InputError(f"The fold is '{fold}'. Give a number from 0, all, or cv for each in turn.")
        given, devices = for_training(config, settings, task), find_devices(device)
        named = turned_on([methods] if isinstance(methods, str) else methods)
        return Job(
            data=paths_of(data),
            budget=Budget.of(duration, given.steps if duration is None and steps is None else steps),
            fold="all" if fold == "all" else 0 if fold == "cv" else int(fold),
            each_fold=fold == "cv",
            seed=seed,
            given=given,
            settings=given.settings | named | own.settings,
            init=None if init is None else Path(init),
            own=own,
            devices=devices,
            device=own_device(devices, is_given=":" in device),
            began=began,
        )

    @property
    def deadline(self) -> float:
        """Infinite under a budget of steps."""
        return self.began + (self.budget.seconds or math.inf)

    def command(self, *, private: bool) -> str:
        """Return the command that repeats this job, for a report: with no absolute path, and if `private` with none."""
        words = self._arguments("NEW_RUN", lambda path, instead: instead if private else display_path(path), private)
        return shlex.join(["segwright", *words])

    def arguments(self, run: str) -> list[str]:
        """Return the arguments with which another process does this job."""
        return self._arguments(run, lambda path, _: str(path.resolve()), private=False)

    def _arguments(self, run: str, spelt: Callable[[Path, str], str], private: bool) -> list[str]:
        words = ["train", *(spelt(path, "DATA") for path in self.data), "-o", run]
        words += (
            ["--steps", str(self.budget.steps)] if self.budget.steps else ["--time", f"{self.budget.seconds:.12g}s"]
        )
        indices = ",".join(str(n if device.index is None else device.index) for n, device in enumerate(self.devices))
        device = f"{self.device.type}:{indices}" if len(self.devices) > 1 else self.device.type
        words += ["--fold", "cv" if self.each_fold else str(self.fold), "--seed", str(self.seed), "--device", device]
        words += ["--init", spelt(self.init, "MODEL")] if self.init else []
        for key, value in self.given.files.keys.items() if self.given.files else ():
            words += ["--set", f"{key}={'FILES' if private else json.dumps(value)}"]
        for key, value in self.settings.items():  # the config file's too, so that the command stands alone
            words += ["--set", f"{key}={json.dumps(value)}"]
        return words
