"""Training: one run, or a cross-validation, on one rank or several."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segwright.engine.joining import is_started_as_rank, joined
from segwright.engine.protocols import Plugin
from segwright.errors import InputError
from segwright.inference.model import Model
from segwright.inference.texts import TextModel
from segwright.logs import show_log, silence_log
from segwright.methods.own_parts import Measure, Network, UserParts
from segwright.reports.tables import class_table
from segwright.runs.cross_validation import cross_validate
from segwright.runs.job import Duration, Job
from segwright.runs.run_folder import RunFolder
from segwright.runs.single_run import Outcome, run_once
from segwright.runs.texts.examples import is_of_texts
from segwright.runs.texts.training import train_on_texts
from segwright.storage.paths import PathLike

log = logging.getLogger(__name__)


def train(
    data: PathLike | Sequence[PathLike],
    run: PathLike,
    *,
    time: Duration | None = None,
    steps: int | None = None,
    fold: int | str = 0,
    task: str | None = None,
    seed: int = 0,
    methods: str | Sequence[str] = (),
    config: PathLike | Sequence[PathLike] | None = None,
    settings: Mapping[str, Any] | None = None,
    init: PathLike | None = None,
    network: Network | None = None,
    loss: Measure | None = None,
    metrics: Mapping[str, Measure] | None = None,
    plugins: Sequence[Plugin] = (),
    device: str = "auto",
    quiet: bool = False,
) -> Model | TextModel:
    """Trains on a data folder, or on several, writes the run folder, and returns the final model. Repeating it resumes.

    The budget is `time` (`"10m"`, seconds or a timedelta; ten minutes by default), which covers the whole call, or
    `steps`, which is repeatable bit for bit on one CPU. `methods` are the names that `--with` takes. `settings` are
    parts of the plan, by dotted key, and go over those in the `config` file. `init` is a model to start from.
    `task` is `semantic`, `instances`, `count`, `detect` or `classify`, and by default follows from the labels.
    `network`, `loss`, `metrics` and `plugins` are your own: see `docs/how-to/extending.md`.
    """
    with show_log(quiet=quiet):
        job = Job.of(
            data,
            duration=time,
            steps=steps,
            fold=fold,
            task=task,
            seed=seed,
            methods=methods,
            config=config,
            settings=settings,
            init=init,
            own=UserParts(network=network, loss=loss, metrics=metrics or {}, plugins=plugins),
            device=device,
        )
        outcome = run_job(job, Path(run), quiet=quiet)
        if outcome.scores:
            log.info("%s", f"{class_table(outcome.scores)}\nReport: {RunFolder(Path(run)).report}")
    return outcome.model


def run_job(job: Job, path: Path, *, quiet: bool) -> Outcome:
    starts_others = len(job.devices) > 1 and not is_started_as_rank()
    if starts_others and any(part is not None and part not in ((), [], {}) for part in vars(job.own).values()):
        raise InputError("What is given in Python cannot reach other processes. Start your script with torchrun.")
    arguments = job.arguments(str(path.resolve())) if starts_others else ()
    with joined(job.device, len(job.devices), arguments) as ranks, silence_log(not ranks.writes):
        if is_of_texts(job := replace(job, ranks=ranks)):
            outcome = Outcome(*train_on_texts(job, path, quiet=quiet))
        else:
            outcome = (cross_validate if job.each_fold else run_once)(job, path, quiet=quiet)
        ranks.wait()  # no rank goes on before the run's folder is complete
        return outcome
