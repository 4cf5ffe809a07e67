"""Writing a file under a temporary name and renaming it, so that no reader sees a partial file."""

import errno
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from segwright.errors import InputError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def make_folder(folder: Path) -> None:
    """Create the folder and its parents, or raise an `InputError`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{folder}: cannot be made a folder ({error.strerror}). Choose another path.") from error


@contextmanager
def atomic_write(path: Path, *, sync: bool = False, keep_as: Path | None = None) -> Iterator[Path]:
    """Yield a hidden path with the same extension, which is renamed to `path` if the block succeeds.

    With `sync` the bytes reach the disk before the rename. The file that is replaced moves to `keep_as`.
    """
    make_folder(path.parent)
    if path.is_dir():
        raise InputError(f"{path}: is a folder. Give the name of a file to write.")
    temporary = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temporary
        if sync:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        if keep_as is not None and path.exists():
            path.replace(keep_as)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_write_files(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a folder, or a header with files beside it. All move into place, the header last."""
    make_folder(path.parent)
    with tempfile.TemporaryDirectory(prefix=f".{os.getpid()}.", dir=path.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new / path.name
        companions = [part for part in new.iterdir() if part.name != path.name]
        was_interrupted = len(list(path.parent.glob(f".*/new/{glob.escape(path.name)}"))) > 1
        existing = [part.name for part in companions if (path.parent / part.name).exists()]
        if existing and not path.exists() and not was_interrupted:
            raise InputError(f"{path}: its voxels would overwrite {existing[0]}. Choose another name.")
        if path.exists():  # an old header must never describe the new voxels
            path.replace(Path(scratch, "old"))
        for part in (*companions, new / path.name):
            part.replace(path.parent / part.name)


def remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of a killed process. No other process may be writing to the folder."""
    for path in folder.glob(".*"):
        if re.match(r"\.\d+\.", path.name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically, and flush it to the disk."""
    with atomic_write(path, sync=True) as temporary:
        temporary.write_text(text, encoding="utf-8")
