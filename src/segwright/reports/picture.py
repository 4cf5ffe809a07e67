"""One PNG of a case, for a quick look."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from segwright.reports.drawing import resize_picture, save_picture, sheet, tinted
from segwright.reports.palette import Legend
from segwright.reports.planes import planes
from segwright.volumes.volume import Volume

_SIDE = 420


def write_overlays(path: Path, image: Volume, masks: Mapping[str, Volume], legend: Legend) -> None:
    """The image, and beside it each named mask over it. A volume gets a row for each plane, at its fullest slice."""
    rows, shown = [], set()
    for plane in planes(image, list(masks.values()), _SIDE, legend.ignore):
        picture = Image.fromarray(plane.picture(plane.fullest)).resize(
            list(plane.size[::-1]), Image.Resampling.BILINEAR
        )
        numbers = [resize_picture(legend.numbered(mask[plane.fullest]), plane.size) for mask in plane.masks]
        rows.append([np.asarray(picture), *(tinted(np.asarray(picture), each, legend.table) for each in numbers)])
        shown |= set(np.flatnonzero(np.bincount(np.ravel(numbers))).tolist())
    key = {
        name: colour
        for row, (name, colour) in enumerate(legend.colours.items(), 1)
        if row in shown and not legend.objects
    }
    save_picture(path, sheet(rows, ["image", *masks], key))
