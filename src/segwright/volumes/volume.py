"""The image or mask that users and all other packages work with."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from segwright.arguments import check_arguments
from segwright.volumes import conversion
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Array
from segwright.volumes.formats.axes import unfold_time
from segwright.volumes.formats.header import get_header
from segwright.volumes.saving import save_for_user


class SimpleItkHeader:
    """Marks the grid of a SimpleITK image, whose own arrays have their axes in the reverse order."""


class Volume(BaseVolume):
    """An image or a mask, 2D or 3D: a lazy channels-first array, and the affine from its indices to RAS."""

    @staticmethod
    def from_base(base: BaseVolume) -> "Volume":
        """Return a `Volume` with the voxels and geometry of a `BaseVolume`."""
        return Volume(**_list_fields(base))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Return the voxels for `np.asarray`, in their library's order of axes, and without a lone channel axis."""
        array = self.in_order("zyx").array if isinstance(self.header, SimpleItkHeader) else self.array
        frames = get_header(self).frames
        array = unfold_time(array, frames) if frames > 1 else array
        return np.array(array[0] if self.channels == 1 else array, dtype, copy=copy)

    def to_nibabel(self) -> Any:
        """Return the volume as a `nibabel.Nifti1Image`."""
        return conversion.to_nibabel(self)

    def to_simpleitk(self) -> Any:
        """Return the volume as a `SimpleITK.Image`."""
        return conversion.to_simpleitk(self)

    @check_arguments
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the volume in the format that the path's extension specifies."""
        save_for_user(self, Path(path))


@dataclass(frozen=True, eq=False, repr=False)
class ObjectMask(Volume):
    """A mask of objects that have classes."""

    classes: Mapping[int, str] = field(default_factory=dict, kw_only=True)
    """The name of each object's class, by its id. For an object that is linked through time, it is its last."""
    classes_by_time: Sequence[Mapping[int, str]] = field(default=(), kw_only=True)
    """In a time series, the classes at each time point."""

    @staticmethod
    def of(mask: BaseVolume, classes: Mapping[int, str], by_time: Sequence[Mapping[int, str]] = ()) -> "ObjectMask":
        """Return a mask of ids with these classes."""
        return ObjectMask(**_list_fields(mask), classes=classes, classes_by_time=by_time)


def get_classes(mask: Volume, plane: int | None = None) -> Mapping[int, str]:
    """Return the class of each of a mask's objects that has one. In a time series, it may be that in a `plane`."""
    if not isinstance(mask, ObjectMask):
        return {}
    by_time = mask.classes_by_time
    return by_time[plane * len(by_time) // mask.shape[0]] if by_time and plane is not None else mask.classes


def _list_fields(volume: BaseVolume) -> dict[str, Any]:
    return {each.name: getattr(volume, each.name) for each in fields(BaseVolume)}
