"""Writing results, and never over a file of the user's."""

from pathlib import Path

from segwright.errors import InputError
from segwright.storage.provenance import Origin, last_origin, recording, unedited_origin
from segwright.volumes import legacy_marks
from segwright.volumes.formats import _OF_SEVERAL_FILES, write
from segwright.volumes.volume import Volume


def is_own(path: Path) -> bool:
    """Whether a command of Segwright's wrote the file, and nobody has edited it since."""
    if last_origin(path) is None:
        return legacy_marks.is_unedited(path)
    origin = unedited_origin(path)
    return origin is not None and not origin.saved_by_user


def require_replaceable(path: Path, kind: str = "a file") -> None:
    """Refuses a path where writing would lose a file of the user's. `kind` names what belongs there."""
    is_empty = path.is_file() and not path.stat().st_size
    if not path.exists() or is_empty or is_own(path):
        return
    origin = last_origin(path)
    was_own = not origin.saved_by_user if origin else legacy_marks.is_mask(path)
    cause = "was edited" if was_own else f"is not {kind} that Segwright wrote, or was edited"
    raise InputError(
        f"{path}: {cause}. This command would overwrite it, and its content would be lost. "
        "Move it, or write to another place."
    )


def save_result(volume: Volume, path: Path, origin: Origin) -> None:
    """Writes a mask or a map, and records what it was made from."""
    require_replaceable(path, "a mask")
    with recording(path, origin, several_files=path.name.lower().endswith(_OF_SEVERAL_FILES)) as aside:
        write(volume, aside, line=None if hasattr(volume.voxels, "strides") else "Segwright")
