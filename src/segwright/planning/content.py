"""Measure the content of a training image: the part inside its empty borders."""

from dataclasses import dataclass

import numpy as np

from segwright.planning.appearance import Appearance, appearance_of
from segwright.preprocessing.borders import content_box
from segwright.preprocessing.hot_pixels import speck_share
from segwright.preprocessing.levels import blank_of, sample_of, usual_range
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.padding import corner_values, find_padding
from segwright.preprocessing.tiles import array_reader, median_filtered, sample_tiles
from segwright.volumes.box import Array, Box, Shape

_TILES = 64
_SAMPLED_VOXELS = 20_000
_SPECKS_IN_LABELS = 0.005  # a dot is labelled with a ball of up to 200 voxels
_TIMES_CHANCE = 5


@dataclass(frozen=True)
class Content:
    """The box inside an image's empty borders, and its measurements."""

    box: Box
    lost_labels: float
    """The share of the labelled voxels that lie in the borders."""
    labelled: float
    """The share of the content that is labelled."""
    blank_shares: tuple[float, ...]
    """For each channel, the share of the content that is a flat ground."""
    has_labelled_specks: tuple[bool, ...]
    """For each channel, whether the labels mark what would pass for hot or dead pixels, or for a scale bar."""
    appearance: Appearance

    @property
    def shape(self) -> Shape:
        """The shape of the box."""
        return self.box.shape


def measure_content(image: Array, foreground: Array) -> Content:
    """Return the measurements of a channels-first image. `foreground` has the flat indices of its labelled voxels."""
    read = array_reader(image)
    box = content_box(read, Box.of(image.shape[1:]))
    rng = np.random.default_rng(0)
    labelled_sample = foreground if len(foreground) <= _SAMPLED_VOXELS else rng.choice(foreground, _SAMPLED_VOXELS)
    anywhere = rng.integers(image[0].size, size=_SAMPLED_VOXELS // 4)
    positions = np.transpose(np.unravel_index(labelled_sample, image.shape[1:]))
    inside = (
        float(np.mean(((box.start <= positions) & (positions < box.stop)).all(axis=1))) if len(labelled_sample) else 1.0
    )

    tiles = sample_tiles(read, box, (2, 16, 16)[-len(box.shape) :], _TILES)
    blank_shares = []
    has_labelled_specks = []
    for channel, sample, corners in zip(image, tiles.astype(np.float32), corner_values(read, box), strict=True):
        raw, smooth = median_filtered(sample)
        blank_shares.append(float(np.mean(raw == blank_of(smooth, corners))))
        usual = usual_range(raw.ravel(), smooth.ravel(), None)
        in_labels = speck_share(channel, labelled_sample, usual)
        has_labelled_specks.append(
            in_labels > _SPECKS_IN_LABELS and in_labels > _TIMES_CHANCE * speck_share(channel, anywhere, usual)
        )
    for padding in find_padding(*sample_of(read, box, len(image)), [Normalisation(despeckle=True)] * len(image)):
        if len(foreground) and _is_labelled(padding.holds(image), foreground):
            has_labelled_specks[padding.channels[0]] = True
    return Content(
        box=box,
        lost_labels=1 - inside,
        labelled=inside * len(foreground) / np.prod(box.shape),
        blank_shares=tuple(blank_shares),
        has_labelled_specks=tuple(has_labelled_specks),
        appearance=appearance_of(read, box),
    )


def _is_labelled(region: Array, foreground: Array) -> bool:
    """Return whether the labels hold nearly all of the region, or it holds more of them than by chance."""
    shared = np.count_nonzero(region.ravel()[foreground])
    return bool(shared > 0.9 * np.count_nonzero(region) or shared / len(foreground) > max(0.2, 2 * region.mean()))
