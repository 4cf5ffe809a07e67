"""Annotation files: outlines from ImageJ, QuPath, LabelMe and COCO. `names.outline_format` picks a path's module.

Each module has `read(path)`, which returns a `Drawing`. All but LabelMe's have `write(path, patches, ...)`.
"""

from functools import lru_cache
from importlib import import_module
from pathlib import Path

from segwright.errors import InputError
from segwright.volumes.formats.names import container, exists, outline_format
from segwright.volumes.outlines.drawing import Drawing, file_version


def read_drawing(path: Path) -> Drawing:
    """Return the outlines that a file has for one image."""
    if not exists(path):
        raise InputError(f"{path}: does not exist. Check the path.")
    if not outline_format(path):
        raise InputError(f"{path}: holds no outlines. Give GeoJSON, ImageJ's ROIs, or LabelMe's or COCO's JSON.")
    files = sorted(path.iterdir()) if path.is_dir() else [container(path)]
    return _read(path, tuple(map(file_version, files)))


@lru_cache(16)
def _read(path: Path, version: object) -> Drawing:
    return import_module(f"{__name__}.{outline_format(path)}").read(path)
