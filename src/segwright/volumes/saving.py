"""Writing results, and never over a file of the user's."""

from pathlib import Path

from segwright.errors import InputError
from segwright.storage.origins import Origin, last_origin, unedited_origin
from segwright.volumes import legacy_marks
from segwright.volumes.formats import HOLDING_MANY_ARRAYS, write
from segwright.volumes.formats.names import container, format_name
from segwright.volumes.volume import Volume


def is_own(path: Path) -> bool:
    """Whether a command of Segwright's wrote the file, and nobody has edited it since."""
    if last_origin(path) is None:
        return legacy_marks.is_unedited(path)
    origin = unedited_origin(path)
    return origin is not None and not origin.saved_by_user


def was_edited(path: Path) -> bool:
    """Whether a command of Segwright's wrote the file, and it has been changed since."""
    origin = last_origin(path)
    was_own = not origin.saved_by_user if origin else legacy_marks.is_mask(path)
    return was_own and not is_own(path)


def require_replaceable(path: Path, kind: str = "a file") -> None:
    """Refuses a path where writing would lose a file of the user's. `kind` names what belongs there."""
    is_empty = path.is_file() and not path.stat().st_size
    if not path.exists() or is_empty or is_own(path):
        return
    cause = "was edited" if was_edited(path) else f"is not {kind} that Segwright wrote, or was edited"
    raise InputError(
        f"{path}: {cause}. This command would overwrite it, and its content would be lost. "
        "Move it, or write to another place."
    )


def save_result(volume: Volume, path: Path, origin: Origin) -> None:
    """Writes a mask or a map, and records what it was made from."""
    require_replaceable(path, "a mask")
    write(volume, path, origin)


def save_for_user(volume: Volume, path: Path) -> None:
    """Writes what `Volume.save` is given. It may be a label or a correction, so no command will replace it.

    A file that can hold several arrays is recorded, so that it can be saved again while it has gained none.
    """
    if format_name(path) not in HOLDING_MANY_ARRAYS or container(path) != path:
        write(volume, path)
        return
    if path.exists() and not (unedited_origin(path) or is_own(path)):
        raise InputError(f"{path}: exists, and may hold other arrays, which would be lost. Choose another name.")
    write(volume, path, Origin(saved_by_user=True))
