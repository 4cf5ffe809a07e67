"""The planner's rules for the kind of preprocessing, and for whether empty borders are cut off."""

import math

import numpy as np

from segwright.choices import Choices
from segwright.planning.facts import CaseFacts
from segwright.planning.fingerprint import Fingerprint
from segwright.preprocessing.normalisation import Normalisation
from segwright.volumes.box import Array

_LEAST_SIDE = 16
_BLANK_SHARE = 0.15


def choose_preprocessing(choices: Choices) -> None:
    """Choose the robust preprocessing, unless the user gave a normalisation that is meant for the plain one."""
    normalisation = choices.given.get("normalisation")
    if normalisation and not any(Normalisation.model_validate(channel).is_for_robust for channel in normalisation):
        choices.choose("preprocessing", "segwright", "It follows the given normalisation exactly.")
    else:
        choices.choose("preprocessing", "robust", "Hot pixels, empty borders, padding and bit depth change no mask.")


def choose_crop(choices: Choices, fingerprint: Fingerprint, objection: str | None) -> Array:
    """Crop, unless the task has an `objection` or too little would be left. Return the shapes, as (cases, axes)."""
    cases = fingerprint.cases
    if np.median([content_share(case) < 1 and max(case.content.shape) < _LEAST_SIDE for case in cases]):
        objection = "Too little would be left of the images without their flat ground."
    crop = choices.choose("crop", objection is None, objection or "Empty borders are cut off, and are background.")
    return np.array([case.content.shape if crop and not case.case.is_chunk else case.shape for case in cases])


def has_flat_ground(fingerprint: Fingerprint, channel: int, *, cropped: bool) -> bool:
    """Return whether much of what the network sees has one value, as round a skull-stripped brain."""
    shares = [
        1 - (1 - case.content.blank_shares[channel]) * (1 if cropped else content_share(case))
        for case in fingerprint.cases
    ]
    return bool(np.median(shares) > _BLANK_SHARE)


def content_share(case: CaseFacts) -> float:
    """Return the share of a case's voxels that cropping keeps."""
    return math.prod(case.content.shape) / math.prod(case.shape)
