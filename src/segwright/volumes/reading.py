"""Reading images and labels in any format."""

import os
from pathlib import Path

from segwright.errors import InputError
from segwright.volumes.formats import read_file
from segwright.volumes.volume import Volume


def read(path: str | os.PathLike[str]) -> Volume:
    """Return the image or mask at a path. The header is read at once, and the voxels when they are first used.

    The path is a file, a folder of slices, a DICOM series, a Zarr, or an array inside a file: `cells.h5/raw`.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"read takes a path, not a {type(path).__name__}.")
    return Volume.from_base(read_file(Path(path)))


def read_label(path: Path) -> Volume:
    """Return the label at a path, with its stored values. A file may contain both an image and its label."""
    return Volume.from_base(read_file(path, label=True))
