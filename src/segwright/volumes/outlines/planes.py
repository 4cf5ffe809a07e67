"""Place outlines on an image's grid: which images can have them, and which plane of a stack each lies in."""

from pathlib import Path

from segwright.errors import InputError
from segwright.volumes.base import BaseVolume
from segwright.volumes.formats.header import get_header
from segwright.volumes.outlines.drawing import Outline, Plane

_TIME = "time points"


def require_plain_grid(grid: BaseVolume, image: Path, kind: str) -> None:
    """Refuse an image whose top left corner depends on the program that shows it. `kind` is the outlines' format."""
    if grid.order != "zyx":
        raise InputError(
            f"{image}: is in a medical format, which programs show in different orientations, so outlines in pixels "
            "cannot refer to it. Use masks, or save the image as TIFF."
        )
    header = get_header(grid)
    if header.orientation != 1 and (header.viewers_ignore_orientation or kind in ("geojson", "imagej")):
        raise InputError(
            f"{image}: has the Orientation tag {header.orientation}, by which only some programs rotate it, so "
            "outlines in pixels cannot refer to it. Save it without that tag."
        )


def count_planes(grid: BaseVolume) -> int:
    return grid.shape[0] if len(grid.shape) == 3 else 1


def describe_plane(index: int, grid: BaseVolume) -> Plane:
    """Return the slice and the frame at an index along a stack's first axis."""
    header = get_header(grid)
    if count_planes(grid) == 1:
        return Plane()
    if header.frames > 1:
        t, z = divmod(index, count_planes(grid) // header.frames)
        return Plane(z, t, index)
    return Plane(None, index, index) if header.plane_kind == _TIME else Plane(index, None, index)


def find_plane(outline: Outline, grid: BaseVolume) -> int:
    """Return the index of the outline's plane along the image's first axis, or 0 for a 2D image."""
    z, t, page = outline.plane
    count = count_planes(grid)
    last = describe_plane(count - 1, grid)
    depth = (last.z or 0) + 1
    frames = (last.t or 0) + 1
    if z is None and t is None and page is not None:
        t, z = divmod(page // (1 if getattr(grid.header, "in_colour", False) else grid.channels), depth)
    if (z is None and depth > 1) or (t is None and frames > 1):
        raise InputError(
            f"{outline.where}: does not say in which of the image's {count} planes it lies. For a stack, give QuPath's "
            "GeoJSON, or ImageJ's ROIs with their positions (ROI Manager > Properties)."
        )
    z = z or 0
    t = t or 0
    if not (0 <= z < depth and 0 <= t < frames):
        raise InputError(
            f"{outline.where}: lies in slice {z + 1} of frame {t + 1}, but its image has {depth} slice(s) and "
            f"{frames} frame(s). Check that it was drawn on that image."
        )
    return t * depth + z
