"""Turn a plane's mask into closed polygons, and back. Points are (first axis, second axis), in pixels."""

from collections.abc import Iterable, Sequence

import numpy as np

from segwright.volumes.box import Array, Box, bounding_box
from segwright.volumes.ids import label_components

# The sides of a pixel, in the order in which an outline passes them.
_SIDES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
_FIRST_CORNERS = np.array([(0, 0), (0, 1), (1, 1), (1, 0)])
_TOP = 0
_BOTTOM = 2
# A little short of the pixel's edge, so that programs that round points to pixels get the same mask too.
_REACH = 0.48
_CHANNEL_SHIFT = 0.25  # keeps a keyhole's channel off the pixels' centres
_ON_CENTRE = 0.01
_MIN_HOLE_COVER = 0.9
# As in ImageJ, a centre on a left or top edge is outside, and one on a right or bottom edge is inside.
_TIE_BREAK = (1e-10, 1e-7)


def trace_outlines(mask: Array) -> list[Array]:
    """Return a polygon for each piece of a boolean plane, round the centres of exactly its pixels.

    A hole is joined to its piece's outline by a channel of no width, which DICOM calls a keyhole. Such a polygon fills
    correctly under any rule.
    """
    box = bounding_box(mask)
    if box is None:
        return []
    inside = np.pad(mask[box.slices], 1)
    sides, pixels, edge_at, following = _link_edges(inside, at_corners=False)
    points = pixels + _REACH * _SIDES[sides] + box.start - 1
    copied = []
    for loop in _list_loops(following):
        highest = loop[np.argmin(pixels[loop, 0] + 0.5 * _SIDES[sides[loop], 0] + 0.1 * (sides[loop] % 2))]
        if sides[highest] == _BOTTOM:  # a hole, since the piece lies above its highest edge
            row, column = pixels[highest]
            above = edge_at[_TOP, np.flatnonzero(~inside[:row, column])[-1] + 1, column]
            points[[highest, above], 1] += _CHANNEL_SHIFT
            copied += [highest, above]
            following += [following[highest], following[above]]
            following[above] = len(following) - 2
            following[highest] = len(following) - 1
    points = np.concatenate([points, points[copied]])
    return [_drop_straight_points(points[loop]) for loop in _list_loops(following)]


def trace_rings(mask: Array) -> list[list[Array]]:
    """Return each piece of a boolean plane as rings of pixel corners: its outer edge, and then its holes.

    No ring touches itself, and rings meet only in points, so the pieces are valid polygons for GeoJSON.
    """
    box = bounding_box(mask)
    if box is None:
        return []
    pieces = label_components(np.pad(mask[box.slices], 1).view(np.uint8), corners=False)
    sides, pixels, _, following = _link_edges(pieces, at_corners=True)
    corners = pixels + _FIRST_CORNERS[sides] + box.start - 1
    begins_side = np.empty(len(sides), bool)
    begins_side[following] = sides[following] != sides
    rings: dict[int, list[Array]] = {}
    for loop in _list_loops(following):  # a piece's first edge is its highest
        rings.setdefault(pieces[*pixels[loop[0]]], []).append(corners[loop][begins_side[loop]])
    return list(rings.values())


def _link_edges(pieces: Array, *, at_corners: bool) -> tuple[Array, Array, Array, list[int]]:
    """Return each edge's side and pixel, the edges' numbers by side and pixel, and the edge that follows each.

    With `at_corners`, an outline passes between two pixels of one piece that meet only in a corner.
    """
    inside = pieces != 0
    is_edge = np.stack([inside & ~np.roll(inside, -step, (0, 1)) for step in _SIDES])
    sides, *coordinates = np.nonzero(is_edge)
    pixels = np.stack(coordinates, 1)
    edge_at = np.zeros(is_edge.shape, np.int32)
    edge_at[is_edge] = np.arange(len(sides))

    ahead = pixels + _SIDES[(sides + 1) % 4]
    round_the_corner = ahead + _SIDES[sides]
    goes_on = inside[*ahead.T]
    turns_out = (goes_on | at_corners) & (pieces[*round_the_corner.T] == pieces[*pixels.T])
    following = np.where(goes_on, edge_at[sides, *ahead.T], edge_at[(sides + 1) % 4, *pixels.T])
    following = np.where(turns_out, edge_at[(sides - 1) % 4, *round_the_corner.T], following)
    return sides, pixels, edge_at, following.tolist()


