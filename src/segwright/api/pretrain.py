"""Pre-train an encoder on unlabelled texts, pictures and volumes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from segwright.logs import show_log
from segwright.pretraining.run import run_pretraining
from segwright.runs.job import Duration, Job
from segwright.storage.paths import PathLike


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
    """Train one encoder on the config's stages in turn, and return what `RUN/stages.json` holds.

    Repeating the call resumes, and trains any stage that was added. Those stages share the `time`, and each gets the
    `steps`. With no new stage, a larger budget continues the last one. `methods` are the names that `--with` takes.
    """
    with show_log(quiet=quiet):
        job = Job.create(config, duration=time, steps=steps, seed=seed, methods=methods, device=device)
        return run_pretraining(job, Path(run), settings or {}, quiet=quiet)
