"""A NRRD header's geometry: which axes run through space, and where their voxels lie."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import InputError
from segwright.volumes.base import BaseVolume, Unit
from segwright.volumes.box import Array
from segwright.volumes.formats.axes import MOST_COLOURS
from segwright.volumes.formats.scales import MM
from segwright.volumes.orientation import affine_from_steps

_LPS = "left-posterior-superior"
_FULL_NAMES = {"ras": "right-anterior-superior", "las": "left-anterior-superior", "lps": _LPS}
_SIGNS_TO_RAS = {_FULL_NAMES["ras"]: (1, 1, 1), _FULL_NAMES["las"]: (-1, 1, 1)}
_DOMAIN_KINDS = ("domain", "space", "time", "???", "none")
_NO_LENGTHS = ("pixel", "pixels", "px", "voxel", "voxels")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NrrdSpace:
    """The coordinates that a header uses, in which its mask is written too."""

    name: str
    """Empty for a space that has only a dimension."""
    unit: str = ""

    @property
    def signs(self) -> Array:
        """The signs that take its coordinates to RAS. A space that names no anatomy is LPS, as in ITK."""
        return np.array(_SIGNS_TO_RAS.get(self.name, (-1, -1, 1)))


@dataclass(frozen=True)
class NrrdGrid:
    """The grid that a header states."""

    axes: list[int]
    """The stored axes that become i, j and k."""
    affine: Array
    unit: Unit
    placed: bool
    space: NrrdSpace
    channels_are_time: bool


def read_grid(path: Path, fields: dict[str, Any]) -> NrrdGrid:
    """Return the grid that a header states by its space directions, or else by its spacings."""
    kinds = [kind.lower() for kind in fields.get("kinds") or ["domain"] * len(fields["sizes"])]
    if "complex" in kinds:
        raise InputError("holds complex values. Export it with one real number a voxel and channel.")
    return _placed_grid(fields, kinds) if "space directions" in fields else _unplaced_grid(path, fields, kinds)


def geometry_fields(volume: BaseVolume, space: NrrdSpace | None) -> tuple[Array, dict[str, Any]]:
    """Return the array to store, fastest axis first, and the fields that put it on the volume's grid."""
    array = volume.array
    dims = len(volume.shape)
    if space is None:
        is_in_plane = dims == 2 and not volume.affine[2, [0, 1, 3]].any()
        space = NrrdSpace("" if is_in_plane else _LPS)
        if dims == 2 and volume.placed and not is_in_plane:  # ITK reads a plane in space only as a slice
            array = array[..., None]
            dims = 3
    affine = volume.affine[:3] / MM.get(space.unit.lower(), 1.0)
    channel_axes = 1 if volume.channels > 1 else 0
    fields: dict[str, Any] = {"kinds": ["vector"] * channel_axes + ["domain"] * dims}
    if volume.placed:
        affine = (affine * space.signs[:, None])[: 3 if space.name else dims]
        fields |= {"space": space.name} if space.name else {"space dimension": dims}
        fields["space directions"] = np.vstack([np.full((channel_axes, len(affine)), np.nan), affine.T[:dims]])
        fields["space origin"] = affine[:, 3]
        if space.unit:
            fields["space units"] = [space.unit] * len(affine)
    elif volume.unit == "mm":
        signs = np.where(np.diag(affine)[:dims] < 0, -1, 1)
        fields["spacings"] = [np.nan] * channel_axes + list(np.linalg.norm(affine[:, :dims], axis=0) * signs)
        fields["units"] = [""] * channel_axes + [space.unit or "mm"] * dims
    return array if volume.channels > 1 else array[0], fields


def _placed_grid(fields: dict[str, Any], kinds: list[str]) -> NrrdGrid:
    # By a setting of pynrrd's, an axis without a direction is None, or a row of NaN.
    rows = [0.0 if row is None else row for row in fields["space directions"]]
    directions = np.nan_to_num(np.array(np.broadcast_arrays(*rows), dtype=float))
    origin = np.nan_to_num(fields.get("space origin", np.zeros(directions.shape[1])))
    coordinates = min(directions.shape[1], 3)  # a fourth is time
    moves = [axis for axis, step in enumerate(directions) if step[:coordinates].any()]
    axes = [axis for axis in moves if kinds[axis] != "time"]
    if len(axes) not in (2, 3):
        raise InputError(f"has {len(axes)} axes with a direction in space. Give an image with 2 or 3.")
    units = [*fields.get("space units", []), "", "", ""][:coordinates]
    stated = fields.get("space", "").lower()
    name = _FULL_NAMES.get(stated.removesuffix("t"), stated.removesuffix("-time")).replace("3d", "3D")
    space = NrrdSpace(name or (_LPS if coordinates > len(axes) else ""), units[0])
    to_ras = np.eye(3, coordinates) * space.signs[:, None] * [MM.get(unit.lower(), 1.0) for unit in units]
    affine = affine_from_steps(to_ras @ directions[axes, :coordinates].T, to_ras @ origin[:coordinates])
    is_time = "time" in kinds or "time" in stated or stated in ("rast", "last", "lpst")
    return NrrdGrid(axes, affine, "voxel" if units[0].lower() in _NO_LENGTHS else "mm", True, space, is_time)


def _unplaced_grid(path: Path, fields: dict[str, Any], kinds: list[str]) -> NrrdGrid:
    sizes = fields["sizes"]
    units = fields.get("units") or [""] * len(sizes)
    spacings = _spacings(fields) * [np.nan if u.lower() in _NO_LENGTHS else MM.get(u.lower(), 1.0) for u in units]
    axes = [axis for axis, kind in enumerate(kinds) if kind in _DOMAIN_KINDS]
    if len(axes) > 2 and sizes[axes[0]] <= MOST_COLOURS and np.isnan(spacings[axes]).tolist()[:3] == [1, 0, 0]:
        axes = axes[1:]  # a short first axis without a spacing holds colours, even where no kind says so
    axes = sorted(axes, key=lambda axis: kinds[axis] == "time")[:3]
    if len(axes) < 2:
        raise InputError(f"has {len(axes)} spatial axes. Give an image with 2 or 3.")
    steps = spacings[axes]
    is_stated = np.isfinite(steps) & (steps != 0)
    is_needed = sizes[axes] > 1
    has_size = is_stated.any() and is_stated[is_needed].all()
    if kinds[axes[-1]] == "time" and is_needed[-1]:
        log.warning("%s is a movie. Its frames are time points, but are read as slices, with no voxel size.", path)
        has_size = False
    elif is_stated.any() and not has_size:
        log.warning("%s states the spacing of only some axes, so it is read with no voxel size.", path)
    affine = np.eye(4)
    if has_size:
        affine[: len(axes), : len(axes)] = np.diag(np.where(is_stated, steps, 1))
    is_time = any(kind == "time" for axis, kind in enumerate(kinds) if axis not in axes)
    return NrrdGrid(axes, affine, "mm" if has_size else "voxel", False, NrrdSpace("", units[axes[0]]), is_time)


def _spacings(fields: dict[str, Any]) -> Array:
    """Return each axis's spacing, as stated or from its two ends, and NaN where there is none."""
    sizes = fields["sizes"]
    unknown = np.full(len(sizes), np.nan)
    is_on_nodes = np.array(fields.get("centerings") or ["cell"] * len(sizes)) == "node"
    extents = fields.get("axis maxs", unknown) - fields.get("axis mins", unknown)
    stated = fields.get("spacings", unknown)
    return np.where(np.isnan(stated), extents / np.maximum(sizes - is_on_nodes, 1), stated)
