"""How Segwright knows its own files: `.segwright/NAME.json` beside each holds its digest, and what it was made from.

A record is written before its file appears, and keeps the version before, so a kill between the two loses nothing.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from segwright.errors import InputError
from segwright.storage.atomic import atomic_write, make_folder, replacing_set, write_text
from segwright.storage.digests import output_digest
from segwright.storage.formats import require_format
from segwright.storage.text import read_json

FORMAT = 1
RECORDS = ".segwright"
UNKNOWN = ""
"""In place of the digest of an input or a model that was not recorded."""

_MOST_RECORD_BYTES = 2**31


class Origin(BaseModel, frozen=True, defer_build=True):
    """What a file was made from, as digests."""

    model: str = UNKNOWN
    options: str = UNKNOWN
    inputs: dict[str, str] = Field(default_factory=dict)
    """By case: one for a mask, and many for a table."""
    trained_on: tuple[str, ...] = ()
    """The cases whose images trained the model."""
    job: str = UNKNOWN
    """Set for the result of a job in blocks."""
    saved_by_user: bool = False
    """Whether `Volume.save` wrote it. It may be a label or a correction, so no command replaces it."""


class _Version(BaseModel, defer_build=True):
    digest: str
    origin: Origin
    companions: list[str] = Field(default_factory=list)
    """The names of the files that hold a header's voxels."""

    def parts(self, path: Path) -> list[Path]:
        return [path, *(path.parent / Path(name).name for name in self.companions)]


@contextmanager
def write_with_origin(path: Path, origin: Origin, *, several_files: bool = False) -> Iterator[Path]:
    """As `atomic_write`, or for `several_files` as `replacing_set`, and records the file as Segwright's.

    The caller has made sure that a file which is there may be replaced.
    """
    with ExitStack() as until_renamed, replacing_set(path) if several_files else atomic_write(path, sync=True) as aside:
        yield aside
        companions = sorted(part for part in aside.parent.iterdir() if part != aside) if several_files else []
        digest = output_digest([aside, *companions])
        until_renamed.enter_context(locked(path.parent))
        _record(path, _Version(digest=digest, origin=origin, companions=[part.name for part in companions]))


def move_recorded(source: Path, path: Path, origin: Origin) -> None:
    """Renames a finished folder to `path`, and records it. It stays at `source` while its digest is taken."""
    digest = output_digest([source])
    with locked(path.parent):
        _record(path, _Version(digest=digest, origin=origin))
        with replacing_set(path) as aside:
            source.rename(aside)


def write_recorded_text(path: Path, text: str, origin: Origin) -> None:
    with write_with_origin(path, origin) as aside:
        aside.write_text(text, encoding="utf-8")


def last_origin(path: Path) -> Origin | None:
    """The origin of what was last written at the path, which may have been edited since."""
    versions = _versions(path)
    return versions[0].origin if versions else None


def unedited_origin(path: Path) -> Origin | None:
    """The origin of the file, if it is recorded and has not changed by a byte."""
    version = _current(path)
    return version.origin if version else None


def holds_predictions(folder: Path) -> bool:
    """Whether the folder holds a model's masks or maps. A table alone may lie among the user's images."""
    names = (record.name.removesuffix(".json") for record in (folder / RECORDS).glob("[!.]*.json"))
    origins = (last_origin(folder / name) for name in names if not name.endswith(".csv") and (folder / name).exists())
    return any(origin and origin.model != UNKNOWN for origin in origins)


def recorded_parts(path: Path) -> list[Path]:
    """The file, and those that were written with it."""
    versions = _versions(path)
    return versions[0].parts(path) if versions else [path]


def move_record(path: Path, folder: Path) -> None:
    """Lets the file's record, if it has one, follow it to another folder."""
    if _record_of(path).exists():
        make_folder(folder / RECORDS)
        _record_of(path).replace(_record_of(folder / path.name))


def delete(path: Path) -> None:
    """Deletes a file or a folder, with its companions and its record."""
    for part in recorded_parts(path):
        if part.is_dir() and not part.is_symlink():
            shutil.rmtree(part)
        else:
            part.unlink(missing_ok=True)
    _record_of(path).unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other threads and commands from replacing the folder's recorded files. A thread may nest it."""
    make_folder(folder / RECORDS)
    with FileLock(folder.resolve() / RECORDS / "lock", is_singleton=True):
        yield


def _record(path: Path, new: _Version) -> None:
    versions = [new]
    if path.exists():
        versions.append(_current(path) or _Version(digest=output_digest([path]), origin=Origin()))
    record = {"format": FORMAT, "versions": [version.model_dump(exclude_defaults=True) for version in versions]}
    write_text(_record_of(path), json.dumps(record) + "\n")


def _record_of(path: Path) -> Path:
    return path.parent / RECORDS / f"{path.name}.json"


def _versions(path: Path) -> list[_Version]:
    """The newest first."""
    record = _record_of(path)
    if not record.exists():
        return []
    stored = read_json(record, _MOST_RECORD_BYTES)
    try:
        require_format(record, stored["format"], FORMAT)
        return [_Version.model_validate(version) for version in stored["versions"]]
    except (ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{record}: is damaged. Delete it. {path.name} then counts as a file of yours.") from error


def _current(path: Path) -> _Version | None:
    """The recorded version that the file is."""
    digests: dict[tuple[Path, ...], str] = {}
    for version in _versions(path):
        parts = tuple(version.parts(path))
        if parts not in digests:
            digests[parts] = output_digest(parts)
        if digests[parts] == version.digest:
            return version
    return None
