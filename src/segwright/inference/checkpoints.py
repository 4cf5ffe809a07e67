"""Find and read a run's checkpoints. Each checkpoint is a single file that contains a complete model."""

from pathlib import Path

from segwright.errors import InputError
from segwright.logs import log
from segwright.storage.checkpoint import Checkpoint, DamagedError, read_checkpoint

CHECKPOINT_NAMES = ("final", "best", "latest")


def checkpoint_path(run: Path, name: str) -> Path:
    """Return the file of a run's checkpoint of that name."""
    return run / "checkpoints" / f"{name}.safetensors"


def read_latest(run: Path) -> Checkpoint | None:
    """Return the newest undamaged checkpoint, or None if the run has not saved one."""
    latest = checkpoint_path(run, "latest")
    previous = checkpoint_path(run, "previous")
    if latest.exists():
        try:
            return read_checkpoint(latest)
        except DamagedError:
            if not previous.exists():
                raise
            log.warning("%s is damaged. The checkpoint before it is used.", latest)
    return read_checkpoint(previous) if previous.exists() else None


def read_model(path: Path, checkpoint: str | None) -> Checkpoint:
    """Read a model file, or a run's checkpoint: by default the final checkpoint, or else the latest."""
    if checkpoint not in (None, *CHECKPOINT_NAMES) and not checkpoint_path(path, str(checkpoint)).is_file():
        raise InputError(f"There is no checkpoint called '{checkpoint}'. Give one of {', '.join(CHECKPOINT_NAMES)}.")
    if path.is_file():
        if checkpoint:
            raise InputError(f"{path}: is one model, so no checkpoint can be chosen. Give the run's folder instead.")
        return read_checkpoint(path)
    if not path.is_dir():
        raise InputError(f"{path}: does not exist. Give a model's file, or the folder that `segwright train` wrote.")
    chosen = checkpoint_path(path, checkpoint or "final")
    if checkpoint != "latest" and chosen.exists():
        try:
            return read_checkpoint(chosen)
        except DamagedError as error:
            latest = None if checkpoint else read_latest(path)
            if latest is None:
                raise InputError(f"{error} Try --checkpoint latest.") from error
            log.warning("%s is damaged. The checkpoint from step %d is used.", chosen, latest.record["step"])
            return latest
    latest = read_latest(path)
    if latest is None:
        raise InputError(f"{path}: holds no trained model. Give the folder that `segwright train` wrote.")
    if checkpoint in ("final", "best"):
        raise InputError(f"{path}: has no {checkpoint} checkpoint yet. Finish the run, or choose the latest.")
    if checkpoint is None:
        log.warning("%s is not finished. Its latest checkpoint is used, from step %d.", path, latest.record["step"])
    return latest
