"""The planner's rules for what the network sees: the sizes to try, the crop, the voxel size and the normalisation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from segwright.choices import Choices
from segwright.errors import InputError, format_shape
from segwright.planning.fingerprint import Fingerprint
from segwright.preprocessing.normalisation import Normalisation
from segwright.volumes.box import Array

THICK_SLICE_RATIO = 3
"""Slices are thick if they are more than this many times as far apart as their pixels."""


@dataclass(frozen=True)
class Size:
    """A size of patch, batch and network that the planner tries. Dictionaries are keyed by the number of axes."""

    least_steps: int
    """With fewer steps than this, a smaller size gives a better model."""
    side: dict[int, int]
    """The side of the cube or square whose volume a patch may have, in voxels."""
    batch: dict[int, int]
    capacity: int
    """How large a network to ask the architecture for, from 0 to 5."""
    max_coarsening: float
    """How much coarser than the data the network's grid may be."""
    max_batch_growth: int = 1
    """How many times larger the batch may be, where the images are smaller than the patch could be."""
    least_across: int = 8
    """The thickness in voxels that a thin class must keep on a coarser grid."""


# Small patches come four at a time: with two, batch norm and Dice see too little, and Dice fell by over 0.1.
SIZES = (
    Size(0, {2: 64, 3: 20}, {2: 4, 3: 4}, 0, 4),
    Size(250, {2: 96, 3: 26}, {2: 4, 3: 4}, 1, 4),
    Size(300, {2: 128, 3: 46}, {2: 4, 3: 2}, 1, 4),
    Size(3000, {2: 192, 3: 64}, {2: 6, 3: 2}, 2, 3),
    Size(6000, {2: 256, 3: 80}, {2: 8, 3: 2}, 3, 2),
    Size(15000, {2: 384, 3: 112}, {2: 12, 3: 2}, 4, 1.5, 4),
    Size(40000, {2: 512, 3: 128}, {2: 12, 3: 2}, 5, 1, 4),
    Size(100000, {2: 640, 3: 176}, {2: 16, 3: 2}, 5, 1, 4),
)


def choose_preprocessing(choices: Choices) -> None:
    """Choose the robust preprocessing, unless the user's normalisation is meant for the `segwright` one."""
    given = [Normalisation.model_validate(channel) for channel in choices.given.get("normalisation", ())]
    if given and not any(each.air is not None or each.glass or each.despeckle for each in given):
        choices.choose("preprocessing", "segwright", "It follows the given normalisation exactly.")
    else:
        choices.choose("preprocessing", "robust", "Hot pixels, empty borders, padding and bit depth change no mask.")


def choose_crop(choices: Choices, fingerprint: Fingerprint, objection: str | None) -> Array:
    """Crop, unless the task has an `objection` or too little would be left. Return the shapes, as (cases, axes)."""
    cases = fingerprint.cases
    if np.median([case.content_fraction < 1 and max(case.content.box.shape) < 16 for case in cases]):
        objection = "Too little would be left of the images without their uniform background."
    crop = choices.choose("crop", objection is None, objection or "Empty borders are cut off, and are background.")
    return np.array([case.content.box.shape if crop and not case.case.is_chunk else case.shape for case in cases])


def has_uniform_background(fingerprint: Fingerprint, channel: int, *, cropped: bool) -> bool:
    """Return whether much of what the network sees is constant, as around a skull-stripped brain."""
    fractions = [
        1 - (1 - case.content.background_fractions[channel]) * (1 if cropped else case.content_fraction)
        for case in fingerprint.cases
    ]
    return bool(np.median(fractions) > 0.15)


def find_spanned_axes(choices: Choices, dims: int) -> Array:
    """Return, for each axis, whether a patch extends along it. It does along all but `slice_axis`."""
    axis = choices.values.get("slice_axis")
    if axis is not None and dims != 3:
        raise InputError("slice_axis is for volumes, and these images are 2D. Leave it out.")
    return np.arange(dims) != axis


def choose_spacing(
    choices: Choices, fingerprint: Fingerprint, size: Size, shapes: Array, thickness: Array
) -> tuple[Array, Array]:
    """Choose the network's voxel size. Return it, and the median case's shape at that size.

    `shapes` are the cropped shapes, as (cases, axes). `thickness` is the thinnest classes' extent along each axis.
    """
    spacings = fingerprint.spacings
    extent = np.median(shapes * spacings, axis=0)
    spacing = np.median(spacings, axis=0)
    reason = f"The median voxel size, in {'mm' if fingerprint.data.unit == 'mm' else 'voxels'}."
    thick = spacing.argmax()
    in_plane = np.delete(spacing, thick).max()
    is_spanned = find_spanned_axes(choices, len(spacing))
    if is_spanned.all() and spacing[thick] > THICK_SLICE_RATIO * in_plane and spacings[:, thick].std() > 0:
        spacing[thick] = max(np.percentile(spacings[:, thick], 10), in_plane)
        reason += " Across thick slices it is the 10th percentile, so that the thinner ones lose little."

    dims = int(is_spanned.sum())
    side = spacing.min()
    limit = min(np.maximum(thickness / size.least_across, spacing)[is_spanned].min(), side * size.max_coarsening)
    while side < limit and np.prod(extent / np.maximum(spacing, side), where=is_spanned) > size.side[dims] ** dims:
        side = min(side * 1.02, limit)
    if side > 1.25 * spacing.min():
        reason = (
            f"Coarser than the data's {format_shape(spacing.tolist())}, for more context. "
            f"Thin classes are still at least {size.least_across} voxels across."
        )
        spacing = np.maximum(spacing, side * is_spanned)
    if choices.given.get("input_scale"):
        spacing = np.median(spacings, axis=0) / choices.given["input_scale"]
        reason = "The median voxel size, over input_scale."
    spacing = np.array(choices.choose("target_spacing", [float(f"{length:.5g}") for length in spacing], reason))
    check_spacing(fingerprint, spacing, extent / spacing)
    return spacing, np.maximum(np.rint(extent / spacing), 1).astype(int)


