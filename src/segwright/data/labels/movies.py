"""Tell a movie with a mask for each frame from an image of several channels with a mask for each class."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from segwright.data.description import Description
from segwright.errors import InputError
from segwright.volumes.formats.names import format_name
from segwright.volumes.reading import read_label
from segwright.volumes.volume import Volume

_FORMATS_WITH_A_FOURTH_AXIS = ("nifti", "nrrd", "metaimage")
_FEWEST_FRAMES = 4
_ALIKE_DICE = 0.5


def require_no_movie(image: Volume | None, path: Path, description: Description) -> None:
    """Refuse the label at `path` if its fourth axis holds the frames of the image, and not classes."""
    if (image and image.channels == 1) or format_name(path) not in _FORMATS_WITH_A_FOURTH_AXIS:
        return
    label = read_label(path)
    image = image or label
    is_declared = len(description.values) in (label.channels, label.channels - 1)
    is_in_colour = getattr(label.header, "in_colour", False) or getattr(label.header, "segments", ())
    if not 1 < label.channels == image.channels or is_declared or is_in_colour:
        return
    if (np.count_nonzero(label.array, axis=0) == 1).all():  # one-hot
        return
    is_stated = any(getattr(volume.header, "channels_are_time", False) for volume in (image, label))
    if is_stated or _are_frames_alike(label):
        raise InputError(
            f"{path}: its fourth axis {'is' if is_stated else 'seems to be'} time, with a mask for each of the image's "
            f"{label.channels} frames. Save each frame as an image and a label of its own, as fslsplit does. If the "
            "masks are classes, name those in dataset.json."
        )


def _are_frames_alike(label: Volume) -> bool:
    """Return whether each mask that is drawn lies where the one before it does, as no list of classes would."""
    drawn = [frame != 0 for frame in label.array if frame.any()]
    if label.channels < _FEWEST_FRAMES or len(drawn) < 2:
        return False
    return all(2 * np.sum(a & b) > _ALIKE_DICE * (np.sum(a) + np.sum(b)) for a, b in pairwise(drawn))
