"""What the user asked `train` or `pretrain` to do, checked before any data is read."""

import json
import math
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch

from segwright.data.splits.folds import Fold
from segwright.engine.budget import Budget
from segwright.engine.devices import find_devices
from segwright.engine.launch import is_started_as_rank, join_process_group, select_device
from segwright.engine.ranks import Ranks
from segwright.errors import InputError
from segwright.logs import silence_log
from segwright.methods.user_parts import UserParts
from segwright.planning.settings import Settings, enable_methods
from segwright.runs.configuration import Configs, Configuration, read_training_config
from segwright.storage.paths import PathLike, display_path, parse_paths

Duration = str | float | timedelta


@dataclass(frozen=True, kw_only=True)
class Job:
    """The validated arguments of a training or pre-training command."""

    verb: Literal["train", "pretrain"] = "train"
    data: tuple[Path, ...]
    """The data sets, or for pre-training the config that lists them."""
    budget: Budget
    fold: Fold
    each_fold: bool  # True for a cross-validation
    seed: int
    config: Configuration
    settings: Settings  # merged from config files, `--set`, `--with` and Python
    init: Path | None
    user_parts: UserParts
    devices: tuple[torch.device, ...]
    device: torch.device  # the device of this process
    began: float
    """When the time budget started, by `time.monotonic`."""
    ranks: Ranks = field(default_factory=Ranks)

    @staticmethod
    def create(
        data: PathLike | Sequence[PathLike],
        duration: Duration | None = None,
        steps: int | None = None,
        fold: int | str = 0,
        task: str | None = None,
        seed: int = 0,
        methods: str | Sequence[str] = (),
        config: Configs = None,
        settings: Mapping[str, Any] | None = None,
        init: PathLike | None = None,
        user_parts: UserParts | None = None,
        device: str = "auto",
        began: float | None = None,
    ) -> "Job":
        """Check the arguments of `segwright.train`, and return them as a job."""
        began = time.monotonic() if began is None else began
        if not isinstance(seed, int) or seed < 0:
            raise InputError(f"The seed is {seed!r}. Give a whole number of at least 0.")
        fold = str(fold).strip().lower()
        if not fold.isdecimal() and fold not in ("all", "cv"):
            raise InputError(f"The fold is '{fold}'. Give a number from 0, all, or cv for each in turn.")
        user_parts = user_parts or UserParts()
        parsed = read_training_config(config, settings, task)
        enabled = enable_methods([methods] if isinstance(methods, str) else methods)
        devices = find_devices(device)
        return Job(
            data=parse_paths(data),
            budget=Budget.of(duration, parsed.steps if duration is None and steps is None else steps),
            fold="all" if fold == "all" else int(fold.replace("cv", "0")),
            each_fold=fold == "cv",
            seed=seed,
            config=parsed,
            settings=parsed.settings | enabled | user_parts.settings,
            init=None if init is None else Path(init),
            user_parts=user_parts,
            devices=devices,
            device=select_device(devices, is_given=":" in device),
            began=began,
        )

    @property
    def deadline(self) -> float:
        """When the budget ends, by `time.monotonic`. It is infinite under a budget of steps."""
        return self.began + (self.budget.seconds or math.inf)

    def on(self, device: torch.device) -> "Job":
        """Return the job on another device, or itself if that is its own."""
        return self if device == self.device else replace(self, devices=(device,), device=device)

    def elapsed(self) -> float:
        """Return the seconds spent since the budget started."""
        return time.monotonic() - self.began

    def command(self, *, private: bool) -> str:
        """Return the command that repeats this job, for a report. It has no absolute path, and none if `private`."""
        return shlex.join(["segwright", *self.arguments("NEW_RUN", None if private else display_path)])

    def arguments(self, run: str, format_path: Callable[[Path], str] | None) -> list[str]:
        """Return the command line of this job. Without `format_path`, placeholders stand for the paths."""
        words = [self.verb, *(format_path(path) if format_path else "DATA" for path in self.data), "-o", run]
        steps = self.budget.steps
        words += ["--steps", str(steps)] if steps else ["--time", f"{self.budget.seconds:.12g}s"]
        if self.verb == "train":
            words += ["--fold", "cv" if self.each_fold else str(self.fold)]
        indices = ",".join(str(n if device.index is None else device.index) for n, device in enumerate(self.devices))
        device = f"{self.device.type}:{indices}" if len(self.devices) > 1 else self.device.type
        words += ["--seed", str(self.seed), "--device", device]
        if self.init:
            words += ["--init", format_path(self.init) if format_path else "MODEL"]
        if self.config.files:
            for key, value in self.config.files.keys.items():
                words += ["--set", f"{key}={json.dumps(value) if format_path else 'FILES'}"]
        for key, value in self.settings.items():  # including the config file's, so that the command is self-contained
            words += ["--set", f"{key}={json.dumps(value)}"]
        return words


@contextmanager
def distributed_context(job: Job, path: Path) -> Iterator[Job]:
    """Yield the job with this process's rank. For several devices without torchrun, start the other ranks first."""
    arguments: Sequence[str] = ()
    if len(job.devices) > 1 and not is_started_as_rank():
        if job.user_parts.settings or job.user_parts.metrics or job.user_parts.plugins:
            raise InputError("What is given in Python cannot reach other processes. Start your script with torchrun.")
        arguments = job.arguments(str(path.resolve()), lambda file: str(file.resolve()))
    with join_process_group(job.device, len(job.devices), arguments) as ranks, silence_log(not ranks.is_main):
        yield replace(job, ranks=ranks)
        ranks.wait()  # no rank returns before the run's folder is complete
