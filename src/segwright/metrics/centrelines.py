"""Score vessels and other tubes by their centrelines."""

import numpy as np

from segwright.volumes.box import Array, bounding_box

_MAX_WIDTH_VOXELS = 8
_MIN_LENGTH_IN_WIDTHS = 40


def centreline_dice(predicted: Array, truth: Array) -> float | None:
    """Return clDice (Shit et al. 2021): the harmonic mean of how much of each mask's skeleton the other mask covers."""
    from skimage.morphology import skeletonize

    box = bounding_box(predicted | truth)
    if box is None:
        return None
    masks = [np.ascontiguousarray(mask[box.slices]) for mask in (predicted, truth)]
    covered = [other[skeletonize(mask)] for mask, other in (masks, masks[::-1])]
    precision, sensitivity = (float(part.mean()) if part.size else 0.0 for part in covered)
    return 2 * precision * sensitivity / (precision + sensitivity) if precision + sensitivity else 0.0


def is_tubular(mask: Array) -> bool:
    """Return whether a boolean mask is thin, and spans far more than its width without filling that space."""
    from scipy.ndimage import find_objects, label

    mask = mask.squeeze()
    faces = sum(np.count_nonzero(np.diff(mask, axis=axis)) for axis in range(mask.ndim))
    if not faces:
        return False
    width = 2 * mask.ndim * np.count_nonzero(mask) / faces / 1.5
    pieces, _ = label(mask, np.ones((3,) * mask.ndim))
    length = max(span.stop - span.start for extent in find_objects(pieces) for span in extent)
    return bool(width < _MAX_WIDTH_VOXELS and length > _MIN_LENGTH_IN_WIDTHS * width)
