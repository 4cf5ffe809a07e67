"""Read soft labels, which are stored as grey images or alpha mattes."""

from pathlib import Path

import numpy as np

from segwright.data.images.loading import drop_opaque_alpha, is_grey
from segwright.errors import InputError
from segwright.volumes.box import Box
from segwright.volumes.reading import read_label
from segwright.volumes.volume import Volume

OPAQUE = 254  # the level of full foreground. 255 is reserved for ignored voxels


def read_matte(path: Path, box: Box | None = None) -> Volume:
    """Return a grey image or alpha channel as levels 0 to `OPAQUE`. Integers span their dtype, and floats 0 to 1."""
    volume = read_label(path).cropped(box)
    array = drop_opaque_alpha(volume.array)
    if len(array) not in (1, 2, 4) and not is_grey(array):
        raise InputError(f"{path}: is in colour, with no alpha channel. Save the matte in grey.")
    alpha = array[-1:] / np.float32(np.iinfo(array.dtype).max if array.dtype.kind == "u" and array.max() > 1 else 1)
    if not -0.01 <= alpha.min() <= alpha.max() <= 1.01:
        raise InputError(f"{path}: holds {array.min():g} to {array.max():g}. Save a matte as 0 to 1, uint8 or uint16.")
    return volume.holding(np.rint(alpha.clip(0, 1) * OPAQUE).astype(np.uint8))
