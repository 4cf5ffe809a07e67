"""Train a model on images or texts: one run or a cross-validation, on one rank or several."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from segwright.api.in_memory import store_training_data
from segwright.api.load import find_path, load
from segwright.arguments import check_arguments
from segwright.engine.devices import avoid_apple_gpu
from segwright.engine.loop import Plugin
from segwright.evaluation.output import format_scores
from segwright.inference.model import Model
from segwright.logs import log, show_log
from segwright.methods.user_parts import Measure, UserParts
from segwright.metrics.scores import Scores
from segwright.networks.custom_architecture import Network
from segwright.runs.cross_validation import cross_validate
from segwright.runs.images import ImageExperiment
from segwright.runs.job import Duration, Job, distributed_context
from segwright.runs.texts.dataset import is_text_job
from segwright.runs.texts.training import TextExperiment
from segwright.runs.trainer import Trainer
from segwright.storage.paths import PathLike


@check_arguments
def train(
    data: Any,
    run: PathLike,
    *,
    labels: Any = None,
    time: Duration | None = None,
    steps: int | None = None,
    fold: int | str = 0,
    task: str | None = None,
    channels: str | int | Sequence[str | int] | None = None,
    seed: int = 0,
    methods: str | Sequence[str] = (),
    config: PathLike | Sequence[PathLike] | None = None,
    settings: Mapping[str, Any] | None = None,
    init: PathLike | Model | None = None,
    network: Network | None = None,
    loss: Measure | None = None,
    metrics: Mapping[str, Measure] | None = None,
    plugins: Sequence[Plugin] = (),
    device: str = "auto",
    quiet: bool = False,
) -> Model:
    """Train on one or more data folders, write the run's folder, and return the final model.

    Repeating the call resumes the run, and a larger budget continues a finished one.

    Args:
        data: A data folder or a CSV of cases. Several are merged. Or a list, or a dictionary by case name, of arrays,
            volumes, or SimpleITK or nibabel images: either with `labels`, or as pairs of image and label.
        run: The output folder.
        labels: The labels of images in memory, in the same order or by the same names.
        time: The time budget for the whole call: `"10m"` (default), seconds or a timedelta.
        steps: A number of steps, instead of `time`. Such a run is repeatable bit for bit on one CPU.
        fold: The validation fold, `"all"` to train on every case, or `"cv"` for a cross-validation.
        task: `semantic`, `instances`, `count`, `detect`, `classify` or a plug-in. By default, inferred from the labels.
        channels: The channels that the network sees, by name or by number from 0. By default, all.
        seed: The random seed for the weights, the patches and the augmentation.
        methods: Training methods to enable, such as `"mixup"` or `"swa"`: the names that `--with` takes.
        config: One or more YAML files of settings.
        settings: Parts of the plan, by dotted key, which override `config`.
        init: A model or a pre-training run to start from.
        network: A custom network. For this and the next three, see `docs/how-to/extending.md`.
        loss: A custom loss function.
        metrics: Extra validation metrics, by name.
        plugins: Plug-ins that the training loop calls.
        device: `auto`, `cpu`, `mps`, `cuda`, `cuda:N`, or several, as in `cuda:0,1`.
        quiet: Show only warnings, and no progress bar.
    """
    with show_log(quiet=quiet), store_training_data(data, labels) as stored:
        settings = settings if channels is None else {**(settings or {}), "channels": channels}
        start = None if init is None else find_path(init, network)
        user_parts = UserParts(network=network, loss=loss, metrics=metrics or {}, plugins=plugins)
        job = Job.create(stored, time, steps, fold, task, seed, methods, config, settings, start, user_parts, device)
        scores = run_job(job, Path(run), quiet=quiet)
        if scores:
            log.info("%s", f"{format_scores(scores)}\nReport: {Path(run) / 'report.html'}")
        return load(run, device=str(job.device), network=network)


def run_job(job: Job, path: Path, *, quiet: bool) -> Scores:
    """Train in the folder `path`, and return the final scores. Ranks other than 0 return an empty dict."""
    with distributed_context(job, path) as job:
        if is_text_job(job):
            job = job.on(avoid_apple_gpu(job.device, "texts"))
            return Trainer(TextExperiment(job, path), quiet=quiet).train()
        if job.each_fold:
            return cross_validate(job, path, quiet=quiet)
        return Trainer(ImageExperiment(job, path), quiet=quiet).train()
