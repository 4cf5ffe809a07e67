"""The image or mask that users and all other packages work with."""

import os
from dataclasses import fields
from pathlib import Path

from segwright.volumes.base import BaseVolume
from segwright.volumes.saving import save_for_user


class Volume(BaseVolume):
    """An image or a mask, 2D or 3D: a lazy channels-first array, and the affine from its indices to RAS."""

    @staticmethod
    def from_base(base: BaseVolume) -> "Volume":
        """Return a `Volume` with the voxels and geometry of a `BaseVolume`."""
        return Volume(**{field.name: getattr(base, field.name) for field in fields(base)})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the volume in the format that the path's extension specifies."""
        save_for_user(self, Path(path))
