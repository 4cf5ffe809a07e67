"""`segwright.Learner`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segwright.arguments import check_arguments
from segwright.errors import InputError
from segwright.inference.model import Model
from segwright.logs import show_log
from segwright.runs.job import Job
from segwright.runs.live import PLANNED_STEPS, LiveRun
from segwright.storage.origins import Origin, write_with_origin
from segwright.storage.paths import PathLike
from segwright.volumes.saving import require_replaceable


class Learner:
    """Learns from a data set while its labels are being drawn. Use it from one thread at a time.

    Args:
        data: A data folder, usually with `images/` and `scribbles/`. Every labelled case trains.
        task: `semantic` or `instances`. By default, inferred from the labels.
        seed: The random seed.
        settings: Parts of the plan, as for `train`.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
    """

    @check_arguments
    def __init__(
        self,
        data: PathLike,
        *,
        task: str | None = None,
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
    ) -> None:
        job = Job.create(data, steps=PLANNED_STEPS, fold="all", task=task, seed=seed, settings=settings, device=device)
        self._run = LiveRun(job)

    @property
    def steps(self) -> int:
        """The number of training steps since it last began anew, as it does when a class is added."""
        return self._run.steps

    @check_arguments
    def train(self, seconds: float) -> Model:
        """Read the labels that have changed, train for about that long, and return the model so far.

        Labels from which nothing can be learnt yet raise an `InputError`. A later call may succeed.
        """
        with show_log(quiet=True):
            return self._run.train(seconds)

    @check_arguments
    def save(self, path: PathLike) -> Path:
        """Write the model so far as a `.safetensors` file, which `load`, `predict` and `--init` take."""
        path = Path(path)
        if not self.steps or path.suffix != ".safetensors":
            raise InputError(f"{path}: only a trained model can be saved, and only as a .safetensors file.")
        require_replaceable(path)
        with write_with_origin(path, Origin()) as aside:
            self._run.checkpoint().write(aside)
        return path
