"""The part of an image that is predicted. The rest is background, and is neither read nor decoded."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segwright.errors import InputError
from segwright.volumes.box import Array, Box, Shape, bounding_box
from segwright.volumes.outlines import read_drawing
from segwright.volumes.outlines.drawing import Drawing


class Area:
    """The whole image."""

    def bound(self, box: Box) -> Box | None:
        """Return a box around the area's part in a box, or None if it has none."""
        return box

    def split(self, box: Box) -> list[Box]:
        """Return boxes around the area's part in a box, which share no row, from the top down."""
        return [box]

    def clear_outside(self, values: Array, box: Box, background: Array | int) -> None:
        """Set the channels-first values of a box to the background, where they are outside the area."""


class PartialArea(Area):
    """A part of a 2D image."""

    def read(self, box: Box) -> Array | None:
        """Return which pixels of the box are inside. It may be None if none is."""
        raise NotImplementedError

    def bound(self, box: Box) -> Box | None:
        inside = self.read(box)
        found = None if inside is None else bounding_box(inside)
        return found and found.moved(box.start)

    def split(self, box: Box) -> list[Box]:
        inside = self.read(box)
        if inside is None:
            return []
        edges = box.start[0] + np.flatnonzero(np.diff(inside.any(1), prepend=False, append=False))
        return list(filter(None, (self.bound(box.along(0, *rows)) for rows in edges.reshape(-1, 2).tolist())))

    def clear_outside(self, values: Array, box: Box, background: Array | int) -> None:
        inside = self.read(box)
        np.copyto(values, background, where=True if inside is None else ~inside)


@dataclass(frozen=True)
class Cells(PartialArea):
    """Some of the equal cells that cover an image of that shape."""

    chosen: Array
    shape: Shape

    def read(self, box: Box) -> Array | None:
        axes = zip(box.start, box.stop, self.chosen.shape, self.shape, strict=True)
        rows, columns = (np.arange(start, stop) * cells // length for start, stop, cells, length in axes)
        touched = self.chosen[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        if not touched.any():
            return None
        return touched.take(columns - columns[0], 1).take(rows - rows[0], 0)


@dataclass(frozen=True)
class Region(PartialArea):
    """What a file's outlines enclose, whatever their classes."""

    drawing: Drawing

    @staticmethod
    def load(path: Path, shape: Shape, image: Path) -> "Region":
        """Read the region of an image of that shape. Refuse one that cannot apply to it."""
        if len(shape) != 2:
            raise InputError(f"{image}: is not a 2D image, so --region cannot outline a part of it. Leave it out.")
        drawing = read_drawing(path)
        if not any(all(outline.box.clipped(shape).shape) for outline in drawing.outlines):
            raise InputError(
                f"{path}: outlines nothing within the {shape[1]:,} x {shape[0]:,} pixels of {image}. "
                "Give polygons in pixels of its full size, with x first, as QuPath exports them."
            )
        return Region(drawing)

    def read(self, box: Box) -> Array | None:
        is_near = any(all((outline.box & box).shape) for outline in self.drawing.outlines)
        return self.drawing.fill(box) if is_near else None
