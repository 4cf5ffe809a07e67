"""Laying one file on another where neither has a place in the patient, but their headers still differ."""

import logging

import numpy as np

from segwright.errors import InputError
from segwright.volumes.box import Array
from segwright.volumes.formats.header import ImageHeader, header_of
from segwright.volumes.formats.upright import inverse, turned_volume
from segwright.volumes.volume import Volume

_TOLERANCE_VOXELS = 1.01  # writers differ over whether an origin is a voxel's centre or its corner
_CLEAR_FIT = 0.25  # of the variance explained
_CLEAR_LEAD = 3
log = logging.getLogger(__name__)


def laid_on(volume: Volume, like: Volume, names: tuple[object, object], trust_grid: str | None) -> Volume:
    """Return `volume` turned as it was drawn on `like`. Refuses where that is open, or their origins lie apart.

    The arguments are those of `on_grid`.
    """
    if volume.placed or like.placed:
        return volume
    remedy = f", or pair the voxels as they are stored: {trust_grid}" if trust_grid else ""
    ours = header_of(volume)
    theirs = header_of(like)
    apart = _voxels_apart(ours, theirs)
    if apart > _TOLERANCE_VOXELS and trust_grid is not None and volume.shape == like.shape:
        raise InputError(
            f"{names[0]}: lies {apart:,.0f} voxels away from {names[1]}, by their translations or offsets. "
            f"Save both on the same grid{remedy}."
        )
    if ours.turn == theirs.turn or not any(header.turn != 1 and header.turn_is_disputed for header in (ours, theirs)):
        return volume
    as_stored = turned_volume(turned_volume(volume, inverse(ours.turn)), theirs.turn)
    if as_stored.shape != volume.shape or volume.shape != like.shape:
        return as_stored if as_stored.shape == like.shape else volume
    if trust_grid is None:
        return as_stored
    upright_fit = _fit(volume.array, like.array)
    stored_fit = _fit(as_stored.array, like.array)
    if np.array_equal(volume.array, as_stored.array) or upright_fit > max(_CLEAR_FIT, _CLEAR_LEAD * stored_fit):
        return volume
    if stored_fit > max(_CLEAR_FIT, _CLEAR_LEAD * upright_fit):
        log.info("%s fits the rows of %s as they are stored, whatever the Orientation tag, and is paired so.", *names)
        return as_stored
    raise InputError(
        f"{names[0]}: has the Orientation tag {ours.turn}, and {names[1]} has {theirs.turn}. Some viewers turn a "
        f"picture by that tag and others do not, so it is open how the two lie. Save both with the same tag{remedy}."
    )


def _voxels_apart(first: ImageHeader, second: ImageHeader) -> float:
    """Return the largest distance of their origins along an axis. A file with none but zeros states no position."""
    if not all(any(scale.origin for scale in header.scales) for header in (first, second)):
        return 0
    pairs = zip(first.scales[::-1], second.scales[::-1], strict=False)
    distances = [abs(a.origin / a.size - b.origin / b.size) for a, b in pairs if a.is_stated and b.is_stated]
    return max(distances, default=0)


def _fit(label: Array, image: Array) -> float:
    """Return the squared correlation of the label's foreground with the image's brightness."""
    step = label[0].size // 2**20 + 1
    foreground = (label != 0).any(0).ravel()[::step]
    brightness = image.reshape(len(image), -1)[:, ::step].mean(0)
    if not foreground.std() or not brightness.std():
        return 0
    return float(np.corrcoef(foreground, brightness)[0, 1] ** 2)
