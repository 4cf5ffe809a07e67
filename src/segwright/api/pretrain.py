"""Pre-train an encoder on unlabelled texts, 2D images and volumes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from segwright.arguments import check_arguments
from segwright.engine.devices import avoid_apple_gpu
from segwright.logs import show_log
from segwright.pretraining.run import run_pretraining
from segwright.runs.job import Duration, Job
from segwright.storage.paths import PathLike


@check_arguments
def pretrain(
    config: PathLike,
    run: PathLike,
    *,
    time: Duration | None = None,
    steps: int | None = None,
    seed: int = 0,
    methods: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> dict[str, Any]:
    """Train one encoder on the config's stages in turn, and return the contents of `RUN/stages.json`.

    Repeating the call resumes, and trains any added stages. With no new stage, a larger budget continues the last.

    Args:
        config: A YAML file that lists the `stages`, and any settings.
        run: The output folder.
        time: The time budget, as for `train`. It is divided among the stages to be trained.
        steps: The number of steps for each stage, instead of `time`.
        seed: The random seed.
        methods: Training methods to enable, as for `train`.
        settings: Settings by dotted key, which override `config`.
        device: `auto`, `cpu`, `mps`, `cuda`, `cuda:N`, or several, as in `cuda:0,1`.
        quiet: Show only warnings, and no progress bar.
    """
    with show_log(quiet=quiet):
        job = Job.create(config, duration=time, steps=steps, seed=seed, methods=methods, device=device)
        job = job.on(avoid_apple_gpu(job.device, "pre-training"))
        return run_pretraining(job, Path(run), settings or {}, quiet=quiet)
