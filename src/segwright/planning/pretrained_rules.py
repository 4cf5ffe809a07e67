"""The planner's rules for the pretrained encoder: where it is used, on which slices, and at which sizes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from segwright.choices import Choices
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import THICK_SLICE_RATIO, Size
from segwright.planning.settings import Settings
from segwright.planning.task import TaskPlanning

ENCODER = "resnet18"
_MIN_SIDE = 96  # of the median image or slice, in pixels. The encoder's features are too coarse for a smaller one
_MIN_SLICED_FRACTION = 0.9  # of the cases, whose slices must lie across the same axis
_DIVISOR = 32  # of the encoder with all its stages
_VOLUME_SETTINGS = {"patch", "target_spacing", "input_scale", "sections.enabled"}  # they ask for 3D patches
_OTHER_NETWORKS = ("network.", "custom.network", "transformer.", "search.", "cells.", "dendrites.", "grown")


@dataclass(frozen=True, kw_only=True)
class EncoderSize(Size):
    """A size for the pretrained encoder. It sees planes, so `side` and `batch` are those of 2D."""

    stages: int


def _size(least_steps: int, side: int, batch: int, capacity: int, stages: int) -> EncoderSize:
    return EncoderSize(least_steps, {2: side}, {2: batch}, capacity, np.inf, stages=stages)


ENCODER_SIZES = (
    _size(0, 96, 4, 1, 3),
    _size(250, 128, 4, 1, 3),
    _size(500, 160, 6, 1, 3),
    _size(2000, 192, 8, 1, 3),
    _size(5000, 256, 8, 1, 4),
    _size(15000, 384, 12, 3, 4),
    _size(40000, 512, 16, 3, 4),
)


def uses_pretrained_encoder(
    fingerprint: Fingerprint, task: TaskPlanning, settings: Settings, has_weights: Callable[[], bool]
) -> bool:
    """Return whether to plan for the pretrained encoder on images or slices. `settings` have a number for each axis."""
    is_named = settings.get("encoder.name") == ENCODER
    shape = np.median([case.content.box.shape for case in fingerprint.cases], axis=0)
    if fingerprint.data.dims == 3:
        usual_axis = find_slice_axis(fingerprint) if settings.keys().isdisjoint(_VOLUME_SETTINGS) else None
        axis = settings.get("slice_axis", settings.get("encoder.slice_axis", usual_axis))
        if axis is None or not task.allows_slices:
            return False
        shape = np.delete(shape, axis)
    if "encoder.name" in settings or any(key.startswith(_OTHER_NETWORKS) for key in settings):
        return is_named
    takes_patch = all(size % _DIVISOR == 0 and size > _DIVISOR for size in settings.get("patch", ()))
    return task.allows_pretrained_encoder and takes_patch and shape.min() >= _MIN_SIDE and has_weights()


def find_slice_axis(fingerprint: Fingerprint) -> int | None:
    """Return the axis across the volumes' thick slices, or None unless nearly all have such slices along one axis."""
    spacings = fingerprint.spacings
    axis = int(np.median(spacings, axis=0).argmax())
    is_thick = spacings[:, axis] > THICK_SLICE_RATIO * np.delete(spacings, axis, 1).max(1)
    return axis if is_thick.mean() >= _MIN_SLICED_FRACTION else None


def choose_pretrained_encoder(choices: Choices, fingerprint: Fingerprint, size: EncoderSize) -> None:
    """Choose the encoder, its stages, and for a volume the slices that it sees."""
    choices.choose("encoder.name", ENCODER, "ImageNet's features take far longer to learn than the budget.")
    choices.choose("encoder.stages", size.stages, "The fourth has most of the weights, and repays only a long run.")
    if fingerprint.data.dims == 3:
        reason = "The slices are thick, so each is seen by itself, as it was acquired."
        axis = choices.given.get("encoder.slice_axis", find_slice_axis(fingerprint))
        choices.choose("encoder.slice_axis", choices.choose("slice_axis", axis, reason))