def _list_loops(following: list[int]) -> list[list[int]]:
    """Return the cycles of a permutation."""
    loops = []
    is_seen = [False] * len(following)
    for index in range(len(following)):
        loop = []
        while not is_seen[index]:
            is_seen[index] = True
            loop.append(index)
            index = following[index]
        if loop:
            loops.append(loop)
    return loops


def _drop_straight_points(polygon: Array) -> Array:
    steps = np.roll(polygon, -1, 0) - polygon
    return polygon[np.abs(steps - np.roll(steps, 1, 0)).max(1) > 1e-9]


def fill_outlines(polygons: Iterable[Array], shape: tuple[int, ...]) -> Array:
    """Return the pixels whose centres the polygons enclose. One within another is a hole, and others are united."""
    mask = np.zeros(shape, bool)
    distinct = {polygon.round(3).tobytes(): polygon for polygon in polygons}
    for polygon in sorted(distinct.values(), key=_measure_area, reverse=True):
        start = np.clip(np.floor(polygon.min(0)), 0, shape).astype(int)
        stop = np.clip(np.ceil(polygon.max(0)) + 1, 0, shape).astype(int)
        part = mask[start[0] : stop[0], start[1] : stop[1]]
        polygon = polygon - start
        is_on_centres = np.abs(polygon - np.rint(polygon)).max() < _ON_CENTRE
        polygon = np.rint(polygon) if is_on_centres else polygon
        enclosed = _fill_polygon([polygon], part.shape)
        # Some programs outline a mask through its outermost pixels, which then belong to it.
        outline = _draw_through_centres(polygon.astype(int), part.shape) if is_on_centres else np.zeros_like(part)
        if part[enclosed | outline].sum() > _MIN_HOLE_COVER * (enclosed | outline).sum():
            part &= outline | ~enclosed
        else:
            part |= outline | enclosed
    return mask


def fill_rings(rings: Sequence[Array], box: Box) -> Array:
    """Return the pixels of a box whose centres lie within an odd number of rings. Whole numbers are pixel corners."""
    return _fill_polygon([ring - box.start - 0.5 + _TIE_BREAK for ring in rings], box.shape)


def _measure_area(polygon: Array) -> float:
    rows, columns = polygon.T
    return abs(float(rows @ np.roll(columns, 1) - columns @ np.roll(rows, 1))) / 2


def _fill_polygon(rings: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Return the pixels that have an odd number of the rings' edges to their left."""
    polygon = np.concatenate(rings)
    following = np.concatenate([np.roll(ring, -1, 0) for ring in rings])
    is_downward = (polygon[:, 0] < following[:, 0])[:, None]  # both sides of a channel must then round alike
    tops = np.where(is_downward, polygon, following)
    bottoms = np.where(is_downward, following, polygon)
    first_rows, end_rows = (np.clip(np.ceil(ends[:, 0]), 0, shape[0]).astype(int) for ends in (tops, bottoms))
    edges, offsets = _enumerate_runs(end_rows - first_rows)
    rows = first_rows[edges] + offsets
    steps = (bottoms - tops)[edges]
    columns = tops[edges, 1] + (rows - tops[edges, 0]) * steps[:, 1] / steps[:, 0]
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, np.clip(np.ceil(columns), 0, shape[1]).astype(int)), True)
    return np.logical_xor.accumulate(crossings, 1)[:, :-1]


def _draw_through_centres(polygon: Array, shape: tuple[int, ...]) -> Array:
    """Return the pixels whose centres lie on a polygon of whole numbers."""
    steps = np.roll(polygon, -1, 0) - polygon
    counts = np.maximum(np.gcd(*steps.T), 1)
    edges, offsets = _enumerate_runs(counts)
    pixels = polygon[edges] + steps[edges] // counts[edges, None] * offsets[:, None]
    outline = np.zeros(shape, bool)
    outline[*pixels[((pixels >= 0) & (pixels < shape)).all(1)].T] = True
    return outline


def _enumerate_runs(lengths: Array) -> tuple[Array, Array]:
    """Return, for each element of runs of these lengths, its run's index and its index within the run."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]
