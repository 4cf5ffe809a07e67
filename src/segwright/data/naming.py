"""From file names to cases, with nnU-Net's channel suffix (`_0000`)."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from segwright.errors import InputError
from segwright.volumes.formats.names import READABLE, image_files, innermost, stem, subfolders

PART_OF_DATASET = re.compile("(images|labels|masks)(tr|ts|val)?", re.IGNORECASE)
_CHANNEL_SUFFIX = re.compile(r"(.+)_(\d{4})")


def entries_in(folder: Path) -> list[Path]:
    """The image files in a folder, and its folders that hold some: stacks, series, or a mask for each organ."""
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Check the path.")
    inner = [path for path in subfolders(folder) if not PART_OF_DATASET.fullmatch(path.name)]
    if not (entries := image_files(folder) + [path for path in inner if image_files(innermost(path))]):
        raise nothing_in(folder)
    return entries


def nothing_in(folder: Path) -> InputError:
    images = [path for path in subfolders(folder) if path.name.lower().startswith("images")]
    remedy = f"Did you mean {images[0]}?" if images else "Put the files directly in it."
    return InputError(f"{folder}: holds no {READABLE} file. {remedy}")


def by_stem(paths: Iterable[Path], faults: list[str] | None = None) -> dict[str, Path]:
    """Two paths of one name are refused, or if there is a list of `faults`, noted there."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for path in dict.fromkeys(paths):
        groups[stem(path)].append(path)
    for name, (first, *others) in groups.items():
        if others:
            fault = (
                f"{first} and {others[0]}: both are the case '{name}'. Rename one, or name them in a table of cases."
            )
            if faults is None:
                raise InputError(fault)
            faults.append(fault)
    return {name: group[0] for name, group in groups.items()}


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


def words_of(name: str) -> list[str]:
    """Return the parts of a file's name between its separators."""
    return [word for word in re.split(r"[-_ .]+", name) if word]


def without_case_name(name: str, case: str) -> str:
    """Return a file's name without that of its case: `t1` for `P003_t1` in the case `P003`."""
    pattern = r"[-_ .]*".join(map(re.escape, words_of(case)))
    before = "^" if case.isdecimal() else "(^|[-_ .]+)"  # `rib_1` keeps its number in the case `1`
    rest = re.sub(rf"{before}{pattern}([-_ .]+|$)", "_", name, count=1, flags=re.IGNORECASE)
    return name if rest == name else rest.strip("_")


def natural_order(name: str) -> str:
    """Return a key that sorts `rib_2` before `rib_10`."""
    return re.sub(r"\d+", lambda match: match[0].zfill(9), name)
