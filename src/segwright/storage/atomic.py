"""Write a file aside, then rename it, so that no reader sees half of one."""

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

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{folder}: cannot be made a folder ({error.strerror}). Choose another place.") from error


@contextmanager
def atomic_write(path: Path, *, sync: bool = False, keep_as: Path | None = None) -> Iterator[Path]:
    """Yields a hidden path with the same ending, which becomes `path` if the block succeeds.

    With `sync` the bytes reach the disk before the rename. The file that is replaced moves to `keep_as`.
    """
    make_folder(path.parent)
    if path.is_dir():
        raise InputError(f"{path}: is a folder. Give the name of a file to write.")
    aside = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield aside
        if sync:
            with aside.open("rb+") as file:
                os.fsync(file.fileno())
        if keep_as is not None and path.exists():
            path.replace(keep_as)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


@contextmanager
def replacing_set(path: Path) -> Iterator[Path]:
    """As `atomic_write`, for a folder, or a header with files beside it. The header appears last."""
    make_folder(path.parent)
    with tempfile.TemporaryDirectory(prefix=f".{os.getpid()}.", dir=path.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new / path.name
        beside = [part for part in new.iterdir() if part.name != path.name]
        is_ours = path.exists() or len(list(path.parent.glob(f".*/new/{glob.escape(path.name)}"))) > 1  # or was cut off
        if not is_ours and (taken := [part.name for part in beside if (path.parent / part.name).exists()]):
            raise InputError(f"{path}: its voxels would overwrite {taken[0]}. Choose another name.")
        if path.exists():  # an old header must never describe the new voxels
            path.replace(Path(scratch, "old"))
        for part in (*beside, new / path.name):
            part.replace(path.parent / part.name)


def remove_leftovers(folder: Path) -> None:
    """Deletes what a killed process had written aside. No other process may be writing to the folder."""
    for path in folder.glob(".*"):
        if re.match(r"\.\d+\.", path.name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path, sync=True) as aside:
        aside.write_text(text, encoding="utf-8")
