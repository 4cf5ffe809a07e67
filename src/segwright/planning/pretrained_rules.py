"""The planner's rules for the pretrained encoder: where it is used, and at which sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from segwright.choices import Choices
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import Size
from segwright.planning.settings import Settings
from segwright.planning.task import TaskPlanning

ENCODER = "resnet18"
_MIN_SIDE = 96  # of the median image or slice, in pixels. The encoder's features are too coarse for a smaller one
_MIN_PIXELS_ACROSS = 20  # its first features have a stride of 4, so a class must stay thicker than from scratch
_MIN_THICK_PIXELS = 14
_IMAGENET_SIDE = 224
_DIVISOR = 32  # of the encoder with all its stages
_OTHER_NETWORKS = ("network.", "custom.network", "transformer.", "search.", "cells.", "dendrites.", "grown")


@dataclass(frozen=True, kw_only=True)
class EncoderSize(Size):
    """A size for the pretrained encoder. It sees planes, so `side` and `batch` are those of 2D."""

    stages: int


def _size(least_steps: int, side: int, batch: int, capacity: int, stages: int) -> EncoderSize:
    return EncoderSize(least_steps, {2: side}, {2: batch}, capacity, np.inf, 1, _MIN_PIXELS_ACROSS, stages=stages)


_LARGE_SIZES = (_size(5000, 256, 8, 1, 4), _size(15000, 384, 12, 3, 4), _size(40000, 512, 16, 3, 4))
_WHOLE_IMAGE_SIZES = (  # detail is worth more than steps here
    _size(0, 96, 4, 0, 3),
    _size(100, 128, 4, 0, 3),
    _size(150, 160, 4, 0, 3),
    _size(200, 192, 4, 0, 3),
    _size(600, 192, 6, 0, 3),
    _size(1200, 224, 6, 0, 3),
    *_LARGE_SIZES,
)
_PATCH_SIZES = (
    _size(0, 96, 4, 0, 3),
    _size(250, 128, 4, 0, 3),
    _size(1200, 128, 6, 1, 3),
    _size(2000, 160, 6, 1, 3),
    _size(3000, 192, 8, 1, 3),
    *_LARGE_SIZES,
)


def list_encoder_sizes(fingerprint: Fingerprint, task: TaskPlanning, slice_axis: int | None) -> Sequence[EncoderSize]:
    """Return the sizes to try: of whole images if the classes stay thick at ImageNet's size, or else of patches."""
    in_plane = np.arange(fingerprint.data.dims) != slice_axis
    extent = np.median([case.content.box.shape for case in fingerprint.cases] * fingerprint.spacings, axis=0)
    across = task.thickness(fingerprint) / extent * _IMAGENET_SIDE
    return _WHOLE_IMAGE_SIZES if across[in_plane].min() >= _MIN_PIXELS_ACROSS else _PATCH_SIZES


def asks_for_another_network(settings: Settings) -> bool:
    """Return whether the settings describe a network other than the planner's own U-Net or the pretrained encoder."""
    name = settings.get("encoder.name")
    return name != ENCODER and bool(name or any(key.startswith(_OTHER_NETWORKS) for key in settings))


def uses_pretrained_encoder(
    fingerprint: Fingerprint,
    task: TaskPlanning,
    settings: Settings,
    slice_axis: int | None,
    has_weights: Callable[[], bool],
) -> bool:
    """Return whether to plan for the pretrained encoder on images or slices. `settings` have a number for each axis."""
    in_plane = [axis for axis in range(fingerprint.data.dims) if axis != slice_axis]
    if len(in_plane) != 2 or asks_for_another_network(settings):
        return False
    if "encoder.name" in settings:
        return settings["encoder.name"] == ENCODER
    sides = np.median([case.content.box.shape for case in fingerprint.cases], axis=0)[in_plane]
    patch = [size for axis, size in enumerate(settings.get("patch", ())) if axis in in_plane]
    takes_patch = all(size % _DIVISOR == 0 and size > _DIVISOR for size in patch)
    return takes_patch and sides.min() >= _MIN_SIDE and task.suits_pretrained_encoder(fingerprint) and has_weights()


def has_thick_class(fingerprint: Fingerprint) -> bool:
    """Return whether some class, and the background too, is thick enough for the encoder's coarse features to help.

    On vessels, membranes and small nuclei, a U-Net from scratch makes twice the steps, and is as good.
    """
    spacing = np.median(fingerprint.spacings, axis=0)
    in_plane = np.argsort(spacing, kind="stable")[:2]
    background, *classes = (fingerprint.thickness / spacing)[:, in_plane].mean(1)
    return bool(min(background, max(classes, default=0)) >= _MIN_THICK_PIXELS)


def choose_pretrained_encoder(choices: Choices, size: EncoderSize) -> None:
    """Choose the encoder and its stages, once `slice_axis` is chosen."""
    choices.choose("encoder.name", ENCODER, "ImageNet's features take far longer to learn than the budget.")
    choices.choose("encoder.stages", size.stages, "The fourth has most of the weights, and repays only a long run.")
    if choices.values.get("slice_axis") is not None:
        choices.choose("encoder.slice_axis", choices.values["slice_axis"])
