"""Labels and results that are DICOM objects: RTSTRUCT and DICOM-SEG. pydicom is slow to import, so it waits for one."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from segwright.errors import InputError
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Array
from segwright.volumes.formats.guards import describe_error, wrap_errors
from segwright.volumes.formats.header import UnevenSlices, repeat_acquired_slices
from segwright.volumes.formats.names import is_dicom
from segwright.volumes.structures import NamedStructure

if TYPE_CHECKING:
    from segwright.volumes.formats.dicom_structures import StructureSet


def is_structure_set(path: Path) -> bool:
    """Return whether the path is an RTSTRUCT or a DICOM-SEG, even a damaged one."""
    return path.is_file() and is_dicom(path) and _find_format(path) is not None


def read_structure_set(path: Path) -> "StructureSet":
    """Return the names of the file's structures, and what it refers to."""
    status = path.stat()
    with wrap_errors(path):
        return _describe(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(2**12)
def _describe(path: Path, version: object) -> "StructureSet":
    return _import_format(_find_format(path)).describe(path)


def draw_structures(path: Path, numbers: Iterable[int], grid: BaseVolume) -> Iterator[Array]:
    """Yield the boolean mask of each of those structures, on the grid."""
    with wrap_errors(path):
        draw = _import_format(_find_format(path)).open_structures(path)
    for number in numbers:
        with wrap_errors(path):
            mask = draw(number, grid)
        yield repeat_acquired_slices(mask, grid)


def write_structure_set(
    path: Path,
    module: str,
    series: Path,
    grid: BaseVolume,
    structures: Sequence[NamedStructure],
    masks: Iterable[Array],
) -> None:
    """Write boolean masks on a series' `grid` with the format's `module`."""
    acquired = np.unique(grid.header.sources) if isinstance(grid.header, UnevenSlices) else slice(None)
    try:
        _import_format(module).write(path, series, structures, (mask[..., acquired] for mask in masks))
    except InputError:
        raise
    except (ValueError, AttributeError, TypeError, RuntimeError) as error:
        cause = f"no valid DICOM object can refer to it ({describe_error(error)})"
        raise InputError(f"{series}: {cause}. Export it again, or predict it without --format.") from error


def _find_format(path: Path) -> str | None:
    from segwright.volumes.formats.dicom_tags import find_structure_format

    return find_structure_format(path)


def _import_format(name: str | None) -> ModuleType:
    return import_module(f"segwright.volumes.formats.{name}")
