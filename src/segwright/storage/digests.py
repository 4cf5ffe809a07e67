"""Digests that identify files by their content, regardless of their path."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from segwright.storage.paths import walk_files

_MAX_HASHED_INPUT_BYTES = 2**30
_MAX_HASHED_OUTPUT_BYTES = 2**34
_SAMPLE_COUNT = 1024
_SAMPLE_BYTES = 2**16


def data_digest(value: object) -> str:
    """Return the digest of a JSON-serialisable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(file: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def input_digest(files: Sequence[Path], hash_files: Callable[[], list[str]]) -> str:
    """Return the digest of an input's files, whatever their names. `hash_files` returns each file's `file_digest`.

    Above 1 GiB, the digest covers only the file sizes and 64 MiB of samples.
    """
    sizes = [file.stat().st_size for file in files]
    if sum(sizes) <= _MAX_HASHED_INPUT_BYTES:
        return data_digest(hash_files())
    samples = hashlib.sha256()
    stride = sum(sizes) // _SAMPLE_COUNT
    offset = 0
    for file, size in zip(files, sizes, strict=True):
        while offset < size:
            with file.open("rb") as stream:
                stream.seek(offset)
                samples.update(stream.read(_SAMPLE_BYTES))
            offset += stride
        offset -= size
    return data_digest([sizes, samples.hexdigest()])


def output_digest(parts: Sequence[Path]) -> str:
    """Return a digest of files or folders, which changes with any edit.

    Sampling could miss an edit, so above 16 GiB file sizes and modification times are used: a copy counts as edited.
    """
    names = []
    files = []
    for part in parts:
        inside = [part] if part.is_file() else sorted(walk_files(part), key=Path.as_posix)
        names += [file.relative_to(part).as_posix() for file in inside]
        files += inside
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) > _MAX_HASHED_OUTPUT_BYTES:
        return data_digest([names, [(stat.st_size, stat.st_mtime_ns) for stat in stats]])
    return data_digest([names, [file_digest(file) for file in files]])
