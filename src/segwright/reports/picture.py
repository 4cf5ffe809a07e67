"""One slice of a case: the image, the truth and the prediction side by side, in true proportions."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from segwright.storage.atomic import replacing
from segwright.volumes.box import Array
from segwright.volumes.orientation import canonical, extent_dims
from segwright.volumes.volume import Volume

_SIDE = 420
_CAPTION = 22
_GOLDEN_RATIO = 0.618


def write_comparison(path: Path, image: Volume, truth: Volume, predicted: Volume, values: Sequence[int]) -> None:
    """All three lie on one grid. `values` are the label values to colour."""
    orientation = canonical(image, extent_dims(image))
    image = orientation.apply(image)
    arrays, spacing = [image.array, orientation.apply(truth).array, orientation.apply(predicted).array], image.spacing
    if len(spacing) == 3:
        # Across the axis that leaves the most voxels, where the truth has the most foreground.
        axis = int(np.argmin(image.shape))
        index = np.isin(arrays[1][0], values).sum(tuple(a for a in range(3) if a != axis)).argmax()
        arrays, spacing = [a.take(index, axis + 1) for a in arrays], spacing[:axis] + spacing[axis + 1 :]
    if image.placed:  # the head, or the front, at the top
        arrays = [array[:, ::-1] for array in arrays]
    extent = np.multiply(arrays[0].shape[1:], spacing)
    height, width = np.maximum(extent * _SIDE / extent.max(), 1).astype(int).tolist()

    grey = _shown(arrays[0])
    panels = {
        "image": grey,
        "truth": _tinted(grey, arrays[1][0], values),
        "prediction": _tinted(grey, arrays[2][0], values),
    }
    pitch = max(width, 70) + 4
    sheet = Image.new("RGB", (3 * pitch - 4, height + _CAPTION), "white")
    for column, (caption, panel) in enumerate(panels.items()):
        picture = Image.fromarray((255 * panel).astype(np.uint8)).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(picture, (column * pitch, _CAPTION))
        ImageDraw.Draw(sheet).text((column * pitch + 2, 3), caption, "black", font_size=14)
    with replacing(path) as aside:
        sheet.save(aside)


def _shown(image: Array) -> Array:
    """Shape (height, width, 3), from 0 to 1."""
    colours = (image if len(image) == 3 else image[[0, 0, 0]]).astype(np.float32)
    low, high = np.percentile(colours, [0.5, 99.5])
    return np.moveaxis(np.clip((colours - low) / ((high - low) or 1), 0, 1), 0, -1)


def _tinted(picture: Array, mask: Array, values: Sequence[int]) -> Array:
    picture = picture.copy()
    for number, value in enumerate(values):
        colour = np.array(colorsys.hsv_to_rgb((0.08 + number * _GOLDEN_RATIO) % 1, 0.9, 1))
        picture[mask == value] = 0.55 * picture[mask == value] + 0.45 * colour
    return picture
