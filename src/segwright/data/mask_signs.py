"""Telling a mask from an image, where both lie in one folder: by its name, or by its values."""

import re
from pathlib import Path

import numpy as np

from segwright.data.images import without_opaque_alpha
from segwright.errors import InputError
from segwright.volumes.box import Array
from segwright.volumes.formats import read

_MASK_WORD = re.compile(r"[a-z]*(masks?|seg|segm|segs|segmentations?)|label(s|map)?|lbl|gt|(ground)?truth|annotations?")
_IMAGE_WORD = re.compile(
    r"imag(e|es|ing)|img|raw|scan|vol(ume)?|ct|pet|suv|mri?|t[12][a-z]*|flair|adc|dwi", re.IGNORECASE
)
_FEW_VALUES = 16
_MOST_VOXELS = 2**28
_SAMPLED_VOXELS = 2**22
_SAME_AS_NEIGHBOUR = 0.7
_NEAR_AN_END = 0.1  # of the range: JPEG's ringing stays within it
_AT_THE_ENDS = 0.97


def is_named_like_mask(name: str) -> bool:
    """Return whether a word of the name is `seg`, `mask`, `label`, `gt` or the like."""
    return any(map(_MASK_WORD.fullmatch, _letter_words(name)))


def says_only_mask(name: str) -> bool:
    """Return whether the name is such a word and nothing else."""
    return bool(_MASK_WORD.fullmatch(name.lower()))


def is_named_like_image(name: str) -> bool:
    """Return whether the name is `image`, or that of a modality."""
    return bool(_IMAGE_WORD.fullmatch(name))


def is_blank(path: Path) -> bool:
    """Return whether a file holds one value, as the mask of an absent organ does."""
    values = _some_rows(path)
    return values is not None and bool(values.min() == values.max())


def looks_like_mask(path: Path) -> bool:
    """Return whether a file holds flat regions: a few values, numbered objects, or a mask that was saved as JPEG.

    A file of one value may be either, and is taken for an image.
    """
    rows = _some_rows(path)
    if rows is None:
        return False
    values = np.unique(rows)
    if len(values) <= _FEW_VALUES:  # the noise of a dark picture has few values too
        is_flat = np.mean(rows[:, 1:] == rows[:, :-1]) > _SAME_AS_NEIGHBOUR
        return len(values) == 2 or (len(values) > 2 and bool(is_flat))
    marked = rows[:, 1:] != 0
    same = marked & (rows[:, 1:] == rows[:, :-1])
    if values[0] == 0 and np.mean(marked) < 0.95 and same.sum() > _SAME_AS_NEIGHBOUR * marked.sum():
        return True
    levels = (rows.astype(np.float32) - float(values[0])) / (float(values[-1]) - float(values[0]))
    low = np.mean(levels < _NEAR_AN_END)
    high = np.mean(levels > 1 - _NEAR_AN_END)
    return bool(low + high > _AT_THE_ENDS and min(low, high) > 3 * (1 - low - high))


def _some_rows(path: Path) -> Array | None:
    """Return rows from all over a file. None if it is huge, or unreadable, which is reported when its case is read."""
    try:
        volume = read(path)
        if np.prod(volume.shape) > _MOST_VOXELS:
            return None
        array = without_opaque_alpha(volume.array)
    except InputError:
        return None
    rows = array.reshape(-1, array.shape[-1])
    return rows[:: 1 + rows.size // _SAMPLED_VOXELS]


def _letter_words(name: str) -> list[str]:
    """Return the runs of letters in lower case, with camel case split."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
