"""A lazy channels-first array with its geometry: what the file formats read and write."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Protocol, Self, TypeVar

import numpy as np

from segwright.errors import InputError, format_shape
from segwright.volumes.box import Array, Box, Shape

Unit = Literal["mm", "voxel"]
Order = Literal["ijk", "zyx"]


class Voxels(Protocol):
    """Anything that can be sliced like a channels-first array: an array, a memory map, a file."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, key: tuple[slice, ...], /) -> Array: ...


@dataclass(frozen=True)
class LazyVoxels:
    """Voxels that a function reads on request, one box at a time."""

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[tuple[slice, ...]], Array]
    grain: int = 1  # the number of values that must be decoded to read a single voxel

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        return self.read(key)


@dataclass
class DecodedOnce:
    """The voxels of a file that can only be decoded whole."""

    shape: Shape
    dtype: np.dtype[Any]
    decode: Callable[[], Array]
    _array: Array | None = None

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        if self._array is None:
            self._array = self.decode()
        return self._array[key]


@dataclass(frozen=True, eq=False, repr=False)
class BaseVolume:
    """An image or a mask, 2D or 3D. Above the file formats, use `Volume`, which can also save itself.

    `affine` is 4 x 4 and takes an index along the spatial axes to RAS coordinates in `unit`. For a 2D image the third
    index is 0. `placed` is false if the file has no position or orientation, as in PNG and TIFF. `order` is the
    order of the spatial axes: `ijk` has x first, as in NIfTI, and `zyx` has x last, as in TIFF.
    """

    voxels: Voxels
    affine: Array
    _: KW_ONLY
    unit: Unit = "mm"
    placed: bool = True
    order: Order = "ijk"
    header: Any = None
    """The format-specific metadata that is needed to write another file on the same grid."""

    def __post_init__(self) -> None:
        if not hasattr(self.voxels, "shape") or np.asarray(self.affine).dtype.kind not in "uif":
            raise InputError("A volume takes an array with its channels first, and an affine of 4 x 4 numbers.")
        affine = np.array(self.affine, dtype=np.float64)
        if len(self.voxels.shape) not in (3, 4) or 0 in self.voxels.shape:
            raise InputError(f"A volume has a channel axis and 2 or 3 spatial axes, not shape {self.voxels.shape}.")
        if affine.shape != (4, 4) or not is_invertible(affine):
            raise InputError("The affine must be a finite, invertible 4 x 4 matrix.")
        object.__setattr__(self, "affine", affine)

    @classmethod
    def from_spacing(cls, array: Voxels, spacing: Sequence[float] | None = None) -> Self:
        """Return the volume of an array with axes (channel, [z,] y, x), whose `spacing` is in mm along ([z,] y, x)."""
        dims = len(getattr(array, "shape", ())) - 1
        if dims not in (2, 3) or (spacing is not None and np.shape(spacing) != (dims,)):
            remedy = "the array needs a channel axis first, then 2 or 3 spatial axes, and the spacing a number for each"
            raise InputError(f"Shape {np.shape(array)} and spacing {spacing} do not fit: {remedy}.")
        affine = np.eye(4)
        affine[:dims, :dims] = np.diag(np.ones(dims) if spacing is None else spacing)[::-1]
        return cls(array, affine, unit="voxel" if spacing is None else "mm", placed=False, order="zyx")

    @property
    def array(self) -> Array:
        """All the voxels, channels first."""
        # Not `cached_property`: before Python 3.12 it has one lock for all volumes, which would serialise reads.
        if "_array" not in vars(self):
            vars(self)["_array"] = self.read(Box.of(self.shape))
        return vars(self)["_array"]

    @property
    def channels(self) -> int:
        return self.voxels.shape[0]

    @property
    def shape(self) -> Shape:
        """The spatial shape."""
        return tuple(self.voxels.shape[1:])

    @property
    def spacing(self) -> tuple[float, ...]:
        """The voxel size along each spatial axis, in `unit`."""
        return tuple(np.linalg.norm(self.affine[:3, : len(self.shape)], axis=0).tolist())

    @property
    def looks_like_colours(self) -> bool:
        """Whether the volume is RGB: three uint8 channels, with a value above 1."""
        return self.channels == 3 and self.voxels.dtype == np.uint8 and bool(self.array.max() > 1)

    def read(self, box: Box) -> Array:
        """Return the voxels in a box, channels first."""
        return np.asarray(self.voxels[(slice(None), *box.slices)])

    def holding(self, array: Array) -> Self:
        """Return a volume with other voxels on the same grid."""
        if array.shape[1:] != self.shape:
            raise ValueError(f"shape {array.shape[1:]} is not the grid's {self.shape}")
        return replace(self, voxels=array)

    def in_order(self, order: Order) -> Self:
        """Return the same voxels at the same positions, with the axes in the order that a format stores them."""
        if order == self.order:
            return self
        axes = np.arange(len(self.shape))[::-1]
        affine = self.affine.copy()
        affine[:, : len(axes)] = affine[:, axes]
        return replace(self, voxels=self.array.transpose(0, *(axes + 1)), affine=affine, order=order, header=None)

    def cropped(self, box: Box | None) -> Self:
        """Return the volume cropped to a box, keeping its position in space. With no box, return it unchanged."""
        if box is None:
            return self
        shift = np.eye(4)
        shift[: len(box.start), 3] = box.start
        return replace(self, voxels=self.read(box), affine=self.affine @ shift)

    def __repr__(self) -> str:
        spacing = f"{format_shape(self.spacing)} {self.unit}"
        return f"<Volume: {self.channels} channel(s), {format_shape(self.shape)} voxels of {spacing}>"


AnyVolume = TypeVar("AnyVolume", bound=BaseVolume)


def is_invertible(affine: Array) -> bool:
    """Return whether a 4 x 4 affine is finite and invertible."""
    return bool(np.isfinite(affine).all() and np.linalg.det(affine[:3, :3]) != 0)
