"""The planner's rules for what the network sees: voxel size and normalisation."""

import math
from collections.abc import Sized
from typing import Any

import numpy as np

from segwright.choices import Choices
from segwright.errors import InputError, format_shape
from segwright.planning.crop_rules import has_flat_ground
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.sizes import Size
from segwright.volumes.box import Array

_VOXELS_ACROSS = 8  # what a thin class keeps of its thickness when the grid is made coarser
_AIR_HU = (-3100, -900)
_PURE_AIR_HU = -1000
_DARK_GROUND = 0.5  # the lean of stained sections is near 0, and of fluorescence near 1


def choose_spacing(
    choices: Choices, fingerprint: Fingerprint, size: Size, shapes: Array, thickness: Array
) -> tuple[Array, Array]:
    """Choose the network's voxel size. Return it, and the median case's shape at that size.

    `shapes` are the cropped cases', shaped (cases, axes). `thickness` is that of the thinnest structures on each axis.
    """
    spacings = fingerprint.spacings
    extent = np.median(shapes * spacings, axis=0)
    spacing = np.median(spacings, axis=0)
    reason = f"The median voxel size, in {'mm' if fingerprint.data.unit == 'mm' else 'voxels'}."
    thick = spacing.argmax()
    if spacing[thick] > 3 * np.delete(spacing, thick).max() and spacings[:, thick].std() > 0:
        spacing[thick] = max(np.percentile(spacings[:, thick], 10), np.delete(spacing, thick).max())
        reason += " Across thick slices it is the 10th percentile, so that the thinner ones lose little."

    limit = min(np.maximum(thickness / _VOXELS_ACROSS, spacing).min(), spacing.min() * size.max_coarsening)
    side = spacing.min()
    while side < limit and np.prod(extent / np.maximum(spacing, side)) > size.side[len(spacing)] ** len(spacing):
        side = min(side * 1.02, limit)
    if side > 1.25 * spacing.min():
        reason = (
            f"Coarser than the data's {format_shape(spacing.tolist())}, so that a step covers more of an image. "
            f"The thin classes are still {_VOXELS_ACROSS} voxels across or more."
        )
        spacing = np.maximum(spacing, side)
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
    for channel, name in enumerate(fingerprint.data.channels):
        scheme: dict[str, Any] = {}
        if is_ct(fingerprint, channel):
            scheme = _ct_window(fingerprint, channel, is_robust)
            reasons.append("CT values are absolute: one window, round the range of the labelled voxels.")
        elif name.lower() in ("nonorm", "rgb_to_0_1"):
            sample = np.concatenate([case.intensities[channel] for case in fingerprint.cases])
            scheme = {"mean": float(f"{sample.mean():.5g}"), "std": float(f"{sample.std():.5g}") or 1.0}
            reasons.append(f"A channel named {name} keeps its differences between images: one mean and spread for all.")
        elif has_flat_ground(fingerprint, channel, cropped=choices.values["crop"]):
            scheme = {"masked": True}
            reasons.append("Where masked, each image is standardised by its own content, without the blank round it.")
        else:
            reasons.append("Without a mean and std, each image is standardised by its own.")
        if is_robust and "mean" not in scheme:
            has_specks = np.mean([case.content.has_labelled_specks[channel] for case in fingerprint.cases]) > 0.1
            scheme["despeckle"] = not has_specks
            scheme["glass"] = "masked" not in scheme and _may_show_glass(fingerprint)
            if has_specks:
                reasons.append("Where despeckle is off, the labels mark what looks like hot pixels.")
        schemes.append(scheme)
    reason = " ".join(["One entry a channel.", *dict.fromkeys(reasons)])
    check_channel_count(choices.choose("normalisation", schemes, reason), fingerprint)


def _ct_window(fingerprint: Fingerprint, channel: int, is_robust: bool) -> dict[str, Any]:
    everywhere = [case.intensities[channel] for case in fingerprint.cases]
    sample = np.concatenate([case.foreground_intensities[channel] for case in fingerprint.cases])
    low, high = np.percentile(sample if len(sample) else everywhere, [0.5, 99.5]).tolist()
    # With no margin, the surroundings of an even organ would be clipped to the organ's own value.
    margin = max(0.1 * (high - low), 50.0)
    clip = [round(low - margin, 1), round(high + margin, 1)]
    std = max(float(np.clip(sample, *clip).std()) if len(sample) else 0, (clip[1] - clip[0]) / 6)
    mean = float(np.clip(sample, *clip).mean()) if len(sample) else sum(clip) / 2
    window = {"clip": clip, "mean": round(mean, 1), "std": round(std, 1)}
    if is_robust:  # air is the lowest value apart from padding: -1000 in Hounsfield units, and 0 in some offset ones
        lowest = min(low, *(case.content.appearance.ranges[channel, 0] for case in fingerprint.cases))
        window["air"] = round(float(max(lowest, _PURE_AIR_HU)), 1)
    return window


def _may_show_glass(fingerprint: Fingerprint) -> bool:
    """Return whether these are colour pictures without a dark ground, as stained sections are."""
    is_colour = len(fingerprint.data.channels) == 3 and fingerprint.data.dims == 2
    return is_colour and bool(np.median([case.content.appearance.skew for case in fingerprint.cases]) < _DARK_GROUND)


def is_ct(fingerprint: Fingerprint, channel: int) -> bool:
    """Return whether a channel is a CT, by its name or else by its air, whose value is rare in other images."""
    name = fingerprint.data.channels[channel]
    if not name.isdecimal():
        return name.lower() == "ct"
    samples = (case.intensities[channel] for case in fingerprint.cases)
    return bool(np.mean([np.mean((_AIR_HU[0] < x) & (x < _AIR_HU[1])) > 0.03 and x.max() > 0 for x in samples]) > 0.8)


def check_channel_count(normalisation: Sized, fingerprint: Fingerprint) -> None:
    """Refuse a normalisation that does not have one entry for each channel."""
    channels = len(fingerprint.data.channels)
    if len(normalisation) != channels:
        raise InputError(f"normalisation has {len(normalisation)} entries, but the images have {channels} channel(s).")


def check_spacing(fingerprint: Fingerprint, spacing: Array, shape: Array) -> None:
    """Refuse a voxel size far finer than the data's. `shape` is the median case's at that size."""
    if np.prod(shape) > 64 * max(math.prod(case.shape) for case in fingerprint.cases):
        raise InputError(
            f"target_spacing {format_shape(spacing.tolist())} is far finer than the data, and would only cost time. "
            f"Give a size near {format_shape(np.median(fingerprint.spacings, axis=0).tolist())}."
        )
