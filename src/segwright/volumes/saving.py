"""Saving results without overwriting a user's file. Segwright's files have a record or release 0.1's signature."""

from pathlib import Path

from segwright.errors import InputError
from segwright.storage.origins import Origin, last_origin, unedited_origin
from segwright.volumes import release_0_1
from segwright.volumes.base import BaseVolume
from segwright.volumes.formats import CONTAINER_FORMATS, write
from segwright.volumes.formats.names import container, format_name


def is_unedited_output(path: Path) -> bool:
    """Return whether a Segwright command wrote the file, and nobody has edited it since."""
    if last_origin(path) is None:
        return release_0_1.is_unedited(path)
    origin = unedited_origin(path)
    return origin is not None and not origin.saved_by_user


def was_edited(path: Path) -> bool:
    """Return whether a Segwright command wrote the file, and it has been changed since."""
    origin = last_origin(path)
    was_output = not origin.saved_by_user if origin else release_0_1.is_mask(path)
    return was_output and not is_unedited_output(path)


def require_replaceable(path: Path, kind: str = "a file") -> None:
    """Refuse a path where writing would destroy a user's file. `kind` describes the expected file, for the message."""
    is_empty = path.is_file() and not path.stat().st_size
    if not path.exists() or is_empty or is_unedited_output(path):
        return
    cause = "was edited" if was_edited(path) else f"is not {kind} that Segwright wrote, or was edited"
    remedy = "Move it, or write to another path."
    raise InputError(f"{path}: {cause}. This command would overwrite it, and its content would be lost. {remedy}")


def save_result(volume: BaseVolume, path: Path, origin: Origin) -> None:
    """Write a mask or a map, and record what it was made from."""
    require_replaceable(path, "a mask")
    write(volume, path, origin)


def save_for_user(volume: BaseVolume, path: Path) -> None:
    """Write a volume for `Volume.save`. It may be a label or a correction, so no command will replace it."""
    if format_name(path) not in CONTAINER_FORMATS or container(path) != path:
        write(volume, path)
        return
    if path.exists() and not (unedited_origin(path) or is_unedited_output(path)):
        raise InputError(f"{path}: exists, and may hold other arrays, which would be lost. Choose another name.")
    write(volume, path, Origin(saved_by_user=True))  # recorded, so that it can be overwritten unless an array is added
