"""The levels of a whole slide. Each covers the same extent as level 0, which is the full size."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Shape
from segwright.volumes.formats.guards import guard_voxels, wrap_errors
from segwright.volumes.formats.header import get_header
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume


def is_slide(volume: BaseVolume) -> bool:
    """Return whether the volume is a 2D SVS, NDPI or tiled pyramidal TIFF, or lies on the grid of one."""
    return bool(get_header(volume).levels) and len(volume.shape) == 2


def read_level(path: Path, level: int) -> Volume:
    """Return a level of a slide, with that level's pixel size. Any image is its own level 0."""
    full = read(path)
    if not level:
        return full
    from segwright.volumes.formats import tiff  # a format is imported on first use

    with wrap_errors(path):
        voxels = guard_voxels(path, tiff.read(path, label=False, level=level).voxels)
    factors = np.divide(full.shape, voxels.shape[1:])
    return replace(full, voxels=voxels, affine=full.affine @ np.diag([*factors, 1, 1]))


def choose_level(levels: tuple[Shape, ...], shape: Shape) -> int:
    """Return the coarsest of the levels that has at least about the pixels of that shape, or else the finest."""
    tolerance = 0.97  # scanners of one magnification differ by a few percent
    fitting = (n for n, level in enumerate(levels) if (np.divide(level, shape) >= tolerance).all())
    return max(fitting, default=0)
