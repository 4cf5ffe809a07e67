"""The planner's rules for what the network sees: voxel size and normalisation."""

import math
from collections.abc import Sized

import numpy as np

from segwright.errors import InputError, format_shape
from segwright.planning.choices import Choices
from segwright.planning.crop_rules import has_flat_ground, shapes_after_crop
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.sizes import Size
from segwright.volumes.box import Array

_VOXELS_ACROSS = 8  # what a thin class keeps of its thickness when the grid is made coarser
_AIR_HU = (-3100, -900)
_PURE_AIR_HU = -1000
_DARK_GROUND = 0.5  # the lean of stained sections is near 0, and of fluorescence near 1


def choose_grid(choices: Choices, fingerprint: Fingerprint, size: Size) -> tuple[Array, Array]:
    """The network's voxel size, and the median shape of a case at that size."""
    unit = fingerprint.data.unit
    shapes = shapes_after_crop(choices, fingerprint)
    spacings = fingerprint.spacings
    extent = np.median(shapes * spacings, axis=0)
    spacing, reason = np.median(spacings, axis=0), f"The median voxel size, in {'mm' if unit == 'mm' else 'voxels'}."
    thick = spacing.argmax()
    if spacing[thick] > 3 * np.delete(spacing, thick).max() and spacings[:, thick].std() > 0:
        spacing[thick] = max(np.percentile(spacings[:, thick], 10), np.delete(spacing, thick).max())
        reason += " Across thick slices it is the 10th percentile, so that the thinner ones lose little."

    thin = np.quantile(fingerprint.thickness, 0.25, axis=0, method="lower")
    if fingerprint.numbers_objects:  # each must stay apart from its neighbours, in the cases with the smallest too
        thin = np.minimum(thin, np.percentile(fingerprint.chords(1), 10, axis=0) / 2)
    limit = min(np.maximum(thin / _VOXELS_ACROSS, spacing).min(), spacing.min() * size.max_coarsening)
    side = spacing.min()
    while side < limit and np.prod(extent / np.maximum(spacing, side)) > size.side[len(spacing)] ** len(spacing):
        side = min(side * 1.02, limit)
    if side > 1.25 * spacing.min():
        reason = (
            f"Coarser than the data's {format_shape(spacing.tolist())}, so that a step covers more of an image. "
            f"The thin classes are still {_VOXELS_ACROSS} voxels across or more."
        )
        spacing = np.maximum(spacing, side)
    if scale := choices.given.get("input_scale"):
        spacing, reason = np.median(spacings, axis=0) / scale, "The median voxel size, over input_scale."
    spacing = np.array(choices.choose("target_spacing", [float(f"{size:.5g}") for size in spacing], reason))
    require_fit_grid(fingerprint, spacing, extent / spacing)
    return spacing, np.maximum(np.rint(extent / spacing), 1).astype(int)


def choose_normalisation(choices: Choices, fingerprint: Fingerprint) -> None:
    schemes: list[dict[str, object]] = []
    reasons = []
    is_robust = choices.values["preprocessing"] == "robust"
    for index, name in enumerate(fingerprint.data.channels):
        everywhere = [case.intensities[index] for case in fingerprint.cases]
        if is_ct(fingerprint, index):
            sample = np.concatenate([case.foreground_intensities[index] for case in fingerprint.cases])
            low, high = np.percentile(sample if len(sample) else everywhere, [0.5, 99.5]).tolist()
            # With no margin, the surroundings of an even organ would be clipped to the organ's own value.
            margin = max(0.1 * (high - low), 50.0)
            clip = [round(low - margin, 1), round(high + margin, 1)]
            std = max(float(np.clip(sample, *clip).std()) if len(sample) else 0, (clip[1] - clip[0]) / 6)
            mean = float(np.clip(sample, *clip).mean()) if len(sample) else sum(clip) / 2
            schemes.append({"clip": clip, "mean": round(mean, 1), "std": round(std, 1)})
            if is_robust:
                schemes[-1]["air"] = _air_of(fingerprint, index, low)
            reasons.append("CT values are absolute: one window, round the range of the labelled voxels.")
        elif name.lower() in ("nonorm", "rgb_to_0_1"):
            sample = np.concatenate(everywhere)
            schemes.append({"mean": float(f"{sample.mean():.5g}"), "std": float(f"{sample.std():.5g}") or 1.0})
            reasons.append(f"A channel named {name} keeps its differences between images: one mean and spread for all.")
        elif has_flat_ground(fingerprint, index, cropped=choices.values["crop"]):
            schemes.append({"masked": True})
            reasons.append("Where masked, each image is standardised by its own content, without the blank round it.")
        else:
            schemes.append({})
            reasons.append("Where the mean and spread are null, each image is standardised by its own.")
        if is_robust and "mean" not in schemes[-1]:
            are_specks = np.mean([case.content.has_labelled_specks[index] for case in fingerprint.cases]) > 0.1
            schemes[-1]["despeckle"] = not are_specks
            schemes[-1]["glass"] = "masked" not in schemes[-1] and _may_show_glass(fingerprint)
            if are_specks:
                reasons.append("Where despeckle is off, the labels mark what looks like hot pixels.")
    chosen = choices.choose("normalisation", schemes, " ".join(["One entry a channel.", *dict.fromkeys(reasons)]))
    require_one_a_channel(chosen, fingerprint)


def _may_show_glass(fingerprint: Fingerprint) -> bool:
    """Whether these are colour pictures without a dark ground, as stained sections are."""
    is_colour = len(fingerprint.data.channels) == 3 and fingerprint.data.dims == 2
    return is_colour and bool(np.median([case.content.appearance.lean for case in fingerprint.cases]) < _DARK_GROUND)


def _air_of(fingerprint: Fingerprint, channel: int, lowest_labelled: float) -> float:
    """The lowest value that a CT holds apart from padding: -1000 in Hounsfield units, and 0 in some offset ones."""
    lowest = min(lowest_labelled, *(case.content.appearance.ranges[channel, 0] for case in fingerprint.cases))
    return round(float(max(lowest, _PURE_AIR_HU)), 1)


def is_ct(fingerprint: Fingerprint, channel: int) -> bool:
    """By its name. Without one, by air: nearly every CT holds some, at a value that other images do not pile up at."""
    if not (name := fingerprint.data.channels[channel]).isdecimal():
        return name.lower() == "ct"
    samples = (case.intensities[channel] for case in fingerprint.cases)
    return bool(np.mean([np.mean((_AIR_HU[0] < x) & (x < _AIR_HU[1])) > 0.03 and x.max() > 0 for x in samples]) > 0.8)


def require_one_a_channel(entries: Sized, fingerprint: Fingerprint) -> None:
    if len(entries) != (channels := len(fingerprint.data.channels)):
        raise InputError(f"normalisation has {len(entries)} entries, but the images have {channels} channel(s).")


def require_fit_grid(fingerprint: Fingerprint, spacing: Array, shape: Array) -> None:
    """`shape` is the median case at that spacing."""
    if np.prod(shape) > 64 * max(math.prod(case.shape) for case in fingerprint.cases):
        raise InputError(
            f"target_spacing {format_shape(spacing.tolist())} is far finer than the data, and would only cost time. "
            f"Give a size near {format_shape(np.median(fingerprint.spacings, axis=0).tolist())}."
        )
