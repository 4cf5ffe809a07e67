"""The planner's rules for the kind of preprocessing, and for whether empty borders are cut off."""

import math

import numpy as np

from segwright.planning.choices import Choices
from segwright.planning.facts import CaseFacts
from segwright.planning.fingerprint import Fingerprint
from segwright.preprocessing.normalisation import Normalisation
from segwright.volumes.box import Array

_FEW_CASES = 0.1
_FEW_LABELS = 0.02
_FILLED = 0.9
_LEAST_SIDE = 16
_BLANK_SHARE = 0.15


def shapes_after_crop(choices: Choices, fingerprint: Fingerprint) -> Array:
    """Chooses `preprocessing` and `crop`, and returns what is left of each case, shaped (cases, axes)."""
    given = choices.given.get("normalisation")
    if given and not any(Normalisation.model_validate(how).is_for_robust for how in given):
        preprocessing = choices.choose("preprocessing", "segwright", "It follows the given normalisation exactly.")
    else:
        reason = "Hot pixels, empty borders, padding and bit depth then change no mask."
        preprocessing = choices.choose("preprocessing", "robust", reason)
    against = _against_cropping(fingerprint) if preprocessing == "robust" else _against_plain_crop(choices, fingerprint)
    crop = choices.choose("crop", against is None, against or "Empty borders are cut off, and are background.")
    return np.array(
        [case.content.shape if crop and not case.case.is_chunk else case.shape for case in fingerprint.cases]
    )


def has_flat_ground(fingerprint: Fingerprint, channel: int, *, cropped: bool) -> bool:
    """Whether much of what the network sees has one value, as round a skull-stripped brain."""
    shares = [
        1 - (1 - case.content.blank_shares[channel]) * (1 if cropped else _kept(case)) for case in fingerprint.cases
    ]
    return bool(np.median(shares) > _BLANK_SHARE)


def _against_cropping(fingerprint: Fingerprint) -> str | None:
    """The reason why these images must stay whole, if there is one."""
    cases = fingerprint.cases
    if np.median([_kept(case) < 1 and max(case.content.shape) < _LEAST_SIDE for case in cases]):
        return "Too little would be left of the images without their flat ground."
    if fingerprint.task == "classify":
        if np.median([_kept(case) for case in cases]) < 1 and has_flat_ground(fingerprint, 0, cropped=True):
            return "The images show objects on a flat ground, whose size and place may tell their class."
        return None
    if np.mean([case.content.lost_labels > _FEW_LABELS for case in cases]) > _FEW_CASES:
        return "The images have a flat border, but some labels lie in it."
    if np.mean([_is_one_object(case) for case in cases]) > _FEW_CASES:
        return "Without their flat ground, the images would show no background."
    return None


def _against_plain_crop(choices: Choices, fingerprint: Fingerprint) -> str | None:
    """As `_against_cropping`, for the kinds of preprocessing that crop only to save time."""
    cases = fingerprint.cases
    if fingerprint.task != "semantic" or choices.given.get("soft_labels") or any(case.case.is_chunk for case in cases):
        return "Only for hard classes, in cases that are read whole."
    if np.median([_kept(case) for case in cases]) > 0.75:
        return "The images have little or no flat border."
    return _against_cropping(fingerprint)


def _is_one_object(case: CaseFacts) -> bool:
    has_many = case.objects is not None and len(case.objects.sizes) > 1
    return _kept(case) < 1 and case.content.labelled > _FILLED and not has_many


def _kept(case: CaseFacts) -> float:
    return math.prod(case.content.shape) / math.prod(case.shape)
