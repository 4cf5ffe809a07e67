"""Decoding the values that a file stores to the intensities or RGB colours that they stand for."""

import numpy as np

from segwright.errors import InputError
from segwright.volumes.box import Array
from segwright.volumes.formats.header import ImageHeader

_RGB_FROM_YCBCR = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)  # ITU-R BT.601


def decode_colours(array: Array, header: ImageHeader, name: object) -> Array:
    """Return a channels-first array with the header's encoding undone."""
    if header.palette is not None:
        is_grey = header.encoding == "palette" and bool((header.palette == header.palette[:, :1]).all())
        return _apply_palette(array, header.palette[:, :1] if is_grey else header.palette)
    white = np.iinfo(array.dtype).max if array.dtype.kind in "iu" else 1
    match header.encoding:
        case "white-is-zero":
            has_alpha = len(array) == 2 and getattr(header, "in_colour", False)
            grey = array[:1] if has_alpha else array
            inverted = array.dtype.type(header.coefficients[0]) - grey
            return np.concatenate([inverted, array[1:]]) if has_alpha else inverted
        case "calibrated":
            return np.polyval(np.array(header.coefficients[::-1], np.float32), array.astype(np.float32))
        case "CMYK":
            colours = (white - array[:3]) * (1 - array[3].astype(np.float32) / white)
        case "YCbCr":
            centre = np.array([0, 1, 1], np.float32) * (white + 1) / 2
            colours = np.moveaxis((np.moveaxis(array[:3], 0, -1) - centre) @ _RGB_FROM_YCBCR.T, -1, 0)
        case "premultiplied":
            opacity = array[-1:].astype(np.float32) / white
            colours = np.concatenate([array[:-1] / np.where(opacity > 0, opacity, 1), array[-1:]])
        case "Lab":
            raise InputError(f"{name}: its colours are stored as CIE L*a*b*. Save it as RGB.")
        case _:
            return array
    if array.dtype.kind != "f":
        colours = np.rint(colours).clip(0, white)
    return colours.astype(array.dtype)


def require_label_values(header: ImageHeader) -> None:
    """Refuse a label whose channels are no RGB colours, and would be taken for them."""
    if header.encoding in ("CMYK", "Lab"):
        raise InputError(f"is a label in {header.encoding} colours. Save it as grey values, or as RGB.")


def _apply_palette(indices: Array, palette: Array) -> Array:
    return np.concatenate([np.moveaxis(palette.take(channel, axis=0, mode="clip"), -1, 0) for channel in indices])
