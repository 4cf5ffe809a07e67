"""Parse the names of files and folders: case names, nnU-Net's channel suffix (`_0000`), and common folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from segwright.errors import Faults, InputError
from segwright.volumes.formats.names import READABLE_FORMATS, image_files, innermost_folder, stem, subfolders
from segwright.volumes.reading import read

LAYOUT_FOLDER = re.compile("(images|labels|masks|scribbles)(tr|ts|val)?", re.IGNORECASE)  # folders that are not cases


def list_entries(folder: Path) -> list[Path]:
    """Return a folder's image files, and its subfolders of images: stacks, series, or one mask per organ."""
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Check the path.")
    inner = [path for path in subfolders(folder) if not LAYOUT_FOLDER.fullmatch(path.name)]
    entries = image_files(folder) + [path for path in inner if image_files(innermost_folder(path))]
    if not entries:
        raise no_images_error(folder)
    return entries


def no_images_error(folder: Path) -> InputError:
    """Return the error for a folder that contains no image."""
    images = [path for path in subfolders(folder) if path.name.lower().startswith("images")]
    remedy = f"Did you mean {images[0]}?" if images else "Put the files directly in it."
    return InputError(f"{folder}: holds no {READABLE_FORMATS} file. {remedy}")


def index_by_stem(paths: Iterable[Path], faults: list[str] | None = None) -> dict[str, Path]:
    """Return the paths by name, without extension. A duplicate name raises, or is added to `faults` if passed."""
    named: dict[str, Path] = {}
    for path in paths:
        name = stem(path)
        first = named.setdefault(name, path)
        if first != path:
            message = f"{first} and {path}: both are the case '{name}'. Rename one, or name them in a table of cases."
            if faults is None:
                raise InputError(message)
            faults.append(message)
    return named


def split_channel(name: str) -> tuple[str, int | None]:
    """Return the case and the channel in a name: `("ct", 1)` for `ct_0001`, and `("ct", None)` for `ct`."""
    match = re.fullmatch(r"(.+)_(\d{4})", name)
    return (match[1], int(match[2])) if match else (name, None)


def order_numbered_channels(case: str, numbered: dict[int, Path]) -> tuple[Path, ...]:
    """Return a case's files in the order of their channel numbers, which must have no gap."""
    for index in range(len(numbered)):
        if index not in numbered:
            last = numbered[max(numbered)]
            raise InputError(f"{last}: its case lacks the channel file {case}_{index:04d}. Number them from _0000 on.")
    return tuple(numbered[index] for index in sorted(numbered))


def group_channels(files: dict[str, Path], channels: int, faults: Faults) -> dict[str, tuple[Path, ...]]:
    """Return the files as cases, joining `_0000`, `_0001`, ... if each file has fewer than a model's `channels`."""
    cases: dict[str, tuple[Path, ...]] = {}
    by_case: dict[str, dict[int, Path]] = defaultdict(dict)
    for name, path in files.items():
        case, index = split_channel(name)
        if index is None or case in files:
            cases[name] = (path,)
        else:
            by_case[case][index] = path
    for case, numbered in by_case.items():
        with faults.collect():
            if list(numbered) == [0] or (channels > 1 and 0 in numbered and _are_partial(numbered.values(), channels)):
                cases[case] = order_numbered_channels(case, numbered)
            else:  # serial numbers, not channels
                cases |= {stem(path): (path,) for path in numbered.values()}
    return cases


def _are_partial(paths: Iterable[Path], channels: int) -> bool:
    """Return whether the first readable file has fewer channels than the model."""
    for path in paths:
        with suppress(InputError):  # a damaged file is reported when its case is read
            return read(path).channels < channels
    return True


def split_words(name: str) -> list[str]:
    """Return the parts of a file's name between its separators."""
    return re.findall(r"[^-_ .]+", name)


def strip_case_name(name: str, case: str) -> str:
    """Return a file's name without its case's name: `t1` for `P003_t1` in the case `P003`."""
    pattern = r"[-_ .]*".join(map(re.escape, split_words(case)))
    before = "^" if case.isdecimal() else "(^|[-_ .]+)"  # `rib_1` keeps its number in the case `1`
    rest = re.sub(rf"{before}{pattern}([-_ .]+|$)", "_", name, count=1, flags=re.IGNORECASE)
    return name if rest == name else rest.strip("_")


def strip_common_folder(paths: Sequence[PurePath]) -> list[PurePath]:
    """Return the paths relative to the deepest folder that contains them all."""
    depth = len(os.path.commonprefix([path.parent.parts for path in paths]))  # noqa: RUF071 (of whole parts)
    return [PurePath(*path.parts[depth:]) for path in paths]


def natural_sort_key(name: str) -> str:
    """Return a key that sorts `rib_2` before `rib_10`."""
    return re.sub(r"\d+", lambda match: match[0].zfill(9), name)
