"""The records by which Segwright recognises its own files.

`.segwright/NAME.json` beside each file contains its digest, and what it was made from. A record is written before its
file appears, and keeps the previous version, so a kill between the two loses nothing.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from segwright.errors import InputError
from segwright.storage.atomic import atomic_write, atomic_write_files, make_folder, write_text
from segwright.storage.digests import output_digest
from segwright.storage.formats import require_format
from segwright.storage.text import read_json

FORMAT = 1
RECORDS = ".segwright"
UNKNOWN = ""  # the digest of an input or a model that was not recorded


class Origin(BaseModel, frozen=True, defer_build=True):
    """What a file was made from, as digests."""

    model: str = UNKNOWN
    options: str = UNKNOWN
    inputs: dict[str, str] = {}
    """The digest of each input case. A mask has one case, and a table has many."""
    trained_on: tuple[str, ...] = ()
    """The cases whose images trained the model."""
    job: str = UNKNOWN
    """The digest of the blockwise job that made the file, if any."""
    saved_by_user: bool = False
    """Whether `Volume.save` wrote the file, which may be a label or a correction, so no command replaces it."""


class Version(BaseModel, defer_build=True):
    """One recorded state of a file."""

    digest: str
    origin: Origin
    companions: list[str] = []  # the names of the files that contain a header's voxels

    def parts(self, path: Path) -> tuple[Path, ...]:
        """Return the file and its companions."""
        return (path, *(path.parent / Path(name).name for name in self.companions))


@contextmanager
def write_with_origin(path: Path, origin: Origin, *, several_files: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which is recorded as Segwright's and renamed to `path` if the block succeeds.

    With `several_files` the path may be a folder, or a header with files beside it. The caller has made sure that an
    existing file may be replaced.
    """
    writing = atomic_write_files(path) if several_files else atomic_write(path, sync=True)
    with ExitStack() as until_renamed, writing as temporary:
        yield temporary
        companions = sorted(set(temporary.parent.iterdir()) - {temporary}) if several_files else []
        digest = output_digest([temporary, *companions])
        until_renamed.enter_context(lock_folder(path.parent))
        _add_version(path, Version(digest=digest, origin=origin, companions=[part.name for part in companions]))


def move_recorded(source: Path, path: Path, origin: Origin) -> None:
    """Rename a finished folder to `path`, and record it. It stays at `source` while its digest is computed."""
    digest = output_digest([source])
    with lock_folder(path.parent):
        _add_version(path, Version(digest=digest, origin=origin))
        with atomic_write_files(path) as temporary:
            source.rename(temporary)


def write_recorded_text(path: Path, text: str, origin: Origin) -> None:
    """Write UTF-8 text, and record the file as Segwright's."""
    with write_with_origin(path, origin) as temporary:
        temporary.write_text(text, encoding="utf-8")


def last_origin(path: Path) -> Origin | None:
    """Return the origin of what was last written at the path, which may have been edited since."""
    versions = _read_versions(path)
    return versions[0].origin if versions else None


def unedited_origin(path: Path) -> Origin | None:
    """Return the origin of the file, if it is recorded and has not changed by a byte."""
    version = _match_version(path)
    return version.origin if version else None


def contains_predictions(folder: Path) -> bool:
    """Return whether the folder contains a model's masks or maps. A table alone may lie among the user's images."""
    names = (record.name.removesuffix(".json") for record in (folder / RECORDS).glob("[!.]*.json"))
    origins = (last_origin(folder / name) for name in names if not name.endswith(".csv") and (folder / name).exists())
    return any(origin and origin.model != UNKNOWN for origin in origins)


def recorded_parts(path: Path) -> list[Path]:
    """Return the file, and the files that were written with it."""
    versions = _read_versions(path)
    return list(versions[0].parts(path)) if versions else [path]


def move_record(path: Path, folder: Path) -> None:
    """Move the file's record, if it has one, to the folder that the file moves to."""
    if _record_path(path).exists():
        make_folder(folder / RECORDS)
        _record_path(path).replace(_record_path(folder / path.name))


def delete(path: Path) -> None:
    """Delete a file or a folder, with its companions and its record."""
    for part in recorded_parts(path):
        if part.is_dir() and not part.is_symlink():
            shutil.rmtree(part)
        else:
            part.unlink(missing_ok=True)
    _record_path(path).unlink(missing_ok=True)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other threads and commands from replacing the folder's recorded files. A thread may nest it."""
    make_folder(folder / RECORDS)
    with FileLock(folder.resolve() / RECORDS / "lock", is_singleton=True):
        yield


def _read_versions(path: Path) -> list[Version]:
    """Return the versions in the file's record, newest first."""
    record = _record_path(path)
    if not record.exists():
        return []
    stored = read_json(record, limit=2**31)
    try:
        require_format(record, stored["format"], FORMAT)
        return [Version.model_validate(version) for version in stored["versions"]]
    except (ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{record}: is damaged. Delete it. {path.name} then counts as a file of yours.") from error


def _match_version(path: Path) -> Version | None:
    compute_digest = cache(output_digest)
    return next((each for each in _read_versions(path) if compute_digest(each.parts(path)) == each.digest), None)


def _add_version(path: Path, new: Version) -> None:
    versions = [new]
    if path.exists():
        versions.append(_match_version(path) or Version(digest=output_digest([path]), origin=Origin()))
    record = {"format": FORMAT, "versions": [version.model_dump(exclude_defaults=True) for version in versions]}
    write_text(_record_path(path), json.dumps(record) + "\n")


def _record_path(path: Path) -> Path:
    return path.parent / RECORDS / f"{path.name}.json"
