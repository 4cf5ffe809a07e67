"""Train a model on images or texts: one run or a cross-validation, on one rank or several."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from segwright.api.load import load
from segwright.engine.loop import Plugin
from segwright.evaluation.output import format_scores
from segwright.inference.model import Model
from segwright.logs import show_log
from segwright.methods.user_parts import Measure, UserParts
from segwright.metrics.scores import Scores
from segwright.networks.custom_architecture import Network
from segwright.runs.cross_validation import cross_validate
from segwright.runs.images import ImageExperiment
from segwright.runs.job import Duration, Job, join_ranks
from segwright.runs.texts.dataset import is_text_job
from segwright.runs.texts.training import TextExperiment
from segwright.runs.trainer import Trainer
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
) -> Model:
    """Train on one or more data folders, write the run's folder, and return the final model.

    Repeating the call resumes the run, and a larger budget continues a finished one.
    The budget is `time` (`"10m"`, seconds or a timedelta; ten minutes by default), which covers the whole call, or
    `steps`, which is repeatable bit for bit on one CPU. `methods` are the names that `--with` takes. `settings` are
    parts of the plan, by dotted key, and go over those in the `config` file. `init` is a model to start from.
    `task` is `semantic`, `instances`, `count`, `detect`, `classify` or another package's. By default it follows from
    the labels. `network`, `loss`, `metrics` and `plugins` are your own: see `docs/how-to/extending.md`.
    """
    with show_log(quiet=quiet):
        own = UserParts(network=network, loss=loss, metrics=metrics or {}, plugins=plugins)
        job = Job.create(data, time, steps, fold, task, seed, methods, config, settings, init, own, device)
        scores = run_job(job, Path(run), quiet=quiet)
        if scores:
            log.info("%s", f"{format_scores(scores)}\nReport: {Path(run) / 'report.html'}")
        return load(run, device=str(job.device), network=network)


def run_job(job: Job, path: Path, *, quiet: bool) -> Scores:
    """Train in that folder, and return the final scores. On ranks but the first, they are empty."""
    with join_ranks(job, path) as job:
        if is_text_job(job):
            return Trainer(TextExperiment(job, path), quiet=quiet).train()
        if job.each_fold:
            return cross_validate(job, path, quiet=quiet)
        return Trainer(ImageExperiment(job, path), quiet=quiet).train()