def choose_normalisation(choices: Choices, fingerprint: Fingerprint) -> None:
    """Choose how each channel's intensities are normalised."""
    schemes = []
    reasons = []
    is_robust = choices.values["preprocessing"] == "robust"
    is_colour = len(fingerprint.data.channels) == 3 and fingerprint.data.dims == 2
    skew = float(np.median([case.content.appearance.polarity[0] for case in fingerprint.cases]))
    may_show_glass = is_colour and skew < 0.5  # it is near 0 for stained sections, and near 1 for fluorescence
    for channel, name in enumerate(fingerprint.data.channels):
        scheme: dict[str, Any] = {}
        if is_ct(fingerprint, channel):
            scheme = _ct_window(fingerprint, channel, is_robust)
            reasons.append("CT values are absolute: one window, round the range of the labelled voxels.")
        elif name.lower() in ("nonorm", "rgb_to_0_1"):
            sample = np.concatenate([case.intensities[channel] for case in fingerprint.cases])
            scheme = {"mean": float(f"{sample.mean():.5g}"), "std": float(f"{sample.std():.5g}") or 1.0}
            reasons.append(f"A channel named {name} keeps its differences between images: one mean and spread for all.")
        elif has_uniform_background(fingerprint, channel, cropped=choices.values["crop"]):
            scheme = {"masked": True}
            reasons.append("Where masked, each image is standardised by its own content, without the background.")
        else:
            reasons.append("Without a mean and std, each image is standardised by its own statistics.")
        if is_robust and "mean" not in scheme:
            has_specks = np.mean([case.content.has_labelled_specks[channel] for case in fingerprint.cases]) > 0.1
            scheme["despeckle"] = not has_specks
            scheme["glass"] = "masked" not in scheme and may_show_glass
            if has_specks:
                reasons.append("Where despeckle is off, the labels mark what looks like hot pixels.")
        schemes.append(scheme)
    reason = " ".join(["One entry a channel.", *dict.fromkeys(reasons)])
    choose_channel_normalisations(choices, schemes, reason)


def _ct_window(fingerprint: Fingerprint, channel: int, is_robust: bool) -> dict[str, Any]:
    everywhere = [case.intensities[channel] for case in fingerprint.cases]
    sample = np.concatenate([case.foreground_intensities[channel] for case in fingerprint.cases])
    low, high = np.percentile(sample if len(sample) else everywhere, [0.5, 99.5]).tolist()
    # With no margin, the surroundings of a uniform organ would be clipped to the organ's own value.
    margin = max(0.1 * (high - low), 50.0)
    clip = [round(low - margin, 1), round(high + margin, 1)]
    clipped = np.clip(sample, *clip) if len(sample) else np.array(sum(clip) / 2)
    std = max(float(clipped.std()), (clip[1] - clip[0]) / 6)
    window = {"clip": clip, "mean": round(float(clipped.mean()), 1), "std": round(std, 1)}
    if is_robust:  # air is the lowest value apart from padding: -1000 in Hounsfield units, and 0 in some offset units
        lowest = min(low, *(case.content.appearance.ranges[channel, 0] for case in fingerprint.cases))
        window["air"] = round(float(max(lowest, -1000)), 1)
    return window


def is_ct(fingerprint: Fingerprint, channel: int) -> bool:
    """Return whether a channel is a CT, by its name or else by the values of air, which other images rarely have."""
    name = fingerprint.data.channels[channel]
    if not name.isdecimal():
        return name.lower() == "ct"
    samples = (case.intensities[channel] for case in fingerprint.cases)
    return bool(np.mean([np.mean((x > -3100) & (x < -900)) > 0.03 and x.max() > 0 for x in samples]) > 0.8)


def choose_channel_normalisations(choices: Choices, schemes: list[dict[str, Any]], reason: str) -> None:
    """Choose a normalisation for each channel. Refuse a user's list of the wrong length."""
    entries = len(choices.choose("normalisation", schemes, reason))
    if entries != len(schemes):
        raise InputError(f"normalisation has {entries} entries, but the images have {len(schemes)} channel(s).")


def check_spacing(fingerprint: Fingerprint, spacing: Array, shape: Array) -> None:
    """Refuse a voxel size far finer than the data's. `shape` is the median case's shape at `spacing`."""
    if np.prod(shape) > 64 * max(math.prod(case.shape) for case in fingerprint.cases):
        raise InputError(
            f"target_spacing {format_shape(spacing.tolist())} is far finer than the data, and would only cost time. "
            f"Give a size near {format_shape(np.median(fingerprint.spacings, axis=0).tolist())}."
        )
