"""From file names to cases, with nnU-Net's channel suffix (`_0000`)."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from segwright.errors import InputError, some
from segwright.volumes.formats import READABLE, ending, read, stem

_CHANNEL_SUFFIX = re.compile(r"(.+)_(\d{4})")
_OTHER_IMAGE = re.compile(r"[^.].*\.(bmp|gif|webp|dcm|nrrd|mha|mhd|h5|czi|nd2|mrc|npy)", re.IGNORECASE)
log = logging.getLogger(__name__)


def files_in(folder: Path) -> list[Path]:
    """The image files directly in a folder. Hidden files, such as macOS's `._a.tif`, are not images."""
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Check the path.")
    files = sorted(path for path in folder.iterdir() if ending(path) and not path.name.startswith("."))
    if not files:
        inner = sorted(path for path in folder.iterdir() if path.is_dir() and path.name.lower().startswith("images"))
        remedy = f"Did you mean {inner[0]}?" if inner else "Put the files directly in it."
        raise InputError(f"{folder}: holds no {READABLE} file. {remedy}")
    if others := [path.name for path in folder.iterdir() if _OTHER_IMAGE.fullmatch(path.name)]:
        log.warning("%s: %s cannot be read, and are passed over. Convert them to %s.", folder, some(others), READABLE)
    return files


def by_stem(files: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in files:
        if found.setdefault(stem(path), path) != path:
            raise InputError(f"{found[stem(path)]} and {path}: both are the case '{stem(path)}'. Rename or remove one.")
    return found


def split_channel(name: str) -> tuple[str, int | None]:
    """`ct_0001` is channel 1 of `ct`."""
    match = _CHANNEL_SUFFIX.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def in_channel_order(name: str, numbered: dict[int, Path]) -> tuple[Path, ...]:
    if missing := sorted(set(range(len(numbered))) - set(numbered)):
        raise InputError(
            f"{numbered[max(numbered)]}: its case lacks the channel file {name}_{missing[0]:04d}. "
            "Number the channels from _0000, with no gap."
        )
    return tuple(numbered[index] for index in range(len(numbered)))


def group_inputs(inputs: Iterable[Path], channels: int) -> dict[str, tuple[Path, ...]]:
    """The cases among files and folders, for a model of that many channels."""
    files: list[Path] = []
    for path in inputs:
        if not path.exists():
            raise InputError(f"{path}: does not exist. Check the path.")
        files += files_in(path) if path.is_dir() else [path]
    named = by_stem(files)
    families: dict[str, dict[int, Path]] = defaultdict(dict)
    cases: dict[str, tuple[Path, ...]] = {}
    for name, path in named.items():
        base, index = split_channel(name)
        if index is None or base in named:
            cases[name] = (path,)
        else:
            families[base][index] = path
    for base, numbered in families.items():
        if list(numbered) == [0]:
            cases[base] = (numbered[0],)
        elif channels > 1 and 0 in numbered and read(numbered[0]).channels < channels:
            cases[base] = in_channel_order(base, numbered)
        else:  # serial numbers, not channels
            cases |= {stem(path): (path,) for path in numbered.values()}
    return dict(sorted(cases.items()))
