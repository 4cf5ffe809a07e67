"""Draw masks over their image, for a quick look."""

from collections.abc import Mapping

import numpy as np

from segwright.reports.drawing import resize_picture, resize_smoothly, sheet, tint_labels
from segwright.reports.palette import Legend
from segwright.reports.planes import planes
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_SIDE = 420


def draw_overlays(image: Volume, masks: Mapping[str, Volume], legend: Legend) -> Array:
    """Return the image beside each named mask over it. A volume gets a row for each plane, at its fullest slice."""
    rows = []
    shown = set()
    for plane in planes(image, list(masks.values()), _SIDE, legend.ignore):
        picture = resize_smoothly(plane.picture(plane.fullest), plane.size)
        numbers = [resize_picture(legend.table_rows(mask[plane.fullest]), plane.size) for mask in plane.masks]
        rows.append([picture, *(tint_labels(picture, each, legend.table) for each in numbers)])
        shown |= set(np.flatnonzero(np.bincount(np.ravel(numbers))).tolist())
    key = {name: colour for row, (name, colour) in enumerate(legend.colours.items(), 1) if row in shown}
    return sheet(rows, ["image", *masks], None if legend.objects else key)
